"""One call in an interpreter that has imported none of the user's code yet.

The engine uses this to see what a fresh import of the user's file gives.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from prefect_builders.workers.context import WorkerContext
from prefect_builders.workers.pickling import PickledPayload
from prefect_builders.workers.pool import Budget, ProcessPool
from prefect_builders.workers.process import Supervision

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Return what the function gives in a worker process that is started for this call."""
    with closing(ProcessPool(PickledPayload(None), Budget(1))) as pool, pool.lease() as worker:
        result: T = worker.call(_call, function, arguments, supervision=Supervision())
        return result


def _call(_: WorkerContext, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return function(*arguments)
