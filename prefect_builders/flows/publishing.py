"""A run's report as a log line, an artifact and an event."""

from __future__ import annotations

from collections.abc import Sequence

from prefect.client.schemas.actions import ArtifactCreate
from prefect.logging import get_run_logger

from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.flows import server
from prefect_builders.flows.events import emit_finished
from prefect_builders.flows.markdown import slug
from prefect_builders.flows.summary import Inputs, summary_of


def publish(
    report: Report, inputs: Inputs, resumed: bool, notes: Sequence[str] = ()
) -> tuple[Report, str]:
    """Return the report with a message for the run's state, or raise `BuildFailed`."""
    logger = get_run_logger()
    for note in notes:
        logger.warning("%s", note)
    emit_finished(report, resumed)
    save_summary(report.builder, summary_of(report, inputs, list(notes)))
    if not report.ok:
        raise BuildFailed(report)
    logger.info("%s", report.summary())
    return report, "\n".join([report.summary(), *notes])


def save_summary(name: str, markdown: str) -> None:
    # Under one key, the Artifacts page keeps a builder's summaries together.
    key, run = f"{slug(name)[:200]}-summary".lstrip("-"), server.this_run().id
    summary = ArtifactCreate(
        key=key, type="markdown", description="Summary", data=markdown, flow_run_id=run
    )
    server.save("the summary", lambda client: client.create_artifact(summary))
