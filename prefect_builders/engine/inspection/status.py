"""Gathering the facts of a builder's `Status`, from its stores or from a run that just ended.

The `status` command calls `statuses_of`, which plans each builder. A flow or a watch that has just
run calls `status_from_report`, which needs no plan. `verdict.py` judges the facts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime

from prefect_builders.engine.checks import Checks, owner_by_name, why_held
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten.run_notes import (
    RecordedRun,
    recorded_runs,
    simple_parameters,
)
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.stages import templates_of
from prefect_builders.engine.template.planning import planned
from prefect_builders.engine.template.sinks import unsettled_rows
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.stores import Store
from prefect_builders.stores.documents.timestamps import utc_now


def statuses_of(
    builders: Mapping[str, object], before: Callable[[str], set[str]]
) -> dict[str, Status]:
    """Return the status of each builder of a pipeline, whose stores must be connected.

    `builders` is in the order of a run, and `before` names all that a builder waits for.
    """
    found: dict[str, Status] = {}
    for name, builder in builders.items():
        earlier = before(name)
        upstream = [status for status in found.values() if status.builder in earlier]
        status = status_of(builder, [each.builder for each in upstream if not each.fresh])
        # A target is no more recent than the oldest of those that it is built from.
        lags = [each.lag_seconds for each in [status, *upstream]]
        known = [lag for lag in lags if lag is not None]
        lag = max(known) if len(known) == len(lags) else None
        found[name] = replace(status, builder=name, lag_seconds=lag)
    return found


def status_of(builder: object, waiting_on: Sequence[str] = ()) -> Status:
    """Return a builder's status, from its connected stores.

    `waiting_on` names the builders before it that are not fresh.
    """
    definition = define(builder)
    status = _without_facts(definition, utc_now())
    try:
        if not definition.is_incremental:
            status = _with_recorded_runs(status, definition)
        elif not waiting_on or all(source.exists() for source in definition.sources):
            status = _with_plans(status, definition)
    except ConfigurationError as error:  # which would stop a run too
        status = replace(status, error=str(error))
    return replace(status, waiting_on=list(waiting_on), held_back=why_held(definition))


def status_now(builder: object, waiting_on: Sequence[str] = ()) -> Status:
    """Do as `status_of` does, for a builder whose stores are closed. They are closed again."""
    definition = define(builder)
    with ExitStack() as connections:
        for store in definition.stores:
            connections.callback(store.close)
            if not waiting_on or store.exists():  # an earlier builder may be yet to make it
                store.connect_without_creating()
        return status_of(definition, waiting_on)


def settles_status(builder: object, report: Report, options: Options) -> bool:
    """Say whether a run of the unchanged builder found all that a new plan would find."""
    if options.query or options.limit or report.errors or report.unfinished:
        return False
    if not define(builder).is_incremental:
        return report.ok
    # Orphans that a failed check kept in place may or may not be due for removal.
    return not (report.failed_checks and report.orphans)


def status_from_report(
    builder: object, report: Report, began: datetime, waiting_on: Sequence[str] = ()
) -> Status:
    """Return what `status_of` would, for a report that `settles_status`. No store is asked.

    A run vouches for the sources as they were when it began.
    """
    definition = define(builder)
    left = 0 if definition.is_incremental else None
    return replace(
        _without_facts(definition, began),
        last_built=report.last_built,
        stale=left,
        to_remove=left,
        failed=report.failed + report.failed_earlier,
        left_out=report.left_out,
        check_errors={check.name: check.error for check in report.failed_checks},
        waiting_on=list(waiting_on),
    )


def _without_facts(definition: Definition, as_of: datetime) -> Status:
    targets = [target.name for target in definition.targets]
    return Status(builder=definition.name, targets=targets, as_of=as_of)


def _with_plans(status: Status, definition: Definition) -> Status:
    """Add what a template has to do, in all its stages."""
    stale = 0
    to_remove = 0
    failed = 0
    left_out = 0
    manifests = []
    for stage, options in templates_of(definition, Options(retry_failed=False)):
        with planned(stage, options) as plan:
            stale += len(plan.findings.work) or _rows_to_mend(plan.findings, stage.target)
            to_remove += plan.findings.removals
            failed += plan.findings.failed_earlier
            left_out += sum(source.left_out for source in plan.records.lineage.sources)
            manifests.append(plan.records.before)
            checks = Checks(stage, plan.records.target.owner)
    status = replace(status, stale=stale, to_remove=to_remove, failed=failed, left_out=left_out)
    status = _with_history(_with_checks(status, checks), manifests)
    lag = 0.0 if status.fresh else _seconds_since(status.last_right)
    return replace(status, lag_seconds=lag)


def _rows_to_mend(findings: Findings, target: Store) -> int:
    """Count a sink's unsettled rows, which no plan shows. Return 0 if the plan has removals."""
    return 0 if findings.removals else unsettled_rows(target)


