"""The scheduler, which visits a graph's names in order and skips those behind a failure."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue

from prefect_builders.dataflow.graph import Graph
from prefect_builders.dataflow.report import Step
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.errors import ConfigurationError
from prefect_builders.workers import explain

POLL_SECONDS = 0.2
STOP_SECONDS = 5.0


class Scheduler:
    """One pass over a graph, in the calling thread, or in as many as `threads` at once.

    Two names for which `must_take_turns` is true are never visited at the same time.
    """

    def __init__(
        self,
        graph: Graph,
        visit: Callable[[str], Report | None],
        threads: int = 0,
        must_take_turns: Callable[[str, str], bool] = lambda one, other: False,
    ) -> None:
        self.graph = graph
        self.visit = visit
        self.threads = threads
        self.must_take_turns = must_take_turns
        self._steps: dict[str, Step] = {}
        self._running: dict[str, threading.Thread] = {}
        self._finished = SimpleQueue[tuple[str, Step]]()

    def run(self, while_waiting: Callable[[], None] = lambda: None) -> dict[str, Step]:
        """Visit every name, and return the outcome of each.

        `while_waiting` is called often, and may raise to stop the whole pass.
        """
        sorter = self.graph.sorter()
        ready: list[str] = []
        while sorter.is_active():
            ready += sorter.get_ready()
            while_waiting()
            name = self._first_that_may_start(ready)
            if name is not None:
                ready.remove(name)
                self._start(name)
                continue
            with suppress(Empty):
                name, step = self._finished.get(timeout=POLL_SECONDS)
                self._steps[name] = step
                self._running.pop(name, None)
                sorter.done(name)
        return {name: self._steps[name] for name in self.graph.order()}

    def wait(self) -> None:
        """Give the steps in progress a moment to end, once they have been told to stop."""
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._running.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _first_that_may_start(self, ready: list[str]) -> str | None:
        if len(self._running) >= max(self.threads, 1):
            return None
        for name in ready:
            if not any(self.must_take_turns(name, other) for other in self._running):
                return name
        return None

    def _start(self, name: str) -> None:
        earlier = self.graph.upstream(self.graph.needs[name])
        failed = [other for other in earlier if self._steps[other].state == "failed"]
        if failed:
            self._finished.put((name, Step("skipped", f"{' and '.join(sorted(failed))} failed")))
        elif self.threads:
            # A daemon, so that code that cannot be interrupted does not outlive a Ctrl-C.
            thread = threading.Thread(
                target=copy_context().run, args=(self._run_step, name), daemon=True
            )
            thread.start()
            self._running[name] = thread
        else:
            self._run_step(name)

    def _run_step(self, name: str) -> None:
        started = time.monotonic()
        error = ""
        refused = False
        try:
            report = self.visit(name)
        except BaseException as raised:
            if isinstance(raised, KeyboardInterrupt) and not self.threads:
                raise
            report = raised.report if isinstance(raised, BuildFailed) else None
            error = str(explain(raised)) or type(raised).__name__
            refused = isinstance(raised, ConfigurationError)
        seconds = time.monotonic() - started
        step = Step("failed" if error else "done", error, report, seconds, refused)
        self._finished.put((name, step))
