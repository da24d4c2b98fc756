"""Processes that hold one object, run calls on it, and can be timed out and killed.

The object, called the *payload*, is usually a builder. Start reading at `pool.py`, which lends out
workers. `process.py` is the supervisor's side of one worker, and `__main__.py` is the worker's own
side.
"""

from prefect_builders.workers.context import WorkerContext
from prefect_builders.workers.faults import explain, explained
from prefect_builders.workers.parallel_map import map_on_workers
from prefect_builders.workers.pickling import PickledCall, PickledPayload
from prefect_builders.workers.pool import Budget, LocalPool, Pool, ProcessPool, cores
from prefect_builders.workers.process import Supervision, Worker

__all__ = [
    "Budget",
    "LocalPool",
    "PickledCall",
    "PickledPayload",
    "Pool",
    "ProcessPool",
    "Supervision",
    "Worker",
    "WorkerContext",
    "cores",
    "explain",
    "explained",
    "map_on_workers",
]
