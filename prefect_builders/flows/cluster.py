"""Fitting a run to the Dask cluster that its flow uses."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from prefect.context import FlowRunContext

from prefect_builders.builders import Options
from prefect_builders.engine.door import define
from prefect_builders.engine.modes import Mode, decide
from prefect_builders.engine.options import MAX_WORKERS
from prefect_builders.engine.run import Setting
from prefect_builders.workers import Budget


def fitted(builder: Any, options: Options, setting: Setting) -> Setting:
    """The setting with one worker for each of the cluster's threads, unless `workers` is given."""
    if not setting.remote or options.workers or not (threads := _threads()):
        return setting
    if decide(define(builder), options).mode is not Mode.CHUNKS:  # its workers are on this machine
        return setting
    return replace(setting, budget=Budget(min(threads, MAX_WORKERS)))


def _threads() -> int:
    """Zero for another kind of task runner, and for a cluster that has yet to scale up."""
    context = FlowRunContext.get()
    client = getattr(context and context.task_runner, "client", None)
    return sum(client.nthreads().values()) if client and hasattr(client, "nthreads") else 0
