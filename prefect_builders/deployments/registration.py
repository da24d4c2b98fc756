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
from prefect_builders.deployments.entrypoint import file_in
from prefect_builders.deployments.loaded import LoadedDeployment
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
    """Yield a client of the configured server. A temporary one could not keep a schedule."""
    url = get_current_settings().api.url
    if not url:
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
    deployments: list[LoadedDeployment],
    options: DeploymentOptions,
    schedule: Schedule | None,
    placement: Placement,
) -> list[Deployment]:
    """Make or update deployments.

    Prefect has no transactions, so the steps that can be undone come first, and the one that sets
    a schedule going comes after them.
    """
    existing = [_existing(client, each, options, placement) for each in deployments]
    registered: list[Deployment] = []
    obsolete_automations: list[UUID] = []
    with ExitStack() as undo:
        for loaded, before in zip(deployments, existing, strict=True):
            deployment_id = before.id if before else _reserve(client, loaded, undo)
            own_options = options
            if loaded.for_chunks:  # only its parent starts its runs
                own_options = replace(options, after=[])
            else:
                registered.append(Deployment(loaded.full_name, deployment_id))
            obsolete_automations += automations.install(
                client, deployment_id, loaded.full_name, own_options, undo
            )
        for loaded, before in zip(deployments, existing, strict=True):
            # A person's pause is kept. The pause that `serve` made as it shut down is not.
            paused = bool(before and before.work_pool_name and before.paused)
            _save(client, loaded, options, schedule, placement, paused)
        undo.pop_all()
    for automation in obsolete_automations:
        client.delete_automation(automation)
    if options.watch:
        for deployment in registered:
            client.create_flow_run_from_deployment(deployment.id)
    return registered


def _existing(
    client: SyncPrefectClient,
    loaded: LoadedDeployment,
    options: DeploymentOptions,
    placement: Placement,
) -> DeploymentResponse | None:
    """Return the deployment of the same name, if any. Refuse one that runs something else."""
    try:
        before = client.read_deployment_by_name(loaded.full_name)
    except ObjectNotFound:
        return None
    if before.work_pool_name and not placement.pool:
        raise ConfigurationError(
            f"{loaded.full_name} is deployed on the pool {before.work_pool_name}. "
            "Serve it under another name, or delete that deployment."
        )
    old = where_is(file_in(before.entrypoint or ""), before.pull_steps or [])
    new = where_is(file_in(loaded.entrypoint), [loaded.pull_step])
    if before.entrypoint and old != new and not options.replace:
        raise ConfigurationError(
            redact(
                f"the deployment {loaded.full_name} runs {old}, and this is {new}. "
                "To keep both, give another --name. If the file has moved, add --replace."
            )
        )
    return before


def _reserve(client: SyncPrefectClient, loaded: LoadedDeployment, undo: ExitStack) -> UUID:
    """Create a deployment that runs nothing yet, because its automations need its id."""
    flow_id = client.create_flow_from_name(loaded.flow.name)
    deployment_id = client.create_deployment(flow_id, loaded.name)
    undo.callback(client.delete_deployment, deployment_id)
    return deployment_id


def _save(
    client: SyncPrefectClient,
    loaded: LoadedDeployment,
    options: DeploymentOptions,
    schedule: Schedule | None,
    placement: Placement,
    paused: bool,
) -> None:
    """Create or update the deployment with all its settings, which starts its schedule."""
    schedules = []
    if schedule and not loaded.for_chunks:
        schedules.append(DeploymentScheduleCreate(schedule=schedule))
    # Chunks run side by side, and a watch ends the older ones by itself.
    concurrency_limit = None if loaded.for_chunks or options.watch else 1
    client.create_deployment(
        client.create_flow_from_name(loaded.flow.name),
        loaded.name,
        description=loaded.description,
        tags=list(dict.fromkeys([*options.tags, *loaded.collections])),
        entrypoint=loaded.entrypoint,
        pull_steps=[loaded.pull_step],
        parameter_openapi_schema=loaded.flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        schedules=schedules,
        paused=paused,
        concurrency_limit=concurrency_limit,
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        work_pool_name=placement.pool,
        work_queue_name=placement.queue,
        job_variables=placement.job_variables,
    )
