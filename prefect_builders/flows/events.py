"""The event that a run emits with its report, for `--after` and for users' automations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events import emit_event

from prefect_builders.engine.inspection import verdict
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.report import Report
from prefect_builders.flows import server
from prefect_builders.flows.form import PLAN_ONLY, RELEASE_ACTION

EVENT = "prefect-builders.run.finished"
OK = "prefect-builders.ok"
CHANGED = "prefect-builders.changed"
READY = "prefect-builders.ready"
"""The run ended well, and the target has changed since the last run that did."""
FRESH = "prefect-builders.fresh"
"""The status page says Fresh. For a pipeline, those of all its builders do."""
RUNS_LOOKED_AT = 50


def resource_id(builder_name: str) -> str:
    """Return the id by which events name a builder, and by which automations match it."""
    return f"prefect-builders.builder.{builder_name}"


def emit_finished(report: Report, statuses: Sequence[Status | None], resumed: bool) -> None:
    """Emit the event of a run, whose builders have these statuses. None is one that is not known.

    `resumed` says that an earlier attempt at this run may have written something.
    """
    changed = bool(report.built or report.deleted or report.new_orphans)
    labels = {
        OK: report.ok,
        CHANGED: changed,
        READY: report.ok and (changed or resumed or _may_have_unannounced_writes()),
        FRESH: all(status and status.fresh for status in statuses),
    }
    resource = {
        "prefect.resource.id": resource_id(report.builder),
        "prefect.resource.name": report.builder,
        **{label: str(value).lower() for label, value in labels.items()},
    }
    payload = {"ok": report.ok, "seconds": report.seconds, "verdict": _verdict(statuses)}
    emit_event(EVENT, resource, payload=payload | report.numbers())


def _verdict(statuses: Sequence[Status | None]) -> str:
    """Return the verdict of the first builder that is not fresh, if there is one."""
    for status in statuses:
        if status is None:
            return "Not known"
        if not status.fresh:
            return status.verdict
    return verdict.FRESH


def _may_have_unannounced_writes() -> bool:
    """Say whether followers have yet to hear of what an earlier run wrote before it failed.

    If the server does not answer, assume so: a needless run of a follower does no harm.
    """
    follows_bad_run = server.save("the run's event", _follows_bad_run)
    return follows_bad_run is not False


def _follows_bad_run(client: SyncPrefectClient) -> bool:
    """Say whether the last run of this flow, or of this deployment, failed or was cut short."""
    this = server.this_run()
    ended: dict[str, Any] = {
        "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}},
        "start_time": {"is_null_": False},
    }
    same_flow: dict[str, Any] = {"id": {"any_": [this.flow_id]}}
    runs = client.read_flow_runs(
        flow_filter=FlowFilter(**same_flow),
        flow_run_filter=FlowRunFilter(**ended),
        sort=FlowRunSort.END_TIME_DESC,
        limit=RUNS_LOOKED_AT,
    )
    builds = [run for run in runs if _may_write_the_target(run.parameters)]
    own = [run for run in builds if run.deployment_id == this.deployment_id]
    latest = builds[:1] + own[:1]
    return any(not (run.state and run.state.is_completed()) for run in latest)


def _may_write_the_target(parameters: dict[str, Any]) -> bool:
    """Say whether a run with these parameters may write the live target."""
    is_staging = parameters.get(RELEASE_ACTION) in ("stage", "diff", "discard")
    return not (parameters.get(PLAN_ONLY) or is_staging)
