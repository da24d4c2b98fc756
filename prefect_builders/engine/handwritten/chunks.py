"""The two kinds of chunk that a hand-written builder has.

In the mode "chunks", a chunk is one dict from the builder's `prechunk`: see `PrechunkSpec`,
`PrechunkAttempt` and `PrechunkJob`. In every other mode it is one batch of the items from
`get_items`: see `BatchSpec` and `BatchAttempt`. Either kind is marked as done in the ledger, so
that a retry can skip it.
"""

from __future__ import annotations

import hashlib
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from prefect_builders.engine.chunk import Attempt, ChunkSpec, LoadedBuilder, Outcome, Writer
from prefect_builders.engine.handwritten.batch_processor import BatchProcessor
from prefect_builders.engine.handwritten.batches import (
    Batch,
    ItemRaised,
    ItemsRead,
    Results,
    batches,
    process,
)
from prefect_builders.engine.handwritten.prechunk import apply_chunk
from prefect_builders.engine.protocol import items_of
from prefect_builders.engine.report import Counts
from prefect_builders.errors import TerminalError, WorkerLost
from prefect_builders.incremental.ledger import Ledger
from prefect_builders.workers import LocalPool, Pool, WorkerContext


class LoadedWithLedger(LoadedBuilder):
    """A hand-written builder that is ready to run, with the ledger of its finished chunks."""

    def __init__(self, pool: Pool, ledger: Ledger, processor: BatchProcessor | None = None) -> None:
        super().__init__(pool)
        self.ledger = ledger
        self.processor = processor


@dataclass(frozen=True, kw_only=True)
class LedgerSpec(ChunkSpec):
    """A chunk that is done as a whole, once its last `update_targets` has returned."""

    run: str
    """The run's entry in the ledger."""
    number: int
    written: bool = False
    """Whether only its entry in the ledger is left to do."""

    @property
    def entry(self) -> str:
        """The chunk's name in the ledger."""
        return f"chunk/{self.number}"

    @property
    def digest(self) -> str:
        """A digest of the chunk's items, by which a retry recognises them. Empty if unknown."""
        return ""


@dataclass(frozen=True, kw_only=True)
class PrechunkSpec(LedgerSpec):
    """One of `prechunk`'s chunks. A worker reads, processes and writes it."""

    changes: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class BatchSpec(LedgerSpec):
    """One batch that this process has read and will write. All the workers process it.

    It holds the items themselves, so it is the one kind of chunk that is never stored or sent.
    """

    portable = False
    batch: Batch
    processed: Mapping[int, Any] = field(default_factory=dict)

    @property
    def entry(self) -> str:
        return f"batch/{self.number}"

    @property
    def digest(self) -> str:
        pickles = self.batch.pickles
        return hashlib.sha256(b"".join(pickles)).hexdigest() if pickles else ""


S = TypeVar("S", bound=LedgerSpec)


class LedgerAttempt(Attempt[S]):
    """One attempt at a chunk, which ends by marking the chunk as done in the ledger."""

    loaded: LoadedWithLedger

    def __init__(self, loaded: LoadedBuilder, spec: S, writer: Writer) -> None:
        super().__init__(loaded, spec, writer)
        self._unwritten = 0
        self._failed_items: set[int] = set()

    def run(self) -> Outcome:
        spec = self.spec
        if not spec.written:
            self.counts = Counts(chunks=1)
            if not spec.idempotent:
                self._refuse_second_write()
            try:
                self._build()
            except WorkerLost as error:
                if error.position is not None:
                    self._failed_items.add(error.position)
                    error.add_note(f"while processing {error.label}")
                raise
            self.spec = replace(spec, written=True)
            self.may_retry = True
        if self.counts.failed:
            return Outcome(
                counts=self.counts, problem=f"{self.counts.failed:,} of its items failed"
            )
        self.loaded.ledger.mark(spec.entry, "done", spec.digest, self.counts.built)
        return Outcome(counts=self.counts)

    @abstractmethod
    def _build(self) -> None:
        """Process the chunk's items, and write their results."""

    def _receive(self, note: ItemsRead | ItemRaised | Counts) -> None:
        """Take in a note of progress. A note of `Counts` means that a batch has been written."""
        if isinstance(note, ItemRaised):
            self._failed_items.add(note.number)
        elif isinstance(note, ItemsRead):
            self._unwritten = note.count
        else:
            self._unwritten = 0
            self.count(note)

    def _refuse_second_write(self) -> None:
        """Raise if the ledger shows that an earlier attempt began to write this chunk."""
        if self.loaded.ledger.state_of(self.spec.entry)[0]:
            raise TerminalError(
                f"chunk {self.spec.label} wrote to its targets in an earlier attempt, and the "
                "builder is not idempotent. Undo what it wrote, and start a new run."
            )

    def write(self, write: Callable[[], None]) -> None:
        """Make a write. If it must never be repeated, first record in the ledger that it began."""
        if not self.spec.idempotent and self.may_retry:
            self.loaded.ledger.mark(self.spec.entry, "writing", self.spec.digest)
            self.may_retry = False
        super().write(write)

    def failed(self, error: BaseException) -> Outcome:
        outcome = super().failed(error)
        failed = len(self._failed_items)
        lost = Counts(failed=failed, unfinished=max(0, self._unwritten - failed))
        counts = outcome.counts + lost
        if failed:
            counts = replace(counts, errors=(f"chunk {self.spec.label}: {outcome.problem}",))
        return replace(outcome, counts=counts)


