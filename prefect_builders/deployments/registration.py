"""Telling Prefect about a deployment. What it knew of one with that name is replaced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from httpx import HTTPError, HTTPStatusError
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from prefect_builders.deployments import automations
from prefect_builders.deployments.definitions import Definition
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.deployments.schedules import Schedule
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.secrets import redact


@dataclass(frozen=True)
class Deployment:
    """A deployment that Prefect knows.

    Attributes
    ----------
    name : str
        ``FLOW/DEPLOYMENT``, as `prefect deployment run` takes it.
    id : UUID
    """

    name: str
    id: UUID

    @property
    def url(self) -> str:
        """Its page in the Prefect UI."""
        return f"{get_current_settings().ui_url}/deployments/deployment/{self.id}"


@dataclass(frozen=True)
class Placement:
    """Where runs are sent. A served deployment has no pool."""

    pool: str | None = None
    queue: str | None = None
    job_variables: dict[str, Any] = field(default_factory=dict)


@contextmanager
def prefect_api() -> Iterator[SyncPrefectClient]:
    """A client of the configured server. A temporary one would forget to run the schedule."""
    if not (url := get_current_settings().api.url):
        raise ConfigurationError(
            "a deployment needs a Prefect server. "
            "Run `prefect server start`, and set PREFECT_API_URL to the address that it prints."
        )
    try:
        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise ConfigurationError(redact(f"cannot reach Prefect at {url}: {error}"))
            yield client
    except HTTPStatusError as error:
        raise ConfigurationError(redact(f"Prefect refused: {error.response.text}")) from None
    except HTTPError as error:
        raise ConfigurationError(redact(f"lost Prefect at {url}: {error}")) from None


def existing(client: SyncPrefectClient, definition: Definition) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(definition.full_name)
    except ObjectNotFound:
        return None


def register(
    client: SyncPrefectClient,
    definition: Definition,
    options: DeploymentOptions,
    schedule: Schedule | None,
    placement: Placement,
) -> Deployment:
    before = existing(client, definition)
    deployment = client.create_deployment(
        client.create_flow_from_name(definition.flow.name),
        definition.name,
        description=definition.flow.description,
        tags=options.tags,
        entrypoint=definition.entrypoint,
        pull_steps=[definition.pull_step],
        parameter_openapi_schema=definition.flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        schedules=[DeploymentScheduleCreate(schedule=schedule)] if schedule else [],
        # A person's pause is kept. That of `serve`, as it shut down, is not.
        paused=bool(before and before.work_pool_name and before.paused),
        concurrency_limit=1,
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        work_pool_name=placement.pool,
        work_queue_name=placement.queue,
        job_variables=placement.job_variables,
    )
    _automate(client, deployment, definition.full_name, options)
    return Deployment(definition.full_name, deployment)


def _automate(
    client: SyncPrefectClient, deployment: UUID, name: str, options: DeploymentOptions
) -> None:
    client.delete_resource_owned_automations(automations.owner(deployment))
    client.create_automation(automations.crash_watch(deployment, name, options.crash_after))
    if options.after:
        client.create_automation(automations.run_after(deployment, name, options.after))
