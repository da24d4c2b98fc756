"""`prefect-builders serve` and `deploy`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from cyclopts import Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.errors import ConfigurationError

if TYPE_CHECKING:
    from prefect_builders.deployments.registration import Deployment

Shared = Annotated[DeploymentOptions, Parameter(name="*")]
_DEFAULTS = DeploymentOptions()


def serve(
    file: arguments.File, /, *, options: Shared = _DEFAULTS, **flags: Unpack[arguments.FlowFlags]
) -> None:
    """Make deployments, and run them from this process until it is stopped."""
    from prefect_builders.deployments import serve as serving

    serving.serve(
        file, on_ready=lambda made: _announce("Serving", made), **asdict(options), **flags
    )


def deploy(
    file: arguments.File,
    /,
    *,
    pool: str,
    queue: str | None = None,
    source: str | None = None,
    branch: str | None = None,
    git_credentials: str | None = None,
    image: str | None = None,
    job_variable: list[str] | None = None,
    fan_out: bool = False,
    max_jobs: int | None = None,
    options: Shared = _DEFAULTS,
    **flags: Unpack[arguments.FlowFlags],
) -> None:
    """Make deployments that a work pool runs. Deploying again updates them.

    Parameters
    ----------
    pool
        The work pool, which must exist.
    queue
        The work queue in that pool.
    source
        A git URL, or a folder that the workers can see. FILE is looked for in it.
    branch
        The branch or tag to clone.
    git_credentials
        The block to clone with, such as secret/git-token.
    image
        The container image, for a Docker or Kubernetes pool.
    job_variable
        NAME=VALUE, where VALUE is JSON or text, or env.NAME=TEXT. It may be repeated.
    fan_out
        Make each chunk a flow run of its own in the pool.
    max_jobs
        How many of those are in flight at once. The default is 8.
    """
    from prefect_builders.deployments import deploy as deploying

    deployments = deploying.deploy(
        file,
        pool=pool,
        queue=queue,
        source=source,
        branch=branch,
        git_credentials=git_credentials,
        image=image,
        job_variables=dict(map(_job_variable, job_variable or ())),
        fan_out=fan_out,
        max_jobs=max_jobs,
        **asdict(options),
        **flags,
    )
    for deployment in deployments:
        _announce("Deployed", deployment)


def _job_variable(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE. The value is JSON if it parses, but that of `env.NAME` is always text."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        # The text is not shown, since it may be a password.
        raise ConfigurationError("--job-variable takes NAME=VALUE.")
    if name.startswith("env."):
        return name, value
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _announce(verb: str, deployment: Deployment) -> None:
    terminal.say(f"{verb} {deployment.name}: {deployment.url}")
