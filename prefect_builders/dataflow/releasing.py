"""A pipeline as the subject of a release."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping

from prefect_builders.dataflow.dataflow import DataFlow
from prefect_builders.dataflow.node import Edge, Port
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases.survey import Selection


def selection_of_graph(dataflow: DataFlow, run: Callable[[DataFlow, Options], Report]) -> Selection:
    """Return a dataflow's builders for a release. `run` runs a dataflow, and reports a failure."""
    builders = dataflow.builders()
    for name in dataflow.graph().order():
        if name not in builders:
            raise ConfigurationError(
                f"the node {name} is no builder, so it cannot be part of a release. Choose only "
                "templates and map-reduces, with --select, or run without staging."
            )

    def run_builders(chosen: Mapping[str, UserBuilder], options: Options) -> Report:
        return run(_with_builders(dataflow, chosen), options)

    return Selection(dataflow.id, builders, run_builders)


def _with_builders(dataflow: DataFlow, builders: Mapping[str, UserBuilder]) -> DataFlow:
    """Return a dataflow of only these nodes, each with the builder that is given for it."""
    part = DataFlow(dataflow.id)
    for name, node in dataflow.nodes.items():
        if isinstance(node, BuilderNode) and name in builders:
            stand_in = copy.copy(node)
            stand_in.builder = builders[name]
            part.nodes[name] = stand_in  # `add_node` would list the builder a second time.
    for edge in dataflow.edges:
        source = part.nodes.get(edge.source.node.node_id)
        target = part.nodes.get(edge.target.node.node_id)
        if source and target:
            ends = Port(source, edge.source.variable), Port(target, edge.target.variable)
            part.add_edge(Edge(*ends))
    return part
