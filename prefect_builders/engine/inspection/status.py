"""Whether a builder's target is fresh, and if not, what stands in the way."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from prefect_builders.engine.checks import Checks, owner_by_name, why_held
from prefect_builders.engine.modes import is_incremental
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import name_of, stages_of
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.records import Records
from prefect_builders.stores import as_store


@dataclass
class Status:
    """One builder, as its stores show it now.

    Attributes
    ----------
    problems : list of str
        Why it is not `fresh`, in words.
    last_right, last_run : datetime, optional
        The start of the last run that left nothing stale, and the end of the last run, in UTC.
    stale, to_remove, failed : int, optional
        Items to build, to delete or orphan, and that failed. None for a hand-written builder.
    left_out : int
        Source documents that are failure records of a builder upstream.
    """

    builder: str
    targets: list[str]
    fresh: bool = False
    problems: list[str] = field(default_factory=list)
    last_right: datetime | None = None
    last_run: datetime | None = None
    last_run_ok: bool | None = None
    stale: int | None = None
    to_remove: int | None = None
    failed: int | None = None
    left_out: int = 0
    failed_checks: list[str] = field(default_factory=list)
    waiting_on: list[str] = field(default_factory=list)


def status_of(builder: Any, waiting_on: Sequence[str] = ()) -> Status:
    """`waiting_on` names the builders before it that are not fresh."""
    targets = [as_store(target).name for target in builder.targets]
    status = Status(name_of(builder), targets, waiting_on=list(waiting_on))
    try:
        if not is_incremental(builder):
            _add_ledger(status, builder)
        elif not waiting_on or all(as_store(source).exists() for source in builder.sources):
            _add_plans(status, builder)
    except ConfigurationError as error:  # which would stop a run too
        status.problems.append(str(error))
    status.problems += [f"waiting on {' and '.join(waiting_on)}"] * bool(waiting_on)
    status.problems += why_held(builder)
    status.fresh = not status.problems
    return status


def check_problems(builder: Any) -> list[str]:
    """The checks that keep a template from being fresh: its own, and those of its sources."""
    status = Status(builder.name, [])
    with Records(stage := stages_of(builder, Options())[-1][0]) as records:
        _add_checks(status, Checks(stage, records.target.owner))
    return [*status.problems, *why_held(builder)]


def _add_plans(status: Status, builder: Any) -> None:
    stale = to_remove = failed = 0
    manifests = []
    for stage, options in stages_of(builder, Options(retry_failed=False)):
        with planned(stage, options) as plan:
            stale += len(plan.findings.work)
            to_remove += plan.findings.removals
            failed += plan.findings.failed_earlier
            status.left_out += sum(source.left_out for source in plan.records.lineage.sources)
            manifests.append(plan.records.before)
            checks = Checks(stage, plan.records.target.owner)
    status.stale, status.to_remove, status.failed = stale, to_remove, failed
    rights = [record.last_right for record in manifests if record.last_right]
    status.last_right = min(rights) if len(rights) == len(manifests) else None
    if runs := [record.last_run for record in manifests if record.last_run]:
        status.last_run = max(run["at"] for run in runs)
        status.last_run_ok = all(run["ok"] for run in runs)
    counts = {"stale": stale, "to remove": to_remove, "failed": failed}
    counts["waiting on an upstream failure"] = status.left_out
    status.problems += [f"{count:,} {words}" for words, count in counts.items() if count]
    _add_checks(status, checks)


def _add_ledger(status: Status, builder: Any) -> None:
    """Only a run can tell what a hand-written builder has to do, so its last one must stand in."""
    last = None
    for target in map(as_store, builder.targets[:1]):
        with (
            suppress(StoreConfigurationError),
            closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store,
        ):
            runs = store.query({"builder": {"$exists": True}}, sort={"at": -1})
            ours = [run for run in runs if run["builder"].rpartition(":")[0] == status.builder]
            last = ledger.checked(ours[0]) if ours else None
    _add_checks(status, Checks(builder, owner_by_name(builder)))
    if last is None:
        status.problems.append("no run is recorded")
        return
    status.last_run = last["at"]
    status.last_run_ok = last["complete"] and not status.failed_checks
    status.last_right = status.last_run if status.last_run_ok else None
    status.problems += ["its last run is not complete"] * (not last["complete"])


def _add_checks(status: Status, checks: Checks) -> None:
    record = checks.last()
    status.failed_checks = [check.name for check in record.failed]
    status.problems += [f"the check {c.name} failed: {c.error}" for c in record.failed]
    made = {check.name for check in record.checks if check.error or not record.unchecked}
    status.problems += [f"the check {n} is yet to run" for n in checks.listed if n not in made]
