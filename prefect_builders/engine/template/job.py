"""A template's chunk, on the worker's side: read each item, process it, and post the result."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterator, Sequence
from typing import Any

from prefect_builders.engine.protocol import TemplateBuilder
from prefect_builders.engine.report import MAX_SLOWEST, Counts, Timing
from prefect_builders.engine.template.messages import Assignment, ItemFailure, ItemResult, Progress
from prefect_builders.engine.template.outbox import Outbox
from prefect_builders.engine.template.reader import ItemReader
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.answers import current_stamp
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.reads.guard import only_reading
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.local.store import LocalStore
from prefect_builders.workers import WorkerContext
from prefect_builders.workers.faults import headline, user_traceback


class TemplateJob:
    def __init__(self, context: WorkerContext, assignment: Assignment) -> None:
        self.context, self.assignment, self.spec = context, assignment, assignment.spec
        self.builder: TemplateBuilder = context.connected_payload()
        lineage = self.builder.build_lineage()
        self._writer = writer = ResultWriter(self.builder, lineage, self.spec, self._notify)
        self._reader = ItemReader(self.builder, lineage, self.spec.work, writer.note_gone)
        self._outbox = Outbox(
            writer.store,
            self.builder.chunk_size,
            # The user's own `update_targets` must not run beside their `process_item`.
            threaded=not writer.by_builder,
            # SQLite gives up the GIL at every row, so a write beside other work slows both.
            in_turn=isinstance(writer.target.store, LocalStore),
        )
        self._has_succeeded = False
        self._slowest: list[tuple[float, int]] = [(0.0, -1)] * MAX_SLOWEST
        self._steps = self._process_all()

    def _notify(self, progress: Progress) -> None:
        self.context.notify(progress)

    def advance(self) -> bool:
        with only_reading(self.spec.readable, self.builder), self._outbox:
            return next(self._steps, True)

    def write(self) -> None:
        self._outbox.flush()

    def _process_all(self) -> Iterator[bool]:
        """Yields False whenever a failed write has to be retried before going on."""
        positions, crashed = self._unwritten(), self.assignment.crashed
        # These go first, so that a second crash does not find them unrecorded.
        yield from self._process([at for at in positions if at in crashed], urgent=True)
        others = [at for at in positions if at not in crashed]
        trial = self.spec.trial if self.assignment.on_trial else 0
        yield from self._process([at for at in others if at < trial])
        if self._has_succeeded or not trial:
            yield from self._process([at for at in others if at >= trial])
        work = self.spec.work
        slowest = tuple(Timing(t, show_key(work[at][0])) for t, at in self._slowest if at >= 0)
        self._notify(Progress(counts=Counts(slowest=slowest)))

    def _unwritten(self) -> Sequence[int]:
        positions, work = self.assignment.positions, self.spec.work
        if not self.spec.may_be_repeated:
            return positions
        tags = self._writer.target.tags([work[at][0] for at in positions])
        written = {order_key(key) for key, tag in tags if tag == str(self.spec.tag)}
        done = [at for at in positions if order_key(work[at][0]) in written]
        self._writer.note_built(done)
        return sorted(set(positions).difference(done))

    def _process(self, positions: Sequence[int], urgent: bool = False) -> Iterator[bool]:
        current = self.context.current_item
        for position, stamp, item, problem in self._reader.items(positions):
            started = current.begin(position)
            result = self._result(position, stamp, item, problem)
            current.end()
            if (seconds := time.monotonic() - started) > self._slowest[0][0]:
                heapq.heapreplace(self._slowest, (seconds, position))
            self._has_succeeded |= not result.failure
            self._outbox.add(result, urgent)
            if self._outbox.blocked:
                yield False

    def _result(self, position: int, stamp: Document, item: Any, problem: str) -> ItemResult:
        """Whatever goes wrong with an item becomes its result's `failure` here."""
        if crash := self.assignment.crashed.get(position):
            return self._writer.failed(position, stamp, ItemFailure(crash, retryable=True))
        if problem:
            return self._writer.failed(position, stamp, ItemFailure(problem))
        processing = current_stamp.set(stamp)
        try:
            processed = None if item is None else self.builder.process_item(item)
            details = processed.get(marks.FIELD, ()) if isinstance(processed, dict) else ()
            if "error" not in details:
                return self._writer.built(position, stamp, processed)
            mark = processed[marks.FIELD]  # type: ignore[index]
            failure = ItemFailure(mark["error"], mark["traceback"], True, processed)
        except InvalidDocument as error:
            failure = ItemFailure.unstorable(headline(error))
        except Exception as error:  # noqa: BLE001
            failure = ItemFailure(headline(error), user_traceback(error), retryable=True)
        finally:
            current_stamp.reset(processing)
        return self._writer.failed(position, stamp, failure)
