"""Processes that hold one object, run calls on it, and can be timed out and killed."""

from prefect_builders.workers.context import WorkerContext
from prefect_builders.workers.faults import explain, explained
from prefect_builders.workers.parallel_map import spread
from prefect_builders.workers.pool import Budget, LocalPool, Pool, ProcessPool, cores
from prefect_builders.workers.process import Watch, Worker
from prefect_builders.workers.shipping import PickledPayload

__all__ = [
    "Budget",
    "LocalPool",
    "PickledPayload",
    "Pool",
    "ProcessPool",
    "Watch",
    "Worker",
    "WorkerContext",
    "cores",
    "explain",
    "explained",
    "spread",
]
