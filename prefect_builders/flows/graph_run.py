"""One run of a pipeline or a dataflow, inside its flow."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from prefect.client.schemas.objects import State

from prefect_builders.builders import Options, Report
from prefect_builders.dataflow import BuilderNode, DataFlow, GraphReport
from prefect_builders.dataflow.report import Step
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled
from prefect_builders.flows import assets, server, status_page
from prefect_builders.flows.description import collection_name
from prefect_builders.flows.markdown import block
from prefect_builders.flows.status_page import Notice
from prefect_builders.flows.subflow import Subflow
from prefect_builders.flows.verdicts import STOPPED, VerdictReporter
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.tasks.node import run_node
from prefect_builders.workers import Budget, cores
from prefect_builders.workers.stopper import Stopper


def labels_of(dataflow: DataFlow) -> dict[str, str]:
    """Return each node's name on status pages, by the node's id.

    A builder keeps its own name, as it has when it runs alone. Only builders that share both a name
    and a target go by their node's id.
    """
    builders = dataflow.builders()
    names_and_targets = {
        node_id: (name_of(builder), *map(collection_name, builder.targets))
        for node_id, builder in builders.items()
    }
    occurrences = Counter(names_and_targets.values())
    labels = {node_id: node_id for node_id in dataflow.nodes}
    for node_id, builder in builders.items():
        if occurrences[names_and_targets[node_id]] == 1:
            labels[node_id] = name_of(builder)
    return labels


class GraphRun:
    """Runs a dataflow's nodes as tasks and its builders as subflows, and posts their verdicts.

    Each step has a thread. The flow's own thread only waits, so signals reach it at once.
    """

    def __init__(
        self, dataflow: DataFlow, options: Options, node_timeout: float | None, setting: Setting
    ) -> None:
        self.dataflow = dataflow
        self.options = options
        self.node_timeout = node_timeout
        self.graph = dataflow.graph()
        self.setting = replace(setting, budget=Budget(options.workers or cores()))
        self._stores = SharedStores(dataflow.nodes.values())
        self._stopper = Stopper()
        self._states: dict[str, State[Any] | None] = {}
        self._labels = labels_of(dataflow)
        self._statuses: dict[str, Status | None] = {}
        """The verdict of each step whose pages have been written. None if it is not known."""
        self._cancelled = False

    def run(self) -> GraphReport:
        """Run every step, each after those that it needs, and return the report."""
        started = time.monotonic()
        threads = self.options.workers or max(cores(), 2)
        scheduler = Scheduler(self.graph, self._visit, threads, self._stores.must_take_turns)
        try:
            with server.repeating(self._ask_if_cancelled, lambda: server.POLL_SECONDS):
                steps = scheduler.run(while_waiting=self._raise_if_cancelled)
        except BaseException:
            self._stopper.stop()
            scheduler.wait()
            self._post_stopped()
            raise
        self._post_the_rest(steps)
        return GraphReport.of(self.dataflow.id, steps, time.monotonic() - started)

    def _visit(self, name: str) -> Report | None:
        """Run one step, in its own thread. Return its report if it is a builder."""
        node = self.dataflow.nodes[name]
        options = self.dataflow.options_for(name, self.options)
        timeout = self.node_timeout if node._timeout is None else node._timeout
        states = (self._states[before] for before in self.graph.needs[name])
        after = [state for state in states if state]  # arrows in the UI
        with self._stores.used_by(node):
            if not isinstance(node, BuilderNode):
                began = utc_now()
                self._states[name] = run_node(
                    self.dataflow, node, options, timeout, self._stopper, after
                )
                self._post_node(Status(builder=name, as_of=began, last_built=utc_now()), ran=True)
                return None
            # Two builders of one class must not take each other's ledger for their own.
            setting = replace(self.setting, run_id=f"{self.setting.run_id}:{name}")
            reporter = self._reporter(name)
            subflow = Subflow(node, reporter, options, setting, timeout, self._stopper)
            try:
                self._states[name] = subflow.run(after)
            finally:
                self._statuses[name] = reporter.status
            return node.report

    def statuses(self) -> list[Status | None]:
        """Return the verdict of each step, in the order of a run. None means not known."""
        return [self._statuses.get(name) for name in self.graph.order()]

    def _reporter(self, name: str) -> VerdictReporter:
        """Make a builder's reporter in the parent run, where a retry will find its card."""
        builder = self.dataflow.builders()[name]
        return VerdictReporter(builder, self._labels[name], self._waiting_on(name))

    def _waiting_on(self, name: str) -> list[str]:
        """Return the earlier builders that are not fresh, and the earlier nodes that failed."""
        earlier = self.graph.upstream(self.graph.needs[name])
        builders = self.dataflow.builders()
        waiting_on = []
        for step in self.graph.order():
            status = self._statuses.get(step)
            if step not in earlier or (status and status.fresh):
                continue
            if step in builders or (status and status.error):
                waiting_on.append(step)
        return waiting_on

    def _post_node(self, status: Status, ran: bool, details: Sequence[str] = ()) -> None:
        """Record the verdict of a node that is no builder, and tell of the stores that it wrote."""
        name = status.builder
        status = replace(status, waiting_on=self._waiting_on(name))
        self._statuses[name] = status
        self._post(name, Notice.of(status, details))
        targets = list(self.dataflow.nodes[name]._writes())
        if ran and targets:
            metadata = assets.metadata_of(None, status)
            assets.emit(self._sources_of(name), targets, not status.error, metadata)

    def _sources_of(self, name: str) -> list[Any]:
        """Return the stores that a node reads, itself or through nodes that pass values on."""
        sources = []
        seen = {name}
        unvisited = [name]
        while unvisited:
            step = unvisited.pop()
            node = self.dataflow.nodes[step]
            written = list(node._writes())
            if written and step != name:
                sources += written
                continue
            sources += node._reads()
            unvisited += self.graph.needs[step].keys() - seen
            seen.update(self.graph.needs[step])
        return sources

    def _post(self, name: str, notice: Notice) -> None:
        """Put a notice on the status page of each store that the step writes."""
        if targets := list(self.dataflow.nodes[name]._writes()):
            status_page.post(self._labels[name], targets, notice, server.this_run())

    def _post_the_rest(self, steps: Mapping[str, Step]) -> None:
        """Judge the steps that were skipped, and the nodes that failed."""
        for name in self.graph.order():
            if name in self._statuses:
                continue
            step = steps[name]
            node = self.dataflow.nodes[name]
            skipped = ["It was skipped:", block(step.error)]
            if isinstance(node, BuilderNode):
                reporter = self._reporter(name)
                with self._stores.used_by(node):
                    reporter.look(skipped)
                self._statuses[name] = reporter.status
            elif step.state == "skipped":
                status = Status(builder=name, as_of=utc_now(), unproven="its last run was skipped")
                self._post_node(status, ran=False, details=skipped)
            else:
                self._post_node(Status(builder=name, as_of=utc_now(), error=step.error), ran=True)

    def _post_stopped(self) -> None:
        """Post that the run was stopped, for each step that has no verdict yet."""
        for name in self.graph.order():
            if name not in self._statuses:
                self._post(name, Notice.not_known(STOPPED))

    def _ask_if_cancelled(self) -> None:
        self._cancelled |= server.is_cancelled()

    def _raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled("the run was cancelled")
