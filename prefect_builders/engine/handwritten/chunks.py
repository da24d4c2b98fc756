"""The two kinds of chunk that a hand-written builder has."""

from __future__ import annotations

import hashlib
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from prefect_builders.builders.checks import items_of
from prefect_builders.engine.chunk import Chunk, Outcome, Writer
from prefect_builders.engine.handwritten.batches import ITEM_NOTE, Batch, Results, batches, process
from prefect_builders.engine.handwritten.prechunk import apply_chunk
from prefect_builders.engine.handwritten.relay import Relay
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts
from prefect_builders.errors import TerminalError, WorkerLost
from prefect_builders.incremental.ledger import Ledger
from prefect_builders.workers import LocalPool, Pool, WorkerContext


class LedgerChunk(Chunk):
    """A chunk that is done as a whole, once its last `update_targets` has returned."""

    entry: str
    digest = ""

    def __init__(
        self,
        label: str,
        pool: Pool,
        options: Options,
        timeout: float | None,
        idempotent: bool,
        ledger: Ledger,
    ) -> None:
        super().__init__(label, pool, options, timeout, idempotent)
        self.ledger = ledger
        self._written = False

    def _attempt(self, writer: Writer) -> Outcome:
        if not self._written:
            self.counts = Counts(chunks=1)
            if not self.idempotent:
                self._refuse_second_write()
            try:
                self._build(lambda write: self._guarded(writer, write))
            except WorkerLost as error:
                if error.label:
                    error.add_note(ITEM_NOTE + error.label)
                raise
            self._written = self._may_retry = True
        if self.counts.failed:
            return Outcome(self.counts, f"{self.counts.failed:,} of its items failed")
        self.ledger.mark(self.entry, "done", self.digest)
        return Outcome(self.counts)

    @abstractmethod
    def _build(self, writer: Writer) -> None: ...

    def _refuse_second_write(self) -> None:
        if self.ledger.state_of(self.entry)[0]:
            raise TerminalError(
                f"chunk {self.label} wrote to its targets in an earlier attempt, and the builder "
                "is not idempotent. Undo what it wrote, and start a new run."
            )

    def _guarded(self, writer: Writer, write: Callable[[], None]) -> None:
        if not self.idempotent and self._may_retry:
            self.ledger.mark(self.entry, "writing", self.digest)
            self._may_retry = False
        writer(write)

    def outcome_of(self, error: BaseException) -> Outcome:
        outcome = super().outcome_of(error)
        blames_item = Counts(failed=ITEM_NOTE in outcome.problem)
        return replace(outcome, counts=outcome.counts + blames_item)


class PlannedChunk(LedgerChunk):
    """One of `prechunk`'s chunks. A worker reads, processes and writes it."""

    def __init__(self, number: int, changes: Mapping[str, Any], *common: Any) -> None:
        super().__init__(*common)
        self.entry, self.changes = f"chunk/{number}", changes

    def _build(self, writer: Writer) -> None:
        with self.pool.lease() as worker:
            watch = self._watch(on_note=self._count)
            self._drive(worker, watch, writer, PlannedJob, self.changes, self.idempotent)

    def _count(self, counts: Counts) -> None:
        self.counts += counts


class PlannedJob:
    def __init__(
        self, context: WorkerContext, changes: Mapping[str, Any], idempotent: bool
    ) -> None:
        self.context, self.idempotent = context, idempotent
        self.builder = context.unpack()  # a fresh one: state from another chunk must not carry over
        apply_chunk(self.builder, changes)
        self.builder.connect()
        self._waiting: Results | None = None
        self._error: Exception | None = None
        self._steps = self._process_all()

    def advance(self) -> bool:
        return next(self._steps, True)

    def _process_all(self) -> Iterator[bool]:
        builder = self.builder
        for batch in batches(iter(items_of(builder)), builder.chunk_size):
            timed = process(
                builder, self.context.current_item, list(enumerate(batch.items, batch.first))
            )
            self._waiting = Results(builder, batch, timed, spare=self.idempotent)
            if self.idempotent and not batch.is_last:
                try:
                    self.write()
                except Exception as error:  # noqa: BLE001 - it counts as the task's first try
                    self._error = error
            if self._waiting:
                yield batch.is_last

    def write(self) -> None:
        if error := self._error:
            self._error = None
            raise error
        if self._waiting:
            self._waiting.write()
            self.context.tell(self._waiting.counts)
            self._waiting = None


class RelayedChunk(LedgerChunk):
    """One batch that this process has read and will write. All the workers process it."""

    def __init__(self, number: int, batch: Batch, relay: Relay, *common: Any) -> None:
        super().__init__(*common)
        self.entry = f"batch/{number}"
        self.digest = hashlib.sha256(b"".join(batch.pickles)).hexdigest() if batch.pickles else ""
        self.batch, self.relay, self.portable = batch, relay, False
        self._timed: dict[int, Any] = {}

    def _build(self, writer: Writer) -> None:
        batch = self.batch
        if self.attempts > 1 and batch.pickles:  # the last attempt may have altered the items
            batch = replace(batch, items=list(map(pickle.loads, batch.pickles)))
        self._may_retry &= bool(batch.pickles) or not isinstance(self.relay.pool, LocalPool)
        timed = self.relay.process(batch, self._timed, self._watch())
        spare = self.idempotent and self.options.retries > 0
        results = Results(self.relay.builder, self.batch, timed, spare)
        self._write(writer, results.write)
        self.counts += results.counts