def _with_history(status: Status, manifests: list[Manifest]) -> Status:
    """Add the times of the last runs, from the manifest of each of the builder's stages."""
    right_times = [record.last_right for record in manifests if record.last_right]
    build_times = [record.last_built for record in manifests if record.last_built]
    status = replace(
        status,
        last_right=min(right_times) if len(right_times) == len(manifests) else None,
        last_built=max(build_times, default=None),
    )
    runs = [record.last_run for record in manifests if record.last_run]
    if not runs:
        return status
    durations = [run["seconds"] for run in runs if "seconds" in run]
    return replace(
        status,
        last_run=max(run["at"] for run in runs),
        last_run_ok=all(run["ok"] for run in runs),
        last_run_seconds=round(sum(durations), 3) if durations else None,
    )


def _with_recorded_runs(status: Status, definition: Definition) -> Status:
    """Return a hand-written builder's status, completed from its recorded runs.

    Only a run can tell what a hand-written builder has to do, so its last one must stand in.

    A run that only built a few documents, as the code would, leaves the verdict as it was.
    """
    status = _with_checks(status, Checks(definition, owner_by_name(definition)))
    parameters = digest(simple_parameters(definition.builder))
    deciding_run = None
    with closing(recorded_runs(definition.builder)) as runs:
        for run in runs:
            status = _with_times_of(status, run)
            is_partial = run.note and run.note.partial and run.note.parameters == parameters
            if deciding_run is None and not is_partial:
                deciding_run = run
            if run.complete and not _why_unproven(run, parameters) and not status.last_right:
                status = replace(status, last_right=run.note.began if run.note else run.at)
            if deciding_run and status.last_right and status.last_built:
                break
    if deciding_run is None:
        return replace(status, unproven="no whole run is recorded")
    status = replace(
        status,
        failed=deciding_run.note.failed if deciding_run.note else None,
        unproven=_why_unproven(deciding_run, parameters),
        lag_seconds=_seconds_since(status.last_right),
    )
    if status.fresh and status.last_right:
        return replace(status, as_of=status.last_right)
    return status


def _why_unproven(run: RecordedRun, parameters: str) -> str:
    """Say why a recorded run does not show that the target is right, or return ""."""
    if run.note and run.note.parameters != parameters:
        return "its last run had other parameters"
    if run.note and run.note.narrowed:
        return "its last run had a query or a limit"
    return "" if run.complete else "its last run is not complete"


def _with_times_of(status: Status, run: RecordedRun) -> Status:
    """Fill in the times that no newer run has given."""
    ended = run.note.ended if run.note else None
    if run.note and run.note.built and not status.last_built:
        status = replace(status, last_built=ended)
    if status.last_run:
        return status
    return replace(
        status,
        last_run=ended or run.at,
        last_run_ok=run.complete and not status.failed_checks,
        last_run_seconds=(ended - run.note.began).total_seconds() if run.note and ended else None,
    )


def _with_checks(status: Status, checks: Checks) -> Status:
    """Add the checks that have failed, and those that have not run since the last writes."""
    record = checks.last()
    with_result = {check.name for check in record.checks if check.error or not record.unchecked}
    return replace(
        status,
        check_errors={check.name: check.error for check in record.failed},
        unchecked=[name for name in checks.listed if name not in with_result],
    )


def _seconds_since(time: datetime | None) -> float | None:
    return round(max((utc_now() - time).total_seconds(), 0), 3) if time else None
