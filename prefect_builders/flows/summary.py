"""A run's summary, in Markdown. Its size does not depend on the number of items."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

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

MAX_QUERY = 2_000
_ALWAYS = ("built", "unchanged", "failed", "deleted")
_WHY = {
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
        Those of them that this run set to another value than the code's, with the code's.
    """

    options: Options = field(default_factory=Options)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    changed: Mapping[str, Any] = field(default_factory=dict)


def summary_of(report: Report, inputs: Inputs, notes: list[str]) -> str:
    parts = [counts_of(report), *map(sentence, notes), *_steps(report), *problems_of(report)]
    parts += [*_causes(report), *inputs_of(inputs), *_slowest(report)]
    return "\n\n".join(parts)


def sentence(note: str) -> str:
    return text(note, MAX_QUERY)


def counts_of(report: Report) -> str:
    counts = {n: f"{c:,}" for n, c in report.numbers().items() if c or n in _ALWAYS}
    counts |= {"seconds": f"{report.seconds:,.1f}", "items a second": show_rate(report.rate)}
    return table([name.replace("_", " ") for name in counts], [list(counts.values())])


def problems_of(report: Report) -> Iterator[str]:
    """The checks, the errors and the failed items, each with its builder."""
    reports = _reports(report)
    checks = [
        [
            text(c.name),
            f"failed: {text(c.error)}" if c.error else "passed",
            text(place_in(c.traceback)),
            text(name),
        ]
        for name, each in reports.items()
        for c in each.checks
    ]
    if checks:
        yield "### Checks"
        yield table(["check", "result", "raised at", "builder"], checks)
    errors = [
        list(map(text, [error.partition('\n  File "')[0], place_in(error), name]))
        for name, each in reports.items()
        for error in each.errors
    ]
    if errors:
        yield "### Errors"
        yield table(["error", "raised at", "builder"], errors[:MAX_FAILURES_LISTED])
    share = max(MAX_FAILURES_LISTED // max(sum(bool(r.failures) for r in reports.values()), 1), 1)
    rows = [
        list(map(text, [show_key(f.key), f.error, place_in(f.traceback), name, f.chunk]))
        for name, each in reports.items()
        for f in each.failures[:share]
    ]
    if rows:
        yield f"### Failures ({len(rows)} of {report.failed + report.failed_earlier:,})"
        yield table(["key", "error", "raised at", "builder", "chunk"], rows)


def inputs_of(inputs: Inputs) -> Iterator[str]:
    """The query, the options that are not at their defaults, and the builder's parameters."""
    given = {n: v for n in OPTIONS if (v := getattr(inputs.options, n)) != OPTIONS[n].default}
    query = given.pop("query", None)
    rows = [["query", text(to_json(query), MAX_QUERY) if query else "none"]]
    for name, value in inputs.parameters.items():
        usual = (
            f" (the code has {text(to_json(inputs.changed[name]))})"
            if name in inputs.changed
            else ""
        )
        rows.append([text(name), text(to_json(value)) + usual])
    rows += [[text(name), text(to_json(value))] for name, value in given.items()]
    yield from ["### Query and parameters", table(["name", "value"], rows)]


def _causes(report: Report) -> Iterator[str]:
    """Why each builder had items to build. The causes of its passes or phases are added up."""
    items = Counter[tuple[str, Reason, str]]()
    for name, each in _reports(report).items():
        for cause in each.causes:
            items[name, cause.reason, cause.detail] += cause.items
    rows = [
        [f"{count:,}", f"{_WHY.get(reason, reason)}{detail and ': '}{text(detail)}", text(name)]
        for (name, reason, detail), count in items.items()
    ]
    if rows:
        yield "### Why items were built"
        yield table(["items", "reason", "builder"], rows)


def _slowest(report: Report) -> Iterator[str]:
    timings = [(timing, name) for name, each in _reports(report).items() for timing in each.slowest]
    rows = [
        [text(name), text(timing.item), f"{timing.seconds:.3f}"]
        for timing, name in sorted(timings, reverse=True)[:MAX_SLOWEST]
    ]
    if rows:
        yield "### Slowest items"
        yield table(["builder", "item", "seconds"], rows)


def _reports(report: Report) -> dict[str, Report]:
    """Those of a pipeline's builders, or else the report itself."""
    if steps := getattr(report, "steps", None):
        return {name: step.report for name, step in steps.items() if step.report}
    return {report.builder: report}


def _steps(report: Report) -> Iterator[str]:
    """A row for each builder or node of a pipeline."""
    rows = []
    for name, step in getattr(report, "steps", {}).items():
        counts = [f"{getattr(step.report, n):,}" if step.report else "" for n in _ALWAYS]
        why = "" if step.report else text(step.error)
        rows.append([text(name), step.state, *counts, f"{step.seconds:,.1f}", why])
    if rows:
        yield from ["### Steps", table(["step", "state", *_ALWAYS, "seconds", "why"], rows)]
