"""A builder or a pipeline under watch: a thread for each builder, and one for each feed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Self

from prefect_builders.dataflow import DataFlow, Pipeline
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.dataflow.store_order import collections_of
from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.errors import Cancelled, ConfigurationError, FileReplaced, Superseded
from prefect_builders.stores import as_store
from prefect_builders.stores.keep_open import keep_open
from prefect_builders.stores.mongo.sharing import sharing_connections
from prefect_builders.watch.builder_loop import BuilderLoop
from prefect_builders.watch.progress import WatchSnapshot
from prefect_builders.watch.turns import IdleTurns, Turns
from prefect_builders.watch.warm_workers import WorkerReserve
from prefect_builders.workers import explained

POLL_SECONDS = 5.0
STOP_SECONDS = 5.0


def watchable(runnable: object) -> DataFlow:
    """Return the builders as a graph. Anything that cannot be run over and over is refused."""
    graph = Pipeline([runnable]) if is_builder(runnable) else runnable
    if not isinstance(graph, DataFlow):
        kind = type(runnable).__name__
        raise ConfigurationError(f"watch takes a builder or a pipeline, not a {kind}.")
    builders = graph.builders()
    for name in graph.graph().order():
        if name not in builders:
            raise ConfigurationError(
                f"watch takes only builders, and the node {name!r} is none. Leave it out with "
                "--select, or run the dataflow on a schedule."
            )
        if not adapt(builders[name]).idempotent:
            raise ConfigurationError(
                f"{name_of(builders[name])} is not idempotent, and a watch would run it again "
                "after a fault. Run it on a schedule."
            )
    return graph


class Watcher:
    """Use as a context manager, and call `wait` for as long as it is to go on.

    `poll` is the rest between two rounds of a builder that has an input without a change feed.

    Attributes
    ----------
    definitions : dict
        The builders, by the names of their nodes.
    """

    def __init__(self, runnable: object, options: Options, poll: float = POLL_SECONDS) -> None:
        self._dataflow = watchable(runnable)
        self._options = options
        self._poll = poll
        self._graph = self._dataflow.graph()
        self._nodes = {name: self._dataflow.nodes[name] for name in self._graph.order()}
        self.definitions = {name: define(each) for name, each in self._dataflow.builders().items()}
        self._stores = SharedStores(self._nodes.values())
        self._turns = Turns(self._conflict)
        self._idle_turns = IdleTurns()
        self._reserve = WorkerReserve()
        self._targets = {
            name: collections_of(definition.builder.targets).keys()
            for name, definition in self.definitions.items()
        }
        self._loops: dict[str, BuilderLoop] = {}
        self._threads: list[threading.Thread] = []
        self._cleanup = ExitStack()

        self._changed = threading.Condition()  # which guards the attributes below
        self._caught_up: set[str] = set()
        self._misconfigured: dict[str, ConfigurationError] = {}
        self._stopping = False
        self._ending: list[BaseException] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup, explained():
            cleanup.enter_context(sharing_connections())
            cleanup.callback(self._reserve.close)
            for node in self._nodes.values():
                for store in (*node._reads(), *node._writes()):
                    cleanup.enter_context(keep_open(as_store(store)))
            for store in self._dataflow.outer_stores():  # a wrong address is not worth waiting for
                as_store(store).connect_without_creating()
            self._loops = {name: self._new_loop(name) for name in self.definitions}
            cleanup.callback(self._stop)
            for loop in self._loops.values():
                for listener in loop.listeners:
                    self._start(listener.listen)
                self._start(partial(self._keep_current, loop))
            self._start(self._reserve.keep_small)
            self._cleanup = cleanup.pop_all()
        return self

    def _new_loop(self, name: str) -> BuilderLoop:
        inputs = map(as_store, self._nodes[name]._reads())
        follows = bool(self._graph.needs[name])
        definition = self.definitions[name]
        return BuilderLoop(
            name,
            definition,
            inputs,
            self._options,
            self._poll,
            follows,
            self._reserve,
            self._idle_turns,
        )

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait(self, seconds: float) -> None:
        """Let some time pass. If the watch cannot go on, this raises the reason."""
        with self._changed:
            if self._changed.wait_for(lambda: self._ending, seconds):
                raise self._ending[0]

    def cancel(self, why: str) -> None:
        """Have `wait` raise `Cancelled`. Any thread may call it."""
        self._end(Cancelled(why))

    def snapshots(self) -> list[WatchSnapshot]:
        return [loop.snapshot() for loop in self._loops.values()]

    def _keep_current(self, loop: BuilderLoop) -> None:
        """Run one builder's rounds until the watch stops."""
        name = loop.name
        needs = self._graph.needs[name].keys()
        with self._changed:  # or it would publish results from half of its source
            self._changed.wait_for(lambda: self._stopping or needs <= self._caught_up)
        for listener in loop.listeners:
            listener.ready.wait()
        while loop.wait():
            with self._turns.taken_by(name), self._stores.used_by(self._nodes[name]):
                if self._stopping:
                    return
                report = loop.run_round()
            self._take_in(loop, finished=not report.errors)
            if not report.errors:
                changed = bool(report.built or report.deleted or report.new_orphans)
                for follower in self._graph.followers(name):
                    self._loops[follower].upstream_ended(changed)

    def _take_in(self, loop: BuilderLoop, finished: bool) -> None:
        """A mistake ends the watch only if it leaves no builder anything to do from the start."""
        with self._changed:
            self._misconfigured.pop(loop.name, None)
            if isinstance(loop.error, Superseded | FileReplaced):
                self._end(loop.error)
            elif finished and loop.name not in self._caught_up:
                self._caught_up.add(loop.name)
                self._changed.notify_all()
            elif isinstance(loop.error, ConfigurationError) and not self._caught_up:
                self._misconfigured[loop.name] = loop.error
                if self._misconfigured.keys() >= set(self._graph.roots):
                    self._end(loop.error)

    def _conflict(self, one: str, other: str) -> bool:
        return (
            not self._targets[one].isdisjoint(self._targets[other])
            or self._stores.must_take_turns(one, other)
            or self._reads_checked(one, other)
            or self._reads_checked(other, one)
        )

    def _reads_checked(self, reader: str, writer: str) -> bool:
        """Say whether one must not see the other's writes until their checks have run."""
        return writer in self._graph.needs[reader] and bool(self.definitions[writer].checks)

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:  # noqa: BLE001 - or the watch would go on without it
                self._end(error)

        # A daemon, so that code that cannot be interrupted does not outlive a Ctrl-C.
        thread = threading.Thread(target=copy_context().run, args=[guarded], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _end(self, error: BaseException) -> None:
        with self._changed:
            self._ending.append(error)
            self._changed.notify_all()

    def _stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for loop in self._loops.values():
            loop.stop()
        self._reserve.close()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for loop in self._loops.values():
            loop.stop()  # a round that was planning may have started workers since
