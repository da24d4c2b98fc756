"""One run of a pipeline or a dataflow, inside its flow."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from prefect.client.schemas.objects import State

from prefect_builders.builders import Options, Report
from prefect_builders.dataflow import BuilderNode, DataFlow, GraphReport
from prefect_builders.dataflow.report import Step
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled
from prefect_builders.flows import server, status_page
from prefect_builders.flows.description import collection_name
from prefect_builders.flows.markdown import block
from prefect_builders.flows.status_page import FRESH, STOPPED, Status
from prefect_builders.flows.subflow import Subflow
from prefect_builders.tasks.node import run_node
from prefect_builders.workers import Budget, cores
from prefect_builders.workers.stopper import Stopper


def labels_of(dataflow: DataFlow) -> dict[str, str]:
    """Each node's name on status pages. A builder keeps its own, as it has when it runs alone.

    Only those that share both a name and a target go by their node's id.
    """
    builders = dataflow.builders()
    own = {n: (name_of(b), *map(collection_name, b.targets)) for n, b in builders.items()}
    unique = {name: mark[0] for name, mark in own.items() if list(own.values()).count(mark) == 1}
    return {name: unique.get(name, name) for name in dataflow.nodes}


class GraphRun:
    """Each step has a thread. The flow's own thread only waits, so signals reach it at once."""

    def __init__(
        self, dataflow: DataFlow, options: Options, node_timeout: float | None, setting: Setting
    ) -> None:
        self.dataflow, self.options, self.node_timeout = dataflow, options, node_timeout
        self.graph = dataflow.graph()
        self.setting = replace(setting, budget=Budget(options.workers or cores()))
        self._stores = SharedStores(dataflow.nodes.values())
        self._stopper = Stopper()
        self._states: dict[str, State[Any] | None] = {}
        self._labels = labels_of(dataflow)
        self._posted: set[str] = set()
        self._cancelled = False

    def run(self) -> GraphReport:
        started = time.monotonic()
        threads = self.options.workers or max(cores(), 2)
        scheduler = Scheduler(self.graph, self._visit, threads, self._stores.must_take_turns)
        try:
            with server.repeating(self._ask_if_cancelled, lambda: server.POLL_SECONDS):
                steps = scheduler.run(while_waiting=self._raise_if_cancelled)
        except BaseException:
            self._stopper.stop()
            scheduler.wait()
            self._post_the_rest({})
            raise
        self._post_the_rest(steps)
        return GraphReport.of(self.dataflow.id, steps, time.monotonic() - started)

    def _visit(self, name: str) -> Report | None:
        node, options = self.dataflow.nodes[name], self.dataflow.options_for(name, self.options)
        timeout = self.node_timeout if node._timeout is None else node._timeout
        states = (self._states[before] for before in self.graph.needs[name])
        after = [state for state in states if state]  # arrows in the UI
        with self._stores.used_by(node):
            if not isinstance(node, BuilderNode):
                fresh = Status(FRESH)
                self._states[name] = run_node(
                    self.dataflow, node, options, timeout, self._stopper, after
                )
                self._post(name, fresh)
                return None
            # Two builders of one class must not take each other's ledger for their own.
            setting = replace(self.setting, run_id=f"{self.setting.run_id}:{name}")
            self._posted.add(name)  # by its own run
            subflow = Subflow(node, self._labels[name], options, setting, timeout, self._stopper)
            self._states[name] = subflow.run(after)
            return node.report

    def _post(self, name: str, status: Status) -> None:
        self._posted.add(name)
        if targets := list(self.dataflow.nodes[name]._writes()):
            status_page.post(self._labels[name], targets, status)

    def _post_the_rest(self, steps: Mapping[str, Step]) -> None:
        """The targets of the steps that did not run, or did not finish."""
        for name in (name for name in self.graph.order() if name not in self._posted):
            if step := steps.get(name):
                why = (
                    "waiting on an upstream failure"
                    if step.state == "skipped"
                    else "the last run failed"
                )
                self._post(name, Status(f"Not fresh: {why}", [block(step.error)]))
            else:
                self._post(name, Status(STOPPED))

    def _ask_if_cancelled(self) -> None:
        self._cancelled |= server.is_cancelled()

    def _raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled("the run was cancelled")
