"""Runs of a template, whose stale items are planned and split into chunks.

Start reading at `run.py`. It plans with `planning.py`, cuts the plan with `chunks.py`, and ends
with `ending.py`. Each chunk is supervised by `attempt.py`, and done in a worker by `job.py`.
"""
