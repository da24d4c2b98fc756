"""All that we use of Prefect beyond its public interface, which a new version may change."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Self
from uuid import UUID

from httpx import HTTPError, HTTPStatusError
from prefect.deployments.runner import RunnerDeployment
from prefect.logging.loggers import disable_logger, get_logger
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
    """A deployment that the server already has, so applying it only returns its id."""

    known_as: UUID

    async def aapply(self, *args: Any, **kwargs: Any) -> UUID:
        return self.known_as


class PatientRunner(Runner):
    """A runner that waits for a server that is away.

    Prefect's own ends after three polls that fail, and takes the runs in progress with it. We
    count on its polling through one method of `_client`.
    """

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        ask = self._client.get_scheduled_flow_runs_for_deployments

        async def ask_patiently(*args: Any, **kwargs: Any) -> Any:
            try:
                return await ask(*args, **kwargs)
            except HTTPError as error:
                if isinstance(error, HTTPStatusError) and not error.response.is_server_error:
                    raise
            get_logger("runner").warning("The Prefect server does not answer. Waiting for it.")
            return []

        self._client.get_scheduled_flow_runs_for_deployments = ask_patiently  # type: ignore[method-assign]
        return self
