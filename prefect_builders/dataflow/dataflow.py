"""`DataFlow`: nodes, the edges between them, and all that is checked before they run."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from prefect_builders.copies import deep_copy
from prefect_builders.dataflow.graph import Graph
from prefect_builders.dataflow.node import EDGE_EXAMPLE, Edge, Node, Port
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.dataflow.report import GraphReport
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.dataflow.store_order import collections_of, optional_links, store_links
from prefect_builders.dataflow.type_checks import describe, fits, is_optional
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest.listing import Listable, add_to_list
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.workers.faults import headline


class DataFlow:
    """A graph of nodes, in which outputs feed inputs.

    A node also runs after those that write a store or a file that it reads, with no edge.

    Parameters
    ----------
    dataflow_id : str
        Its name, and that of its flow.
    """

    def __init__(self, dataflow_id: str) -> None:
        if not (isinstance(dataflow_id, str) and dataflow_id):
            raise ConfigurationError("DataFlow takes a name, as text.")
        self.id = dataflow_id
        self.nodes: dict[str, Node] = {}
        self.edges: list[Edge] = []
        self.listed_builders: list[Listable] = []
        self._selected: set[str] | None = None

    def add_node(self, node: Node) -> None:
        if not isinstance(node, Node):
            what = f"class {node.__name__}" if isinstance(node, type) else type(node).__name__
            raise ConfigurationError(f"add_node takes an instance of a node, not a {what}.")
        if not hasattr(node, "node_id"):
            raise ConfigurationError(
                f"{type(node).__name__}.__init__ must call super().__init__(node_id)."
            )
        if self.nodes.get(node.node_id, node) is not node:
            raise ConfigurationError(f"two nodes have the id {node.node_id!r}. Rename one.")
        if isinstance(node, BuilderNode) and node.node_id not in self.nodes:
            add_to_list(node.builder, self.listed_builders)
        self.nodes[node.node_id] = node

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.add_node(node)

    def add_edge(self, edge: Edge) -> None:
        """Add `a @ "output" > b @ "input"`, and its nodes if they are new."""
        if not isinstance(edge, Edge):
            raise ConfigurationError(f"an edge is {EDGE_EXAMPLE}, not a {type(edge).__name__}.")
        source = edge.source
        target = edge.target
        self.add_nodes([source.node, target.node])
        given = _type_of(source, source.node._output_vars, "output")
        wanted = _type_of(target, target.node._input_vars, "input")
        if not fits(given, wanted):
            raise ConfigurationError(
                f"{source} gives {describe(given)}, but {target} takes {describe(wanted)}."
            )
        if earlier := self._feeds(target.node).get(target.variable):
            raise ConfigurationError(f"{target} is fed twice, by {earlier} and by {source}.")
        self.edges.append(edge)

    def add_edges(self, edges: Iterable[Edge]) -> None:
        for edge in edges:
            self.add_edge(edge)

    def graph(self) -> Graph:
        """Return the graph that orders the nodes. A missing input and a cycle are refused."""
        if not self.nodes:
            raise ConfigurationError(f"dataflow {self.id!r} has no nodes.")
        for node in self.nodes.values():
            for name, kind in node._input_vars.items():
                if name not in self._feeds(node) and not is_optional(kind):
                    raise ConfigurationError(
                        f"no edge feeds {node @ name}, which takes {describe(kind)}."
                    )
        graph = self._edge_graph()
        edges_only = self._edge_graph()
        for before, after, store in store_links(list(self.nodes.values())):
            # Edges win, so that a dataflow can read a store, change the rows and write them back.
            if after not in edges_only.upstream([before]):
                graph.link(before, after, store)
        graph.sorter()  # This refuses a cycle.
        for before, after, reason in optional_links(list(self.nodes.values())):
            if after not in graph.upstream([before]):
                graph.link(before, after, reason)
        return graph if self._selected is None else graph.only(self._selected)

    def select(
        self, names: str | Iterable[str], *, upstream: bool = False, downstream: bool = False
    ) -> Self:
        """Return the part that has these nodes, and the nodes whose outputs they need."""
        graph = self.graph()
        named = {names} if isinstance(names, str) else set(names)
        if unknown := sorted(named - graph.needs.keys()):
            raise ConfigurationError(
                f"there is no {unknown[0]!r} to select (there are: {', '.join(graph.order())})."
            )
        chosen = set(named)
        if upstream:
            chosen |= graph.upstream(named)
        if downstream:
            chosen |= graph.downstream(named)
        part = copy.copy(self)
        part._selected = self._edge_graph().upstream(chosen)
        return part

    def builders(self) -> dict[str, UserBuilder]:
        """Return the builders that would run, in order, by the id of their node."""
        nodes = (self.nodes[name] for name in self.graph().order())
        return {node.node_id: node.builder for node in nodes if isinstance(node, BuilderNode)}

    def outer_stores(self) -> Iterator[Any]:
        """Yield the stores to check at the start: all but inputs that are yet to be written."""
        nodes = [self.nodes[name] for name in self.graph().order()]
        written = [store for node in nodes for store in node._writes()]
        yield from written
        to_be_written = collections_of(written).keys()
        for node in nodes:
            for store in node._reads():
                if to_be_written.isdisjoint(collections_of([store])):
                    yield store

    def takes_query(self, name: str) -> bool:
        """Say whether a run's query applies to a builder.

        Later ones read other kinds of document.
        """
        graph = self.graph()
        return graph.upstream(graph.needs[name]).isdisjoint(self.builders())

    def options_for(self, name: str, options: Options) -> Options:
        """Return a run's options as they apply to one node."""
        if (retries := self.nodes[name]._retries) is not None:
            options = replace(options, retries=retries)
        if options.query and not self.takes_query(name):
            options = replace(options, query=None)
        return options

    def execute(self) -> GraphReport:
        """Run the nodes here and now, one at a time, without Prefect, retries or timeouts.

        The outputs stay on the nodes. If a node fails, those that do not depend on it still run,
        and then `BuildFailed` is raised with its error.
        """
        started = time.monotonic()
        stores = SharedStores(self.nodes.values())

        def visit(name: str) -> Report | None:
            node = self.nodes[name]
            with stores.used_by(node), self.attempt(node):
                node.execute()
            return node.report if isinstance(node, BuilderNode) else None

        steps = Scheduler(self.graph(), visit).run()
        report = GraphReport.of(self.id, steps, time.monotonic() - started)
        if not report.ok:
            raise BuildFailed(report)
        return report

    @contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Surround one execution of a node, and check its outputs.

        It gets copies of its inputs and parameters, so no other node or attempt sees its changes.
        """
        feeds = self._feeds(node)
        for name in node._input_vars:
            setattr(node, name, _copy_of(feeds[name]) if name in feeds else None)
        with node.parameters.temporary_copies():
            yield
        self._check_outputs(node)

    def _check_outputs(self, node: Node) -> None:
        """Refuse a value that would reach another node, and is not of the declared type."""
        for edge in self.edges:
            source = edge.source
            if source.node is not node:
                continue
            found = type(getattr(node, source.variable))
            promised = node._output_vars[source.variable]
            wanted = edge.target.node._input_vars[edge.target.variable]
            for kind in (promised, wanted):
                if not fits(found, kind):
                    raise ConfigurationError(
                        f"{source} must be {describe(kind)}, but execute() left {describe(found)}."
                    )

    def _feeds(self, node: Node) -> dict[str, Port]:
        """Map each of the node's inputs that has an edge to the output that feeds it."""
        incoming = [edge for edge in self.edges if edge.target.node is node]
        return {edge.target.variable: edge.source for edge in incoming}

    def _edge_graph(self) -> Graph:
        graph = Graph(self.nodes)
        for edge in self.edges:
            graph.link(edge.source.node.node_id, edge.target.node.node_id, edge.source.variable)
        return graph

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"


def _type_of(port: Port, variables: Mapping[str, Any], side: str) -> Any:
    if not isinstance(port.variable, str) or port.variable not in variables:
        raise ConfigurationError(
            f"node {port.node.node_id!r} has no {side} {port.variable!r} "
            f"(its {side}s: {', '.join(variables) or 'none'})."
        )
    return variables[port.variable]


def _copy_of(port: Port) -> Any:
    value = getattr(port.node, port.variable)
    try:
        return deep_copy(value)
    except Exception as error:  # noqa: BLE001 - each class refuses in its own way
        raise ConfigurationError(
            f"{port} must be a value that can be copied ({headline(error)})."
        ) from None
