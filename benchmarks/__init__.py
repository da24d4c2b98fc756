"""Speed and chaos runs against real servers. See docs/performance.md and docs/guarantees.md."""
