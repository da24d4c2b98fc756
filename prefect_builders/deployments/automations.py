"""The automations that belong to a deployment. Prefect deletes them along with it."""

from __future__ import annotations

import glob
from datetime import timedelta
from uuid import UUID

from prefect.client.schemas.objects import StateType
from prefect.events import AutomationCore, EventTrigger, Posture, ResourceSpecification
from prefect.events.actions import ChangeFlowRunState, RunDeployment

from prefect_builders.flows.publishing import CHANGED, EVENT, resource_id

HEARTBEAT = "prefect.flow-run.heartbeat"
# Not a wildcard: Running can arrive after the first heartbeat, and would call off the watch.
_QUIET_STATES = (
    *("Completed", "Failed", "TimedOut", "Cancelled", "Crashed"),
    *("AwaitingRetry", "Paused", "Suspended"),
)


def owner(deployment: UUID) -> str:
    return f"prefect.deployment.{deployment}"


def crash_watch(deployment: UUID, name: str, seconds: int) -> AutomationCore:
    """Mark a run Crashed once its heartbeats stop, which frees the deployment for the next."""
    runs_of = {"prefect.resource.id": owner(deployment), "prefect.resource.role": "deployment"}
    trigger = EventTrigger(
        match=ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"}),
        match_related=ResourceSpecification(dict(runs_of)),
        for_each={"prefect.resource.id"},
        after={HEARTBEAT},
        expect={HEARTBEAT, *(f"prefect.flow-run.{state}" for state in _QUIET_STATES)},
        posture=Posture.Proactive,
        within=timedelta(seconds=seconds),
    )
    message = f"No heartbeat for {seconds} s: its process or its machine is gone."
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=False)
    return AutomationCore(
        name=f"{name}: crash silent runs",
        trigger=trigger,
        actions=[crash],
        owner_resource=owner(deployment),
    )


def run_after(deployment: UUID, name: str, builders: list[str]) -> AutomationCore:
    """Start a run when one of the builders has built or deleted something."""
    patterns = [glob.escape(resource_id(builder)) for builder in builders]
    trigger = EventTrigger(
        match=ResourceSpecification({"prefect.resource.id": patterns, CHANGED: "true"}),
        expect={EVENT},
    )
    return AutomationCore(
        name=f"{name}: run after {', '.join(builders)}",
        trigger=trigger,
        actions=[RunDeployment.model_validate({"deployment_id": deployment})],
        owner_resource=owner(deployment),
    )
