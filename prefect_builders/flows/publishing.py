"""A run's report as a log line, an artifact and an event."""

from __future__ import annotations

from collections.abc import Sequence

from prefect.logging import get_run_logger

from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.flows.cards import save_summary
from prefect_builders.flows.events import emit_finished
from prefect_builders.flows.summary import Inputs, summary_of


def publish(
    report: Report,
    statuses: Sequence[Status | None],
    inputs: Inputs,
    resumed: bool,
    notes: Sequence[str] = (),
) -> tuple[Report, str]:
    """Return the report with a message for the run's state, or raise `BuildFailed`.

    `statuses` has the verdict of each builder of the run, or None where it is not known.
    """
    emit_finished(report, statuses, resumed)
    return show(report, inputs, notes)


def show(report: Report, inputs: Inputs, notes: Sequence[str] = ()) -> tuple[Report, str]:
    """Do as `publish` does, but emit no event, as for a run that no reader sees."""
    logger = get_run_logger()
    for note in notes:
        logger.warning("%s", note)
    save_summary(report.builder, _outcome(report), summary_of(report, inputs, list(notes)))
    if not report.ok:
        raise BuildFailed(report)
    logger.info("%s", report.summary())
    return report, "\n".join([report.summary(), *notes])


def _outcome(report: Report) -> str:
    """Return the few words that the summary's card shows."""
    words = [f"{report.built:,} built"]
    if failed := report.failed + report.failed_earlier:
        words.append(f"{failed:,} failed")
    elif not report.ok:
        words.append("and the run failed")
    return ", ".join(words)
