"""Which keys may be stale: candidates from a scan, or from the stores' change feeds."""
