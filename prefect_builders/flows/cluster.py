"""Fitting a run to the Dask cluster that its flow uses."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from prefect.context import FlowRunContext
from prefect.logging import get_run_logger

from prefect_builders.builders import Options
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.options import MAX_WORKERS
from prefect_builders.engine.protocol import name_of, stores_of
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import keeps_books
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import as_store
from prefect_builders.workers import Budget


def check_networked(builder: Any) -> None:
    for store in map(as_store, stores_of(builder)):
        if not store.networked:
            raise ConfigurationError(
                f"{store.name} cannot be reached from other machines. "
                "Use MongoDB stores, or run without Dask."
            )


def fitted(builder: Any, options: Options, setting: Setting) -> Setting:
    """The setting with one worker for each of the cluster's threads, unless `workers` is given."""
    if not setting.remote:
        return setting
    if not keeps_books(builder) and (
        options.limit or not attribute_use.overrides(builder, "prechunk")
    ):
        message = "%s runs on this machine: only the chunks from a prechunk go to the cluster."
        get_run_logger().warning(message, name_of(builder))
        return setting
    if options.workers or not (threads := _threads()):
        return setting
    return replace(setting, budget=Budget(min(threads, MAX_WORKERS)))


def _threads() -> int:
    """Zero for another kind of task runner, and for a cluster that has yet to scale up."""
    context = FlowRunContext.get()
    client = getattr(context and context.task_runner, "client", None)
    return sum(client.nthreads().values()) if client and hasattr(client, "nthreads") else 0
