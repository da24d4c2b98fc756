"""All that we use of Prefect beyond its public interface, which a new version may change."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from uuid import UUID

from prefect.deployments.runner import RunnerDeployment
from prefect.logging.loggers import disable_logger
from prefect.runner import Runner


def quiet_internals() -> AbstractContextManager[None]:
    """Keep Prefect from printing the traceback of an error that it also raises.

    It does so through a logger with a private name. Were that renamed, only the noise would return.
    """
    return disable_logger("prefect._internal")


def add_registered(runner: Runner, name: str, deployment: UUID) -> None:
    """Have a runner serve a deployment that the server already knows.

    A runner has no public way to do that. It applies each deployment that it is given, which would
    undo our pull step and our automations. We count on its doing so through `aapply` alone.
    """
    runner.add_deployment(_Registered(name=name, flow_name=None, known_as=deployment))


class _Registered(RunnerDeployment):
    known_as: UUID

    async def aapply(self, *args: Any, **kwargs: Any) -> UUID:
        return self.known_as
