"""A flow run that takes one step of a release, as its form's `release_action` says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prefect.logging import get_run_logger

from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.flows.cards import save_summary
from prefect_builders.flows.form import FormAction
from prefect_builders.flows.markdown import table, text
from prefect_builders.flows.plan_only import FlowBuilder
from prefect_builders.flows.publishing import publish, show
from prefect_builders.flows.summary import Inputs
from prefect_builders.flows.verdicts import VerdictReporter
from prefect_builders.incremental.plan import show_key
from prefect_builders.releases.actions import carry_out
from prefect_builders.releases.diff import Diff, diff
from prefect_builders.releases.survey import Selection
from prefect_builders.workers import explained

FIELDS_SHOWN = 30


def release_step(
    action: FormAction, selection: Selection, builders: Mapping[str, FlowBuilder], inputs: Inputs
) -> tuple[Any, str]:
    """Return the step's result with a message for the run's state, or raise `BuildFailed`."""
    with explained():
        if action == "diff":
            return _show_diffs(selection.name, diff(selection))
        report = carry_out(action, selection, inputs.options)
    if action in ("stage", "discard") or not report.ok:
        return show(report, inputs)  # Readers have seen no change, so followers are not told.
    return publish(report, _post_verdicts(builders), inputs, resumed=True)


def _post_verdicts(builders: Mapping[str, FlowBuilder]) -> list[Status | None]:
    """Check each builder's status after the live targets have changed, and post it."""
    statuses: dict[str, Status | None] = {}
    for name, member in builders.items():
        earlier = {each: status for each, status in statuses.items() if each in member.after}
        waiting_on = [each for each, status in earlier.items() if not (status and status.fresh)]
        reporter = VerdictReporter(member.builder, member.label, waiting_on)
        reporter.look()
        statuses[name] = reporter.status
    return list(statuses.values())


def _show_diffs(name: str, diffs: list[Diff]) -> tuple[list[Diff], str]:
    """Show the counts, the fields and some keys. No value goes to Prefect."""
    sections = []
    for each in diffs:
        sections.append(text(each.summary()))
        rows = [
            [text(field.path), f"{field.documents:,}", text(show_key(field.key, 40))]
            for field in each.fields[:FIELDS_SHOWN]
        ]
        if rows:
            sections.append(table(["field", "documents", "first key"], rows))
    message = "\n".join(each.summary() for each in diffs)
    get_run_logger().info("%s", message)
    save_summary(name, "staged against live", "\n\n".join(sections))
    return diffs, message
