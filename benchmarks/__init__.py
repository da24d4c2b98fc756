"""Speed and chaos runs against real servers. See docs/explanation/performance.md and
docs/explanation/guarantees.md.
"""
