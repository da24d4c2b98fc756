"""A run's summary, in Markdown. Its size does not depend on the number of items."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

from prefect_builders.engine.options import OPTIONS, Options
from prefect_builders.engine.report import (
    MAX_FAILURES_LISTED,
    MAX_SLOWEST,
    Report,
    place_in,
    show_rate,
)
from prefect_builders.flows.markdown import table, text
from prefect_builders.incremental.plan import Reason, show_key
from prefect_builders.stores.documents.encoding import to_json

if TYPE_CHECKING:
    from prefect_builders.dataflow import GraphReport

MAX_QUERY = 2_000
_ALWAYS_SHOWN = ("built", "unchanged", "failed", "deleted")
_REASON_IN_WORDS = {
    Reason.NEW: "They are new",
    Reason.CHANGED: "Their source changed",
    Reason.LOOKUP_CHANGED: "A look-up has another answer",
    Reason.EXPIRED: "Their results had expired",
    Reason.BUILDER_CHANGED: "The builder changed",
    Reason.REPAIRED: "Their documents in the target were edited",
    Reason.FORCED: "The run was a full rebuild",
    Reason.FAILED: "They had failed before",
}


@dataclass(frozen=True)
class Inputs:
    """What a run was asked to do.

    Attributes
    ----------
    options : Options
    parameters : dict
        The builder's own parameters that its form shows, with their values in this run.
    changed : dict
        The value in the code of each parameter that this run set to another value.
    """

    options: Options = field(default_factory=Options)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    changed: Mapping[str, Any] = field(default_factory=dict)


def summary_of(report: Report, inputs: Inputs, notes: list[str]) -> str:
    """Return the whole summary. The other functions here each give the paragraphs of a section."""
    paragraphs = [
        counts_of(report),
        *map(sentence, filter(None, [report.release, *notes])),
        *_steps(report),
        *problems_of(report),
        *_causes(report),
        *inputs_of(inputs),
        *_slowest(report),
    ]
    return "\n\n".join(paragraphs)


def sentence(note: str) -> str:
    """Return a note, which may quote the user's query, as a paragraph."""
    return text(note, MAX_QUERY)


def counts_of(report: Report) -> str:
    """Return a table of the run's counts, its time and its rate."""
    columns = {
        name.replace("_", " "): f"{count:,}"
        for name, count in report.numbers().items()
        if count or name in _ALWAYS_SHOWN
    }
    columns["seconds"] = f"{report.seconds:,.1f}"
    columns["items a second"] = show_rate(report.rate)
    return table(list(columns), [list(columns.values())])


def problems_of(report: Report) -> list[str]:
    """Return the sections for the checks, the errors and the failed items."""
    return [*_checks(report), *_errors(report), *_failures(report)]


def _section(heading: str, columns: list[str], rows: list[list[str]]) -> list[str]:
    """Return a heading and a table, or nothing if there are no rows."""
    return [f"### {heading}", table(columns, rows)] if rows else []


def _checks(report: Report) -> list[str]:
    rows = []
    for builder, own in _reports_by_builder(report).items():
        for check in own.checks:
            result = f"failed: {text(check.error)}" if check.error else "passed"
            rows.append([text(check.name), result, text(place_in(check.traceback)), text(builder)])
    return _section("Checks", ["check", "result", "raised at", "builder"], rows)


def _errors(report: Report) -> list[str]:
    rows = []
    for builder, own in _reports_by_builder(report).items():
        for error in own.errors:
            message, _, _traceback = error.partition('\n  File "')
            rows.append([text(message), text(place_in(error)), text(builder)])
    return _section("Errors", ["error", "raised at", "builder"], rows[:MAX_FAILURES_LISTED])


def _failures(report: Report) -> list[str]:
    """List the first failed items. The builders that have any share the rows equally."""
    failing = {name: own for name, own in _reports_by_builder(report).items() if own.failures}
    rows = []
    for builder, own in failing.items():
        share = max(MAX_FAILURES_LISTED // len(failing), 1)
        for failure in own.failures[:share]:
            raised_at = place_in(failure.traceback)
            cells = [show_key(failure.key), failure.error, raised_at, builder, failure.chunk]
            rows.append([text(cell) for cell in cells])
    heading = f"Failures ({len(rows)} of {report.failed + report.failed_earlier:,})"
    return _section(heading, ["key", "error", "raised at", "builder", "chunk"], rows)


def inputs_of(inputs: Inputs) -> list[str]:
    """List the query, the builder's parameters, and the options that are not at their defaults."""
    query = inputs.options.query
    rows = [["query", text(to_json(query), MAX_QUERY) if query else "none"]]
    for name, value in inputs.parameters.items():
        shown = text(to_json(value))
        if name in inputs.changed:
            shown += f" (the code has {text(to_json(inputs.changed[name]))})"
        rows.append([text(name), shown])
    for name, option in OPTIONS.items():
        value = getattr(inputs.options, name)
        if name != "query" and value != option.default:
            rows.append([text(name), text(to_json(value))])
    return _section("Query and parameters", ["name", "value"], rows)


def _causes(report: Report) -> list[str]:
    """Say why each builder had items to build. The causes of its passes or phases are added up."""
    items = Counter[tuple[str, Reason, str]]()
    for builder, own in _reports_by_builder(report).items():
        for cause in own.causes:
            items[builder, cause.reason, cause.detail] += cause.items
    rows = []
    for (builder, reason, detail), count in items.items():
        why = _REASON_IN_WORDS.get(reason, reason)
        if detail:
            why += f": {text(detail)}"
        rows.append([f"{count:,}", why, text(builder)])
    return _section("Why items were built", ["items", "reason", "builder"], rows)


def _slowest(report: Report) -> list[str]:
    timings = []
    for builder, own in _reports_by_builder(report).items():
        timings += [(timing, builder) for timing in own.slowest]
    rows = [
        [text(builder), text(timing.item), f"{timing.seconds:.3f}"]
        for timing, builder in sorted(timings, reverse=True)[:MAX_SLOWEST]
    ]
    return _section("Slowest items", ["builder", "item", "seconds"], rows)


def _has_steps(report: Report) -> TypeGuard[GraphReport]:
    """Say whether the report is a `GraphReport`, without the cost of importing that class."""
    return hasattr(report, "steps")


def _reports_by_builder(report: Report) -> dict[str, Report]:
    """Return the reports of a pipeline's builders, or else the report itself."""
    if _has_steps(report) and report.steps:
        return {name: step.report for name, step in report.steps.items() if step.report}
    return {report.builder: report}


def _steps(report: Report) -> list[str]:
    """List each builder or node of a pipeline, with its counts or else its error."""
    if not _has_steps(report):
        return []
    rows = []
    for name, step in report.steps.items():
        if step.report:
            numbers = step.report.numbers()
            counts = [f"{numbers[count]:,}" for count in _ALWAYS_SHOWN]
            why = ""
        else:
            counts = ["" for _ in _ALWAYS_SHOWN]
            why = text(step.error)
        rows.append([text(name), step.state, *counts, f"{step.seconds:,.1f}", why])
    return _section("Steps", ["step", "state", *_ALWAYS_SHOWN, "seconds", "why"], rows)
