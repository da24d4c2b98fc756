"""Calls that are slow or paid for: batches, async and threads, the run's limits, and the cache."""
