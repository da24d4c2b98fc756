"""One run of a pipeline or a dataflow, with the flow's retries and timeouts and without Prefect."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from functools import partial

from prefect_builders.dataflow.dataflow import DataFlow
from prefect_builders.dataflow.node import Node
from prefect_builders.dataflow.node_process import execute_node
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.dataflow.report import GraphReport
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.engine import retries
from prefect_builders.engine.local import Display, run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.errors import Cancelled, TerminalError
from prefect_builders.releases.automatic import run_or_release
from prefect_builders.workers import Budget, cores
from prefect_builders.workers.stopper import Stopper


class LocalGraphRun:
    """A run in which each step has a thread, unless it is serial. Any thread may call `stop`."""

    def __init__(
        self,
        dataflow: DataFlow,
        options: Options,
        setting: Setting | None = None,
        show: Display | None = None,
        node_timeout: float | None = None,
    ) -> None:
        self.dataflow = dataflow
        self.options = options
        self.setting = replace(setting or Setting(), budget=Budget(options.workers or cores()))
        self._show = show
        self._node_timeout = node_timeout
        self._stores = SharedStores(dataflow.nodes.values())
        self._stopper = Stopper()

    def run(self) -> GraphReport:
        started = time.monotonic()
        threads = self.options.workers or max(cores(), 2)
        if self.setting.serial:
            threads = 0
        turns = self._stores.must_take_turns
        scheduler = Scheduler(self.dataflow.graph(), self._visit, threads, turns)
        try:
            steps = scheduler.run()
        except BaseException:
            self.stop()
            scheduler.wait()
            raise
        return GraphReport.of(self.dataflow.id, steps, time.monotonic() - started)

    def stop(self) -> None:
        self._stopper.stop()

    def _visit(self, name: str) -> Report | None:
        node = self.dataflow.nodes[name]
        options = self.dataflow.options_for(name, self.options)
        timeout = self._node_timeout if node._timeout is None else node._timeout
        if self.setting.in_process:  # Only a worker process can be stopped at a timeout.
            timeout = None
        with self._stores.used_by(node):
            if isinstance(node, BuilderNode):
                return self._build(node, options, timeout)
            attempt = partial(self._attempt, node, timeout)
            retries.retried(attempt, options, retries.node_may_heal, lambda: self._stopper.stopped)
            return None

    def _attempt(self, node: Node, timeout: float | None) -> None:
        with self.dataflow.attempt(node):
            execute_node(node, timeout, self._stopper)

    def _build(self, node: BuilderNode, options: Options, timeout: float | None) -> Report:
        """Run a builder, and stop it when its time is up or the whole run is stopped."""
        name = node.node_id
        show = self._show
        own = Stopper()
        self._stopper.add(own.stop)

        def on_start(run: Run) -> None:
            own.add(run.cancel)
            self.setting.on_start(run)

        # Two builders of one class must not take each other's ledger for their own.
        setting = replace(self.setting, run_id=f"{self.setting.run_id}:{name}", on_start=on_start)
        shown = (lambda _, done, total: show(name, done, total)) if show else None
        run = partial(run_locally, setting=setting, show=shown)
        timer = threading.Timer(timeout or 0, own.stop)
        try:
            if timeout:
                timer.start()
            node.report = run_or_release(node.builder, options, run)
        except Cancelled:
            if own.stopped and not self._stopper.stopped:
                raise TerminalError(f"timed out after {timeout:g} s") from None
            raise
        finally:
            timer.cancel()
        if not node.report.ok:
            raise BuildFailed(node.report)
        return node.report
