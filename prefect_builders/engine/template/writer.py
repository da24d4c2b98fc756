"""Storing a batch of a template's results, so that one bad result costs one item."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.protocol import TemplateBuilder
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.messages import (
    ItemFailure,
    ItemResult,
    Progress,
    TemplateSpec,
)
from prefect_builders.engine.template.write_guard import WriteGuard
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import failures, marks
from prefect_builders.incremental.encoded import digest_of, with_digest
from prefect_builders.incremental.failures import Failure, FailureLog
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.planner.findings import WorkFlag
from prefect_builders.incremental.target.keyed import Output
from prefect_builders.incremental.target.orphans import OrphanPolicy
from prefect_builders.incremental.target.unique_values import (
    DUPLICATE_ADVICE,
    remove_blocking_leftovers,
)
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, Refused, to_bson
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.workers.faults import headline

_NEW, _LOGGED, _FAILED_BEFORE, _DAMAGED = map(int, WorkFlag)
_failure, _output, _position, _rows = map(attrgetter, ["failure", "output", "position", "rows"])


class ResultWriter:
    """A failure is stored only by the last attempt, so a passing fault leaves no trace."""

    def __init__(
        self,
        builder: TemplateBuilder,
        lineage: Lineage,
        spec: TemplateSpec,
        notify: Callable[[Progress], None],
    ) -> None:
        self.builder, self._lineage, self._spec, self._notify = builder, lineage, spec, notify
        target = self.target = builder.build_target()
        target.owner, target.shared = spec.tag.owner, spec.shared_target
        self.beside = beside = target.store if spec.lasting_records else MemoryStore()
        self._log = FailureLog(beside.sibling(failures.SUFFIX, failures.KEY), target.owner)
        self._guard = WriteGuard(builder, lineage, spec, beside)
        self.mark = marks.new_mark(spec.tag, builder.version)
        self.by_builder = attribute_use.overrides(builder, "update_targets")

    def built(self, position: int, stamp: Document, processed: Any) -> ItemResult:
        """What `process_item` returned, marked and encoded. Raises `InvalidDocument`."""
        key, status, _ = self._spec.work[position]
        stamp = stamp.copy()  # a plain dict, without the answers of look-ups, which may be large
        mark, target = self.mark | stamp, self.target
        output = Output(key, (), status & _NEW != 0, status & _DAMAGED != 0)
        if not (documents := target.documents_for(key, processed, mark)):
            if row := target.placeholder(key, mark):
                output.rows, output.placeholder = (row,), True
        elif self.by_builder:
            output.rows, output.documents = list(map(self._for_builder, documents)), documents
        else:
            output.rows = [with_digest(target.store, document) for document in documents]
        return ItemResult(position, stamp, output)

    def with_row(self, position: int, stamp: Document, row: Encoded) -> ItemResult:
        """What `built` gives for an item whose one document is already marked and encoded."""
        key, status, _ = self._spec.work[position]
        output = Output(key, (row,), status & _NEW != 0, status & _DAMAGED != 0)
        return ItemResult(position, stamp, output)

    def failed(self, position: int, stamp: Document, failure: ItemFailure) -> ItemResult:
        output = Output(self._spec.work[position][0], (), new=False, repairs=False)
        return ItemResult(position, dict(stamp), output, failure)

    def _for_builder(self, document: Document) -> Encoded:
        """A document need not be storable until the builder's own `update_targets` has had it.

        That may write other content, so `restore_marks` checks the digest, and `out` is not set.
        `given` lets `verify` recognise the result without calling `update_targets`.
        """
        data = b""
        with suppress(InvalidDocument):
            data = to_bson(document, codec=self.target.store.codec)
        with suppress(InvalidDocument):
            document[marks.FIELD]["given"] = marks.content_digest(document)
        if self.builder.idempotent:  # or a repair would do harm
            document[marks.FIELD]["kept"] = digest_of(data) if data else "unknown"
        return Encoded(self.target.key_of(document), data)

    def store(self, results: Sequence[ItemResult]) -> list[int]:
        """Write a batch, and then tell the supervisor. Gives the positions of those that failed."""
        self._guard.check(len(results))
        self._note_regrouping()
        bad = list(filter(_failure, results))
        good = list(filterfalse(_failure, results)) if bad else results
        outputs = list(map(_output, good))
        if refused := self._write(outputs):
            for at, why in refused.items():
                bad.append(replace(good[at], failure=ItemFailure.unstorable(why)))
            good = [result for at, result in enumerate(good) if at not in refused]
            outputs = list(map(_output, good))
        self.target.tidy(outputs)
        self._forget_failures(done := list(map(_position, good)))

        postponed = {r.position: _as_failure(r) for r in bad if self._gets_another_attempt(r)}
        bad = [result for result in bad if result.position not in postponed]
        self._record_failures(bad)
        built = sum(map(bool, map(_rows, outputs)))
        listed = tuple(map(_as_failure, bad))
        counts = Counts(built=built, gone=len(good) - built, failed=len(bad), failures=listed)
        done += map(_position, bad)
        witnesses = self._witnesses(good)
        self._notify(
            Progress(counts=Counts() + counts, done=done, postponed=postponed, witnesses=witnesses)
        )
        return [*postponed, *(result.position for result in bad)]

    def _witnesses(self, written: Sequence[ItemResult]) -> list[int]:
        """The position of one item of the batch that now has a document in the target itself."""
        stored = (each for each in written if each.output.rows and not each.output.placeholder)
        if (first := next(stored, None)) is None:
            return []
        if self.by_builder and not any(self.target.tags([first.output.key])):
            return []  # its `update_targets` may write anywhere, or nowhere
        return [first.position]

    def _note_regrouping(self) -> None:
        source = self._lineage.sources[0]
        if regrouped := source.regrouped:
            source.regrouped -= regrouped
            self._notify(Progress(counts=Counts(regrouped=regrouped)))

    def note_built(self, positions: Sequence[int]) -> None:
        """Count items that an earlier start of the chunk wrote."""
        self._forget_failures(positions)
        self._notify(Progress(counts=Counts(built=len(positions)), done=positions))

    def note_gone(self, positions: Sequence[int]) -> None:
        self._note_regrouping()
        self._forget_failures(positions)
        self._notify(
            Progress(counts=Counts(gone=len(positions)), done=positions, vanished=positions)
        )

    def _write(self, outputs: Sequence[Output]) -> dict[int, str]:
        """Write the outputs to the target, and say why it refused some, by index."""
        spec = self._spec
        refused = self.target.in_the_way(outputs, spec.options.take_over, self._log, spec.tag)
        wanted = {
            at: output
            for at, output in enumerate(outputs)
            if output.rows and not output.placeholder and at not in refused
        }
        if self.by_builder:
            return refused | (self._put_through_builder(wanted) if wanted else {})
        for new in (True, False):
            rows = [
                (at, row) for at, each in wanted.items() if each.new is new for row in each.rows
            ]
            refused |= self._put(rows, new)
        return refused

    def _put(self, rows: list[tuple[int, Encoded]], new: bool) -> dict[int, str]:
        """Write rows, each with the index of its output, and say why some outputs were refused.

        A row that a unique index refuses is tried again, as what held its value may have gone. That
        goes on while the blocked rows become fewer, and once more after leftovers were removed.
        """
        refused: dict[int, str] = {}
        has_made_room = False
        while True:
            blocked: list[tuple[int, Encoded, Duplicate]] = []
            for index, why in self._refusals([row for _, row in rows], new).items():
                at, row = rows[index]
                if isinstance(why, Duplicate):
                    blocked.append((at, row, why))
                else:
                    refused[at] = why
            if not blocked:
                return refused
            is_stuck = len(blocked) == len(rows)
            if is_stuck and (has_made_room or not self._make_room(blocked)):
                return refused | {at: why + DUPLICATE_ADVICE for at, _, why in blocked}
            has_made_room = is_stuck
            rows = [(at, row) for at, row, _ in blocked]

    def _refusals(self, rows: list[Encoded], new: bool) -> Mapping[int, str]:
        try:
            self.target.store.put(rows, new=new)
        except Refused as error:
            return error.reasons
        return {}

    def _make_room(self, blocked: list[tuple[int, Encoded, Duplicate]]) -> bool:
        """Remove the leftovers that hold the unique values of these rows. False if none does."""
        duplicates = [(row, why) for _, row, why in blocked]
        policy = OrphanPolicy.of(self.builder)
        room = remove_blocking_leftovers(self.target, self._lineage, duplicates, policy)
        self._notify(Progress(counts=Counts(deleted=room.removed, moved=room.moved)))
        return room.was_made

    def _put_through_builder(self, outputs: dict[int, Output]) -> dict[int, str]:
        documents = [document for output in outputs.values() for document in output.documents]
        try:
            self.builder.update_targets([dict(document) for document in documents])
        except InvalidDocument as error:
            if not self.builder.idempotent:
                raise
            if len(outputs) == 1:
                return dict.fromkeys(outputs, headline(error))
            pairs, half = list(outputs.items()), len(outputs) // 2
            refused = self._put_through_builder(dict(pairs[:half]))
            return refused | self._put_through_builder(dict(pairs[half:]))
        self.target.restore_marks(documents)
        return {}

    def _gets_another_attempt(self, result: ItemResult) -> bool:
        spec, failed_before = self._spec, self._spec.work[result.position][1] & _FAILED_BEFORE
        retryable = result.failure and result.failure.retryable and not failed_before
        return bool(retryable) and spec.attempt <= spec.options.retries

    def _forget_failures(self, positions: Sequence[int]) -> None:
        work = (self._spec.work[position] for position in positions)
        self._log.remove([key for key, status, _ in work if status & _LOGGED])

    def _record_failures(self, results: Sequence[ItemResult]) -> None:
        """All go in the log. One with no good document also gets a record in the target."""
        if not results:
            return
        self._log.add([(_as_failure(result), result.stamp) for result in results], self._spec.tag)
        by_key = {order_key(result.output.key): result for result in results}
        lacking = self.target.lacking_a_result([result.output.key for result in results])
        wanted = [self._spec.work[by_key[order_key(key)].position][::2] for key in lacking]
        tag, records = self._spec.tag._replace(state=State.FAILED), {}
        # Read again, as the failed call may have altered its item.
        for key, _, item, _ in self._lineage.read(wanted):
            result = by_key[order_key(key)]
            error, traceback, _, record = result.failure or ItemFailure("")
            record = record or self.builder.build_failure(self.builder.build_envelope(item), error)
            details = {"tag": str(tag), "error": error, "traceback": traceback}
            records[order_key(key)] = record | {marks.FIELD: self.mark | result.stamp | details}
        self.target.put_failure_records(list(records.values()))


def _as_failure(result: ItemResult) -> Failure:
    error, traceback, _, _ = result.failure or ItemFailure("")
    return Failure(result.output.key, error, traceback)
