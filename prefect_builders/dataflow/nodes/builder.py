"""A builder as a node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prefect_builders.builders import Options, Report
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.dataflow.node import ComputationalNode
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.engine.checks import checks_of, stores_of_checks
from prefect_builders.engine.door import define
from prefect_builders.engine.report import BuildFailed
from prefect_builders.engine.start import run_serially
from prefect_builders.incremental.fingerprint.declarations import tracked_entries
from prefect_builders.releases.automatic import run_or_release


class BuilderNode(ComputationalNode):
    """Run a builder, after the nodes that write its sources and before those that read its targets.

    In a flow it is a subflow, with the builder's own tasks and workers.

    Parameters
    ----------
    node_id : str
        The node's id.
    builder : Builder
        One of ours or of maggma's.

    Input
    -----
    after : any, optional
        Feed it any output, to wait for a node that writes a source without a `Store`.

    Output
    ------
    report : Report
        What the builder did.
    """

    _input_vars = {"after": object | None}
    _output_vars = {"report": Report}
    report: Report

    def __init__(self, node_id: str, builder: object) -> None:
        super().__init__(node_id)
        self.builder = define(builder).builder

    def execute(self) -> None:
        self.report = run_or_release(self.builder, Options(retries=0, workers=1), run_serially)
        if not self.report.ok:
            raise BuildFailed(self.report)

    def _reads(self) -> Iterable[Any]:
        if isinstance(self.builder, IncrementalBuilder):
            return self.builder.build_inputs()
        return list(self.builder.sources)

    def _checks_against(self) -> Iterable[Any]:
        return stores_of_checks(checks_of(self.builder))

    def _reads_files(self) -> Iterable[Any]:
        return tracked_entries(self.builder) if isinstance(self.builder, IncrementalBuilder) else ()

    def _writes(self) -> Iterable[Any]:
        return list(self.builder.targets)

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.BASE, TypeTag.BUILDER)
