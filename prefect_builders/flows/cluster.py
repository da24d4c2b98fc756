"""Fitting a run to the Dask cluster that its flow uses.

By default, the number of workers suits this machine. A flow on Dask should keep the whole cluster
busy instead.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from prefect.context import FlowRunContext

from prefect_builders.builders import Options
from prefect_builders.engine.modes import Mode, decide
from prefect_builders.engine.options import MAX_WORKERS
from prefect_builders.engine.run import Setting
from prefect_builders.incremental.definition import Definition
from prefect_builders.workers import Budget


def fitted(stage: Definition, options: Options, setting: Setting) -> Setting:
    """Return the setting with a worker for each thread of the cluster, unless `workers` is set."""
    if not setting.remote or options.workers:
        return setting
    threads = _threads()
    if not threads:
        return setting
    if decide(stage, options).mode is not Mode.CHUNKS:  # its workers are on this machine
        return setting
    return replace(setting, budget=Budget(min(threads, MAX_WORKERS)))


def _threads() -> int:
    """Count the cluster's threads. Another task runner, or a cluster yet to scale up, has none."""
    context = FlowRunContext.get()
    client: Any = getattr(context and context.task_runner, "client", None)
    if not hasattr(client, "nthreads"):
        return 0
    return sum(client.nthreads().values())
