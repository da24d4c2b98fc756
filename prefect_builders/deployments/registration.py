"""Telling Prefect about a deployment. If it refuses a part, all stays as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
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
from prefect_builders.deployments.code_locations import where_is
from prefect_builders.deployments.definitions import Definition
from prefect_builders.deployments.entrypoint import file_in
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


def register(
    client: SyncPrefectClient,
    definitions: list[Definition],
    options: DeploymentOptions,
    schedule: Schedule | None,
    placement: Placement,
) -> list[Deployment]:
    """Make or update deployments.

    Prefect has no transactions, so the steps that can be undone come first, and the one that sets
    a schedule going comes after them.
    """
    known = [(each, _existing(client, each, options, placement)) for each in definitions]
    made, unwanted = list[Deployment](), list[UUID]()
    with ExitStack() as undo:
        for definition, before in known:
            id = before.id if before else _reserve(client, definition, undo)
            made.append(Deployment(definition.full_name, id))
            own = replace(options, after=[]) if definition.for_chunks else options
            unwanted += automations.install(client, id, definition.full_name, own, undo)
        for definition, before in known:
            # A person's pause is kept. That of `serve`, as it shut down, is not.
            paused = bool(before and before.work_pool_name and before.paused)
            _save(client, definition, options, schedule, placement, paused)
        undo.pop_all()
    for automation in unwanted:
        client.delete_automation(automation)
    for deployment in made if options.watch else ():
        client.create_flow_run_from_deployment(deployment.id)
    return [each for each, it in zip(made, definitions, strict=True) if not it.for_chunks]


def _existing(
    client: SyncPrefectClient,
    definition: Definition,
    options: DeploymentOptions,
    placement: Placement,
) -> DeploymentResponse | None:
    """The deployment that this one updates. One that is not its own is refused."""
    try:
        before = client.read_deployment_by_name(definition.full_name)
    except ObjectNotFound:
        return None
    if before.work_pool_name and not placement.pool:
        raise ConfigurationError(
            f"{definition.full_name} is deployed on the pool {before.work_pool_name}. "
            "Serve it under another name, or delete that deployment."
        )
    old = where_is(file_in(before.entrypoint or ""), before.pull_steps or [])
    new = where_is(file_in(definition.entrypoint), [definition.pull_step])
    if before.entrypoint and old != new and not options.replace:
        raise ConfigurationError(
            redact(
                f"the deployment {definition.full_name} runs {old}, and this is {new}. "
                "To keep both, give another --name. If the file has moved, add --replace."
            )
        )
    return before


def _reserve(client: SyncPrefectClient, definition: Definition, undo: ExitStack) -> UUID:
    """A deployment that runs nothing yet, as automations need its id."""
    id = client.create_deployment(
        client.create_flow_from_name(definition.flow.name), definition.name
    )
    undo.callback(client.delete_deployment, id)
    return id


def _save(
    client: SyncPrefectClient,
    definition: Definition,
    options: DeploymentOptions,
    schedule: Schedule | None,
    placement: Placement,
    paused: bool,
) -> None:
    whole = not definition.for_chunks
    client.create_deployment(
        client.create_flow_from_name(definition.flow.name),
        definition.name,
        description=definition.description,
        tags=list(dict.fromkeys([*options.tags, *definition.collections])),
        entrypoint=definition.entrypoint,
        pull_steps=[definition.pull_step],
        parameter_openapi_schema=definition.flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        schedules=[DeploymentScheduleCreate(schedule=schedule)] if schedule and whole else [],
        paused=paused,
        concurrency_limit=1 if whole and not options.watch else None,  # a watch ends older ones
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        work_pool_name=placement.pool,
        work_queue_name=placement.queue,
        job_variables=placement.job_variables,
    )
