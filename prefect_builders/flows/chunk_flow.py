"""One chunk as a flow run of its own, which a fanned-out run starts in its work pool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from prefect import Flow

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.engine.run import Setting, logger_of
from prefect_builders.engine.steps.process import process
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.flows.form import Form
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.tasks.logs import forwarding
from prefect_builders.workers import explained
from prefect_builders.workers.stopper import Stopper


class ChunkFlowFailed(BuildFailed):
    """A chunk's flow run has failed. Its message says which run to retry."""

    def __str__(self) -> str:
        advice = "Retry the parent run, and not this chunk. The parent redoes only what is left."
        return f"{super().__str__()}\n{advice}"


RETRY_THE_PARENT_TOO = (
    "This was only one chunk. If the parent run has failed, retry it too: it makes the checks, "
    "removes orphans and updates the status page."
)


def chunk_flow_name(parent: str) -> str:
    return f"{parent} chunk"


def chunk_flow(parent: str, builders: Mapping[str, UserBuilder]) -> Flow[..., Report]:
    """Return the flow for the chunks of the flow called `parent`, which has these builders."""

    def run_chunk(builder: str, run: str, chunk: int, parameters: dict[str, Any]) -> Any:
        def work(setting: Setting) -> tuple[Report, str]:
            if builder not in builders:
                raise ConfigurationError(f"{parent} has no builder {builder!r} on this worker.")
            chosen = Form(Options(), builders[builder]).builder(parameters)
            try:
                # No polling for a cancellation: the worker that started this run signals it.
                report = process_item(chosen, run, chunk, Stopper())
            except BuildFailed as error:
                raise ChunkFlowFailed(error.report) from None
            lines = [report.summary()]
            if setting.retrying:
                lines.append(RETRY_THE_PARENT_TOO)
            return report, "\n".join(lines)

        return run_to_end(work, repeatable=False)

    description = f"One chunk of a run of {parent}. That run starts it, and it has no other use."
    return DeployableFlow(
        run_chunk, name=chunk_flow_name(parent), description=description, persist_result=False
    )


def process_item(builder: UserBuilder, run: str, chunk: int, stopper: Stopper) -> Report:
    """Build what is left of a chunk on this machine."""
    with forwarding(logger_of(builder).name), explained():
        report = process(builder, run, chunk, stopper=stopper)
    if not report.ok:
        raise BuildFailed(report)
    return report
