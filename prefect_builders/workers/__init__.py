"""Processes that hold one object, run calls on it, and can be timed out and killed."""

from prefect_builders.workers.desk import Desk
from prefect_builders.workers.faults import explain, explained
from prefect_builders.workers.pool import Budget, LocalPool, Pool, ProcessPool, cores
from prefect_builders.workers.process import Watch, Worker
from prefect_builders.workers.shipping import Parcel
from prefect_builders.workers.spreading import spread

__all__ = [
    "Budget",
    "Desk",
    "LocalPool",
    "Parcel",
    "Pool",
    "ProcessPool",
    "Watch",
    "Worker",
    "cores",
    "explain",
    "explained",
    "spread",
]
