"""The automations that belong to a deployment. Prefect deletes them along with it.

Every deployment has one that marks a silent run as crashed. With `after` it has one that starts a
run after another builder's, and with `watch` one that starts the watch again when it ends.
"""

from __future__ import annotations

import glob
from contextlib import ExitStack
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import StateType
from prefect.events import AutomationCore, EventTrigger, Posture, ResourceSpecification
from prefect.events.actions import ChangeFlowRunState, RunDeployment

from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.flows.events import EVENT, READY, resource_id

HEARTBEAT = "prefect.flow-run.heartbeat"
# Not a wildcard: Running can arrive after the first heartbeat, and would cancel the timer.
_STATES_WITHOUT_HEARTBEAT = (
    "Completed",
    "Failed",
    "TimedOut",
    "Cancelled",
    "Crashed",
    "AwaitingRetry",
    "Paused",
    "Suspended",
)
# An automation's name is that of its deployment, followed by one of these.
_CRASH_WATCH = "crash silent runs"
_RUN_AFTER = "run after"
_RESTART = "start the watch again"


def install(
    client: SyncPrefectClient,
    deployment: UUID,
    name: str,
    options: DeploymentOptions,
    undo: ExitStack,
) -> list[UUID]:
    """Make or update a deployment's automations, and return the ids of the obsolete ones.

    They are updated in place, because Prefect Cloud limits how many there may be at once.
    """
    wanted = {_CRASH_WATCH: crash_watch(deployment, name, options.crash_after, options.watch)}
    if options.after:
        wanted[_RUN_AFTER] = run_after(deployment, name, options.after)
    if options.watch:
        wanted[_RESTART] = restart(deployment, name)
    present = client.read_resource_related_automations(owner(deployment))
    unwanted: list[UUID] = []
    for kind in (_CRASH_WATCH, _RUN_AFTER, _RESTART):
        ours = [each for each in present if each.name.startswith(f"{name}: {kind}")]
        if kind in wanted and ours:
            before = ours.pop()
            client.update_automation(before.id, _for_update(wanted[kind]))
            undo.callback(client.update_automation, before.id, _for_update(before))
        elif kind in wanted:
            created = client.create_automation(wanted[kind])
            undo.callback(client.delete_automation, created)
        unwanted += [each.id for each in ours]
    return unwanted


def _for_update(automation: AutomationCore) -> AutomationCore:
    """Return the automation without its id and its owner, which an update may not name."""
    fields = AutomationCore.model_fields.keys() - {"owner_resource"}
    return AutomationCore.model_validate(automation.model_dump(mode="json", include=fields))


def owner(deployment: UUID) -> str:
    """Return the deployment's resource id in Prefect's events."""
    return f"prefect.deployment.{deployment}"


def _trigger_for_each_run(deployment: UUID, **conditions: Any) -> EventTrigger:
    """Return a trigger that follows each of the deployment's runs separately."""
    return EventTrigger(
        match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
        match_related=ResourceSpecification(
            {"prefect.resource.id": owner(deployment), "prefect.resource.role": "deployment"}
        ),
        for_each={"prefect.resource.id"},
        **conditions,
    )


def crash_watch(deployment: UUID, name: str, seconds: int, pending_too: bool) -> AutomationCore:
    """Mark a run Crashed once its heartbeats stop, which frees the deployment for the next run.

    With `pending_too`, a run that never sends its first heartbeat is marked too. A watch needs
    that, because it has no schedule that would start another run.
    """
    starts_timer = {HEARTBEAT}
    if pending_too:
        starts_timer.add("prefect.flow-run.Pending")
    trigger = _trigger_for_each_run(
        deployment,
        after=starts_timer,
        expect={HEARTBEAT, *(f"prefect.flow-run.{state}" for state in _STATES_WITHOUT_HEARTBEAT)},
        posture=Posture.Proactive,
        within=timedelta(seconds=seconds),
    )
    message = f"No heartbeat for {seconds} s: its process or its machine is gone."
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=False)
    return AutomationCore(
        name=f"{name}: {_CRASH_WATCH}",
        trigger=trigger,
        actions=[crash],
        owner_resource=owner(deployment),
    )


def run_after(deployment: UUID, name: str, builders: list[str]) -> AutomationCore:
    """Start a run when one of the builders has ended well, with something new to read."""
    patterns = [glob.escape(resource_id(builder)) for builder in builders]
    trigger = EventTrigger(
        match=ResourceSpecification({"prefect.resource.id": patterns, READY: "true"}),
        expect={EVENT},
    )
    return AutomationCore(
        name=f"{name}: {_RUN_AFTER} {', '.join(builders)}",
        trigger=trigger,
        actions=[RunDeployment.model_validate({"deployment_id": deployment})],
        owner_resource=owner(deployment),
    )


def restart(deployment: UUID, name: str) -> AutomationCore:
    """Start a new run when one ends, unless it was cancelled or a newer one has replaced it."""
    endings = ("Completed", "Failed", "TimedOut", "Crashed")
    events = {f"prefect.flow-run.{state}" for state in endings}
    return AutomationCore(
        name=f"{name}: {_RESTART}",
        trigger=_trigger_for_each_run(deployment, expect=events),
        actions=[RunDeployment.model_validate({"deployment_id": deployment})],
        owner_resource=owner(deployment),
    )
