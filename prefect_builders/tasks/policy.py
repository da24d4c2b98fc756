"""What all our tasks share: no cache, no stored result, and retries only where they can help."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from prefect_builders.engine.options import Options
from prefect_builders.engine.retries import JITTER, delays

P = ParamSpec("P")
R = TypeVar("R")


def as_task(
    function: Callable[P, R],
    options: Options,
    may_retry: Callable[[BaseException], bool] | None = None,
    **settings: Any,
) -> Task[P, R]:
    """Make a task that is retried, with backoff, after the errors that `may_retry` accepts.

    The stores know what is done, so Prefect is asked to remember nothing.
    """
    if may_retry and options.retries:

        def condition(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
            return isinstance(state.data, BaseException) and may_retry(state.data)

        settings |= {
            "retries": options.retries,
            "retry_delay_seconds": delays(options),
            "retry_jitter_factor": JITTER,
            "retry_condition_fn": condition,
        }
    settings.setdefault("retries", 0)
    return Task(function, cache_policy=NO_CACHE, persist_result=False, **settings)