class PrechunkAttempt(LedgerAttempt[PrechunkSpec]):
    """The supervisor's side of an attempt at one of `prechunk`'s chunks."""

    def _build(self) -> None:
        with self.loaded.pool.lease() as worker:
            supervision = self.supervision(self._receive)
            self.drive(worker, supervision, PrechunkJob, self.spec.changes, self.spec.idempotent)


class PrechunkJob:
    """The worker's side of a `PrechunkAttempt`. It reads, processes and writes the chunk."""

    def __init__(
        self, context: WorkerContext, changes: Mapping[str, Any], idempotent: bool
    ) -> None:
        self.context = context
        self.idempotent = idempotent
        self.builder = context.unpack()  # a fresh one: state from another chunk must not carry over
        apply_chunk(self.builder, changes)
        self.builder.connect()
        self._waiting: Results | None = None
        self._error: Exception | None = None
        self._steps = self._process_all()

    def advance(self) -> bool:
        """Work until a batch waits to be written. Return whether nothing follows that batch."""
        return next(self._steps, True)

    def _process_all(self) -> Iterator[bool]:
        """Process each batch, and yield `is_last` whenever the supervisor must ask for a write.

        That is so for the last batch, for a batch whose write has failed here, and for every batch
        of a builder that is not idempotent.
        """
        builder = self.builder
        for batch in batches(iter(items_of(builder)), builder.chunk_size):
            self.context.notify(ItemsRead(len(batch.items)))
            timed = process(builder, self.context, list(enumerate(batch.items, batch.first)))
            self._waiting = Results(builder, batch, timed, keep_copy=self.idempotent)
            if self.idempotent and not batch.is_last:
                try:
                    self.write()
                except Exception as error:  # noqa: BLE001 - it counts as the task's first try
                    self._error = error
            if self._waiting:
                yield batch.is_last

    def write(self) -> None:
        """Write the waiting batch. If the worker's own try has failed, raise that error first."""
        if error := self._error:
            self._error = None
            raise error
        if self._waiting:
            self._waiting.write()
            self.context.notify(self._waiting.counts)
            self._waiting = None


class BatchAttempt(LedgerAttempt[BatchSpec]):
    """An attempt at a batch. The workers process it, and this process writes it."""

    def _build(self) -> None:
        spec = self.spec
        batch = spec.batch
        processor = self.loaded.processor
        assert processor, "a batch is attempted where it was read"
        if spec.attempt > 1 and batch.pickles:  # the last attempt may have altered the items
            batch = replace(batch, items=list(map(pickle.loads, batch.pickles)))
        if not batch.pickles and isinstance(processor.pool, LocalPool):
            self.may_retry = False  # this attempt may alter the only copy of the items
        processed = dict(spec.processed)
        self.spec = replace(spec, processed=processed)
        self._receive(ItemsRead(len(batch.items)))
        timed = processor.process(batch, processed, self.supervision(self._receive))
        keep_copy = spec.idempotent and spec.options.retries > 0
        results = Results(processor.builder, spec.batch, timed, keep_copy)
        self.write(results.write)
        self._receive(results.counts)
