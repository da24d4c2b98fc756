"""One run of a pipeline or a dataflow, inside its flow."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from httpx import HTTPError
from prefect.client.schemas.objects import State

from prefect_builders.builders import Options, Report
from prefect_builders.dataflow import BuilderNode, DataFlow, GraphReport
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.errors import Cancelled
from prefect_builders.flows.builder import current_setting
from prefect_builders.flows.monitor import SERVER_SECONDS, is_cancelled
from prefect_builders.flows.subflow import run_subflow
from prefect_builders.tasks.node import run_node
from prefect_builders.tasks.stopper import Stopper
from prefect_builders.workers import Budget, cores


class GraphRun:
    """Each step has a thread. The flow's own thread only waits, so signals reach it at once."""

    def __init__(self, dataflow: DataFlow, options: Options, node_timeout: float | None) -> None:
        self.dataflow, self.options, self.node_timeout = dataflow, options, node_timeout
        self.graph = dataflow.graph()
        self.setting = replace(current_setting(), budget=Budget(options.workers or cores()))
        self._stores = SharedStores(dataflow.nodes.values())
        self._stopper = Stopper()
        self._states: dict[str, State[Any]] = {}
        self._next_look = 0.0

    def run(self) -> GraphReport:
        started = time.monotonic()
        threads = self.options.workers or max(cores(), 2)
        scheduler = Scheduler(self.graph, self._visit, threads, self._stores.must_take_turns)
        try:
            steps = scheduler.run(while_waiting=self._raise_if_cancelled)
        except BaseException:
            self._stopper.stop()
            scheduler.wait()
            raise
        return GraphReport.of(self.dataflow.id, steps, time.monotonic() - started)

    def _visit(self, name: str) -> Report | None:
        node, options = self.dataflow.nodes[name], self.options
        if node._retries is not None:
            options = replace(options, retries=node._retries)
        timeout = self.node_timeout if node._timeout is None else node._timeout
        after = [self._states[before] for before in self.graph.needs[name]]  # arrows in the UI
        with self._stores.used_by(node):
            if not isinstance(node, BuilderNode):
                self._states[name] = run_node(
                    self.dataflow, node, options, timeout, self._stopper, after
                )
                return None
            if options.query and not self.dataflow.takes_query(name):
                options = replace(options, query=None)
            # Two builders of one class must not take each other's ledger for their own.
            setting = replace(self.setting, run_id=f"{self.setting.run_id}:{name}")
            self._states[name] = run_subflow(node, options, setting, timeout, self._stopper, after)
            return node.report

    def _raise_if_cancelled(self) -> None:
        if time.monotonic() > self._next_look:
            with suppress(HTTPError):  # a server that is away for a moment must not fail the run
                if is_cancelled():
                    raise Cancelled("the run was cancelled")
            self._next_look = time.monotonic() + SERVER_SECONDS
