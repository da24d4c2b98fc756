"""A template's chunk, on the worker's side: read each item, process it, and post the result."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from prefect_builders import limits
from prefect_builders.calls import usage
from prefect_builders.calls.connection import connected
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.waits import GAVE_UP, REFUSED_TO_GIVE_UP, Waits
from prefect_builders.engine.module_state import prove_late_imports
from prefect_builders.engine.protocol import CHUNK_SIZE, TemplateBuilder
from prefect_builders.engine.report import MAX_SLOWEST, Counts, Timing
from prefect_builders.engine.template.messages import Assignment, ItemFailure, ItemResult, Progress
from prefect_builders.engine.template.outbox import Outbox
from prefect_builders.engine.template.plain_map import PlainMap
from prefect_builders.engine.template.processing import process, result_of
from prefect_builders.engine.template.reader import ItemReader
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import RetryLater, StoreError
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.reads.active_guard import Guard, under
from prefect_builders.incremental.reads.file_log import FileLog
from prefect_builders.incremental.reads.guard import guarded_by
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.local.store import LocalStore
from prefect_builders.workers import WorkerContext, cores

LOOK_FOR_PAUSE_SECONDS = 0.25


class TemplateJob:
    write_seconds = 1.0

    def __init__(self, context: WorkerContext, assignment: Assignment) -> None:
        self.context, self.assignment, self.spec = context, assignment, assignment.spec
        self._guard = Guard(self.spec.permit, context.payload)
        with guarded_by(self._guard):
            self.builder: TemplateBuilder = context.connected_payload(connected)
        self._file_log = FileLog(self.builder, self.spec.tag.owner, self.spec.permit)
        # A worker's chunks of one run share a lineage, and so the documents that it has looked up.
        last = context.job
        same_run = isinstance(last, TemplateJob) and last.spec.tag == self.spec.tag
        lineage: Lineage = last._lineage if same_run else self.builder.build_lineage()
        if self.spec.now:
            lineage.set_time(self.spec.now)
        if self.spec.moment and not same_run:
            lineage.sources[0].read_as_of(self.spec.moment)
        self._lineage: Lineage = lineage
        self._writer = writer = ResultWriter(self.builder, lineage, self.spec, self._notify)
        self._reader = ItemReader(self.builder, lineage, self.spec.work, writer.note_gone)
        self._outbox = self._new_outbox()
        plain = self.builder.build_plain_function()
        self._plain = PlainMap(plain, writer) if plain else None
        self._function = function = self.builder.build_function()
        tag, beside = self.spec.tag, writer.beside.sibling(usage.SUFFIX, usage.KEY)
        shared = usage.SharedUsage(beside, tag.owner)
        self._limits = Limits(
            shared, tag.attempt, self.spec.label, function.concurrency, function.rate_limit
        )
        self._trial = self.spec.trial if assignment.on_trial else 0
        self._has_succeeded = self._gave_up = False
        self._refused, self._next_look = 0, 0.0
        self._slowest: list[tuple[float, int]] = [(0.0, -1)] * MAX_SLOWEST
        self._steps = self._process_all()

    def _new_outbox(self) -> Outbox:
        store, size = self._writer.target.store, self.builder.chunk_size
        # The user's own `update_targets` must not run beside their `process_item`.
        threaded = not self._writer.by_builder
        # With more threads than cores, mongod spends a tenth of its time spinning on its own locks.
        crowded = store.has_local_server and (self.spec.options.workers or cores()) >= cores()
        if crowded and threaded and size == CHUNK_SIZE:
            size = limits.CROWDED_BATCH
        # SQLite gives up the GIL at every row, so a write beside other work slows both.
        in_turn = crowded or isinstance(store, LocalStore)
        write = self._record_and_store
        return Outbox(write, size, self.write_seconds, threaded=threaded, in_turn=in_turn)

    def _notify(self, progress: Progress) -> None:
        self.context.notify(progress)

    def _record_and_store(self, results: Sequence[ItemResult]) -> None:
        """What the results were read from goes first, or a kill could leave them untraceable."""
        self._guard.raise_if_refused()
        with under(None):  # the builder's own `update_targets` may read its target
            prove_late_imports()
            self._file_log.record(self.spec.generation)
            self._store(results)

    def _store(self, results: Sequence[ItemResult]) -> None:
        self._writer.store(results)

    def advance(self) -> bool:
        with guarded_by(self._guard), self._outbox:
            return next(self._steps, True)

    def write(self) -> None:
        self._outbox.flush()

    def _process_all(self) -> Iterator[bool]:
        """Yields False whenever a failed write has to be retried before going on."""
        positions, crashed = self._unwritten(), self.assignment.crashed
        # These go first, so that a second crash does not find them unrecorded.
        yield from self._process([at for at in positions if at in crashed], urgent=True)
        yield from self._process_untried([at for at in positions if at not in crashed])
        work = self.spec.work
        slowest = tuple(Timing(t, show_key(work[at][0])) for t, at in self._slowest if at >= 0)
        self._notify(Progress(counts=Counts(slowest=slowest)))

    def _process_untried(self, positions: Sequence[int]) -> Iterator[bool]:
        yield from self._process([at for at in positions if at < self._trial])
        if (self._has_succeeded or not self._trial) and not self._gave_up:
            yield from self._process([at for at in positions if at >= self._trial])

    def _unwritten(self) -> Sequence[int]:
        positions, work = self.assignment.positions, self.spec.work
        if not self.spec.may_be_repeated:
            return positions
        tags = self._writer.target.tags([work[at][0] for at in positions])
        written = {order_key(key) for key, tag in tags if tag == str(self.spec.tag)}
        done = [at for at in positions if order_key(work[at][0]) in written]
        self._writer.note_built(done)
        return sorted(set(positions).difference(done))

    def _process(
        self, positions: Sequence[int], urgent: bool = False, waits: Waits | None = None
    ) -> Iterator[bool]:
        current, now = self.context.current_item, time.monotonic()
        for position, stamp, item, problem in self._reader.items(positions):
            if now >= self._next_look:
                self._wait_out_pause()
            started = current.begin(position)
            result = self._result(position, stamp, item, problem)
            current.end()
            if (now := time.monotonic()) - started > self._slowest[0][0]:
                self._note_time(position, now - started)
            if isinstance(result, RetryLater):
                yield from self._put_off(position, stamp, result, waits or Waits())
                if self._gave_up:
                    return
                continue
            self._has_succeeded |= not result.failure
            self._refused = 0
            self._outbox.add(result, urgent)
            if self._outbox.blocked:
                yield False

    def _result(
        self, position: int, stamp: Document, item: Any, problem: str
    ) -> ItemResult | RetryLater:
        """Whatever goes wrong with an item becomes its result's `failure` here."""
        if crash := self.assignment.crashed.get(position):
            return self._writer.failed(position, stamp, ItemFailure(crash, retryable=True))
        if problem:
            return self._writer.failed(position, stamp, ItemFailure(problem))
        try:
            if self._plain and item is not None:
                return self._plain.result(position, stamp, item)
            processed = None if item is None else process(self.builder, stamp, item)
            return result_of(self._writer, position, stamp, processed)
        except RetryLater as pause:
            return pause
        except Exception as error:  # noqa: BLE001
            return self._writer.failed(position, stamp, ItemFailure.of(error))

    def _note_time(self, position: int, seconds: float) -> None:
        heapq.heappushpop(self._slowest, (seconds, position))

    def _put_off(
        self, position: int, stamp: Document, pause: RetryLater, waits: Waits
    ) -> Iterator[bool]:
        """Pause all workers, and then read the item again, as the call may have altered it."""
        if error := waits.refusal(pause):
            self._outbox.add(self._writer.failed(position, stamp, ItemFailure.raised(error)))
            self._refused += 1
            if self._refused >= REFUSED_TO_GIVE_UP:
                self._give_up()
        else:
            self._limits.pause(waits.seconds)
            self._next_look = 0.0
            yield from self._process([position], waits=waits)

    def _wait_out_pause(self) -> None:
        with suppress(StoreError):  # the next write finds out too, and is retried
            self._limits.wait_out_pause()
        self._next_look = time.monotonic() + LOOK_FOR_PAUSE_SECONDS

    def _give_up(self) -> None:
        self._gave_up = True
        self._notify(Progress(gave_up=GAVE_UP))
