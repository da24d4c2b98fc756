"""Deployments that a work pool runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect.client.schemas.objects import WorkPool

from prefect_builders.deployments.code_locations import (
    CodeLocation,
    Folder,
    is_installed,
    location_of,
)
from prefect_builders.deployments.entrypoint import builders_of
from prefect_builders.deployments.loaded import file_of, load_deployments
from prefect_builders.deployments.options import DeploymentOptions, check_name
from prefect_builders.deployments.pools import job_variables_for, read_pool
from prefect_builders.deployments.registration import Deployment, Placement, prefect_api, register
from prefect_builders.deployments.schedules import schedule_of
from prefect_builders.engine.door import define
from prefect_builders.engine.options import check_number, split_options
from prefect_builders.engine.run import check_networked
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import split_name

USUAL_JOBS = 8
MOST_JOBS = 1_000


def deploy(
    target: object,
    *,
    pool: str,
    queue: str | None = None,
    source: str | os.PathLike[str] | None = None,
    branch: str | None = None,
    git_credentials: str | None = None,
    image: str | None = None,
    job_variables: Mapping[str, Any] | None = None,
    fan_out: bool = False,
    max_jobs: int | None = None,
    **options: Any,
) -> list[Deployment]:
    """Make or update deployments on a work pool. If anything is wrong, nothing is changed.

    Parameters
    ----------
    target : str, Path, or a builder, list or flow
        ``FILE[:NAME]`` within the source, or an object that a module-level variable holds.
    pool, queue : str
        The work pool, which must exist, and the queue in it.
    source : str or Path, optional
        A folder that the workers can see, or a git URL. By default a process pool uses this
        folder, and any other pool the working folder of its image.
    branch, git_credentials : str, optional
        The branch to clone, and the block to log in with, such as ``"secret/git-token"``.
    image : str, optional
        The container image, for a pool that has one.
    job_variables : dict, optional
        Values for the pool's job template.
    fan_out : bool
        Make each chunk a flow run of its own in the pool.
    max_jobs : int, optional
        How many of those are in flight at once. The default is 8.
    **options
        As in `DeploymentOptions`: `cron`, `interval`, `name`, `tags`, `after` and so on. Also
        those of `builder_flow`, such as `workers`, `retries` and `max_failures`.
    """
    settings, others = split_options(options)
    file = file_of(target)
    chosen = DeploymentOptions(**others)
    schedule = schedule_of(chosen)
    check_number("max_jobs", max_jobs, least=1, most=MOST_JOBS)
    if max_jobs and not fan_out:
        raise ConfigurationError("max_jobs needs fan_out.")
    if fan_out and chosen.dask:
        raise ConfigurationError("give fan_out or dask, but not both.")
    if fan_out:
        settings["max_jobs"] = max_jobs or USUAL_JOBS
    check_name("queue name", queue)
    given = location_of(os.fspath(source or "."), branch, git_credentials)
    with prefect_api() as client:
        work_pool = read_pool(client, pool)
        variables = dict(job_variables or {})
        if image:
            variables["image"] = image
        placement = Placement(pool, queue, job_variables_for(work_pool, variables))
        location = given if source else _default_location(file, work_pool, given)
        deployments = load_deployments(file, location, chosen, settings)
        if fan_out and work_pool.type != "process":  # each chunk has a container of its own
            for deployment in deployments:
                for builder in builders_of(deployment.flow).values():
                    check_networked(define(builder), without="fan-out")
        return register(client, deployments, chosen, schedule, placement)


def _default_location(file: str, pool: WorkPool, here: CodeLocation) -> CodeLocation:
    """Return where the pool's workers find the file if no source is given."""
    if is_installed(file):
        return Folder(".")
    if pool.type == "process":
        return here
    path = split_name(file).location
    if Path(path).is_absolute():
        raise ConfigurationError(
            f"a {pool.type} pool cannot see {path}. Give its path from the image's working "
            "folder, or give a source."
        )
    return Folder(".")
