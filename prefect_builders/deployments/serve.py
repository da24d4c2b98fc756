"""Deployments that this process runs, with no work pool."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.settings import get_current_settings

from prefect_builders.deployments.code_locations import Folder
from prefect_builders.deployments.loaded import file_of, load_deployments
from prefect_builders.deployments.options import HEARTBEAT_SECONDS, DeploymentOptions
from prefect_builders.deployments.prefect_private import PatientRunner, add_registered
from prefect_builders.deployments.registration import (
    Deployment,
    Placement,
    prefect_api,
    register,
)
from prefect_builders.deployments.schedules import schedule_of
from prefect_builders.engine.options import split_options


def serve(
    target: object, *, on_ready: Callable[[Deployment], object] | None = None, **options: Any
) -> None:
    """Make or update deployments, and run them until Ctrl-C or SIGTERM, which pauses them.

    Each run is a new process, which loads the file again.

    Parameters
    ----------
    target : str, Path, or a builder, list or flow
        ``FILE[:NAME]``, or an object that a module-level variable holds.
    on_ready : callable, optional
        Called with each `Deployment` once Prefect knows it.
    **options
        As in `DeploymentOptions`: `cron`, `interval`, `name`, `tags`, `after` and so on. Also
        those of `builder_flow`, such as `workers`, `retries` and `max_failures`.
    """
    settings, others = split_options(options)
    file = file_of(target)
    chosen = DeploymentOptions(**others)
    schedule = schedule_of(chosen)
    with prefect_api() as client:
        loaded = load_deployments(file, Folder(str(Path.cwd())), chosen, settings)
        deployments = register(client, loaded, chosen, schedule, Placement())
    # A watch never frees its slot in the runner, and the run that replaces it needs another.
    limit = None if chosen.watch else get_current_settings().runner.process_limit
    runner = PatientRunner(heartbeat_seconds=HEARTBEAT_SECONDS, limit=limit)
    for each, deployment in zip(loaded, deployments, strict=True):
        add_registered(runner, each.name, deployment.id)
        if on_ready:
            on_ready(deployment)
    with suppress(KeyboardInterrupt):
        asyncio.run(runner.start())
