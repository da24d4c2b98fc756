"""A run's report as a log line, artifacts and an event."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from httpx import HTTPError
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event
from prefect.logging import get_run_logger

from prefect_builders.builders import Report
from prefect_builders.incremental.plan import show_key
from prefect_builders.stores.secrets import redact

EVENT = "prefect-builders.run.finished"
CHANGED = "prefect-builders.changed"
MAX_CELL = 300


def resource_id(builder_name: str) -> str:
    return f"prefect-builders.builder.{builder_name}"


def publish(report: Report) -> None:
    if report.ok:  # or else the state's message says it
        get_run_logger().info("%s", report.summary())
    resource = {
        "prefect.resource.id": resource_id(report.builder),
        "prefect.resource.name": report.builder,
        CHANGED: str(bool(report.built or report.deleted)).lower(),
    }
    payload = {"ok": report.ok, "seconds": report.seconds, **report.numbers()}
    emit_event(EVENT, resource, payload=payload)
    # Under one key, the Artifacts page keeps a builder's summaries together.
    key = "-".join([*re.findall(r"[a-z0-9]+", report.builder.lower()), "summary"])
    try:
        create_markdown_artifact(summary_of(report), key, "Summary")
    except HTTPError as error:  # the build itself is over, and its verdict stands
        get_run_logger().warning("The summary could not be saved: %s", error)


def summary_of(report: Report) -> str:
    """The report in Markdown. Its size does not depend on the number of items."""
    always = ("built", "unchanged", "failed", "deleted")
    counts = {n: f"{c:,}" for n, c in report.numbers().items() if c or n in always}
    counts |= {"seconds": f"{report.seconds:,.1f}", "items a second": f"{report.rate:,.0f}"}
    parts = [_table([name.replace("_", " ") for name in counts], [list(counts.values())])]
    if report.errors:
        parts += ["### Errors", _table(["error"], [[_text(error)] for error in report.errors])]
    if report.failures:
        rows = [[_text(show_key(f.key)), _text(f.error)] for f in report.failures]
        parts += [
            f"### Failures ({len(rows)} of {report.failed:,})",
            _table(["key", "error"], rows),
        ]
    if report.slowest:
        rows = [[_text(item), f"{seconds:.3f}"] for seconds, item in report.slowest]
        parts += ["### Slowest items", _table(["item", "seconds"], rows)]
    return "\n\n".join(parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _text(value: str) -> str:
    """Users' text as a code span, the one form that both Prefect UIs leave as it is."""
    line = " ".join(redact(value).split())
    line = line if len(line) <= MAX_CELL else f"{line[:MAX_CELL]}…"
    # A bar ends the cell even there, unless an odd number of backslashes comes before it.
    line = re.sub(r"(\\*)\|", r"\1\1\\|", line)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"
