"""The writer of a chunk's results. It stores documents and failures, and tells the supervisor.

The outbox of a `TemplateJob` passes it each batch. Documents go to the target through
`output_writer.py`, and failures go to the failure log.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.messages import (
    ItemFailure,
    ItemResult,
    ProgressNote,
    TemplateSpec,
)
from prefect_builders.engine.template.output_writer import OutputWriter, Refusals
from prefect_builders.engine.template.write_guard import WriteGuard
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import failures, marks
from prefect_builders.incremental.failures import Failure, FailureLog
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.planner.findings import WorkFlag
from prefect_builders.incremental.target.equal_results import EqualResults
from prefect_builders.incremental.target.keyed import Output
from prefect_builders.stores import MemoryStore, Store
from prefect_builders.stores.documents.values import Document, order_key

_LOGGED = WorkFlag.LOGGED.value  # It is tested for every item, and an enum's own `&` is slow.


class _FailedItem(NamedTuple):
    """An item whose function failed, or whose documents the target refused."""

    result: ItemResult
    failure: ItemFailure

    def for_report(self) -> Failure:
        return Failure(self.result.output.key, self.failure.error, self.failure.traceback)


def _may_skip_writes(definition: TemplateDefinition, spec: TemplateSpec, target: Store) -> bool:
    """Return whether a result that equals the stored one can be left unwritten."""
    if "update_targets" in definition.overrides:  # It may write anything, anywhere.
        return False
    # Nothing shows what others have done to a sink, so a full rebuild is the way to mend it.
    is_full_rebuild = spec.calls_afresh
    return spec.lasting_records and not (is_full_rebuild and target.reads_a_copy)


class ResultWriter:
    """Stores batches of results, such that one bad result costs one item.

    A failure is stored only by the chunk's last attempt, so a passing fault leaves no trace.

    Attributes
    ----------
    beside : Store
        The store whose siblings hold the builder's records, such as its failure log. It is the
        target, or a store in memory if nothing can be kept beside the target.
    """

    def __init__(
        self,
        definition: TemplateDefinition,
        lineage: Lineage,
        spec: TemplateSpec,
        notify: Callable[[ProgressNote], None],
    ) -> None:
        self.target = definition.new_target()
        self.target.owner = spec.tag.owner
        self.target.shared = spec.shared_target
        self.beside = self.target.store if spec.lasting_records else MemoryStore()
        self._definition = definition
        self._lineage = lineage
        self._spec = spec
        self._notify = notify
        self._log = FailureLog(self.beside.sibling(failures.SUFFIX, failures.KEY), spec.tag.owner)
        self._guard = WriteGuard(definition, lineage, spec, self.beside)
        self._outputs = OutputWriter(definition, lineage, self.target, notify)
        self._may_skip_writes = _may_skip_writes(definition, spec, self.target.store)

    def store(self, results: Sequence[ItemResult]) -> set[int]:
        """Write a batch, and then tell the supervisor. Return the positions of the failed items."""
        with self._guard.allowing(len(results)):
            return self._store(results)

    def _store(self, results: Sequence[ItemResult]) -> set[int]:
        self._note_regrouping()
        failed = [_FailedItem(result, result.failure) for result in results if result.failure]
        good = [result for result in results if not result.failure]
        if self._spec.needs_link_lists:
            self.target.link_lists.save(result.stamp for result in good)
        # An item that now has no document goes first, as another may need its unique values.
        self.target.tidy([result.output for result in good if not result.output.has_documents])
        refused, same = self._write([result.output for result in good])
        if refused:
            for index, reason in refused.items():
                failed.append(_FailedItem(good[index], ItemFailure.unstorable(reason)))
            good = [result for index, result in enumerate(good) if index not in refused]
        outputs = [result.output for result in good]
        self.target.tidy([output for output in outputs if output.has_documents])
        done = [result.position for result in good]
        self._forget_failures(done)

        postponed: dict[int, Failure] = {}
        settled: list[_FailedItem] = []
        for item in failed:
            if self._gets_another_attempt(item):
                postponed[item.result.position] = item.for_report()
            else:
                settled.append(item)
                done.append(item.result.position)
        self._record_failures(settled)

        built = len([output for output in outputs if output.rows])
        listed = tuple(item.for_report() for item in settled)
        counts = Counts(built=built, gone=len(good) - built, failed=len(settled), failures=listed)
        counts = Counts(same=same) + counts  # Adding cuts the list of failures to its limit.
        witnesses = self._witnesses(good)
        self._notify(
            ProgressNote(counts=counts, done=done, postponed=postponed, witnesses=witnesses)
        )
        return {item.result.position for item in failed}

    def note_built(self, positions: Sequence[int]) -> None:
        """Count items that an earlier start of the chunk wrote."""
        self._forget_failures(positions)
        self._notify(ProgressNote(counts=Counts(built=len(positions)), done=positions))

    def note_gone(self, positions: Sequence[int]) -> None:
        """Count items that the sources no longer have."""
        self._note_regrouping()
        self._forget_failures(positions)
        counts = Counts(gone=len(positions))
        self._notify(ProgressNote(counts=counts, done=positions, vanished=positions))

    def _write(self, outputs: Sequence[Output]) -> tuple[Refusals, int]:
        """Write what differs. Say why some outputs were refused, and how many needed no write."""
        spec = self._spec
        refused = self.target.in_the_way(outputs, spec.options.take_over, self._log, spec.tag)
        wanted = {
            index: output
            for index, output in enumerate(outputs)
            if output.has_documents and index not in refused
        }
        if not self._may_skip_writes:
            return refused | self._outputs.write(wanted), 0
        compared = EqualResults(self.target, wanted)
        refused |= self._outputs.write(compared.differing)
        try:
            compared.record(refused)
        except StoreConfigurationError:  # The login may not write the stores for the new marks.
            self._may_skip_writes = False
            return self._write(outputs)
        return refused, len(wanted) - len(compared.differing)

    def _witnesses(self, written: Sequence[ItemResult]) -> list[int]:
        """Return the position of one item of the batch that now has a document in the target.

        The run looks for these documents at its end, to notice if the target was emptied meanwhile.
        """
        for result in written:
            output = result.output
            if output.has_documents:
                # The builder's own `update_targets` may write anywhere, or nowhere.
                is_uncertain = "update_targets" in self._definition.overrides
                if is_uncertain and not any(self.target.tags([output.key])):
                    return []
                return [result.position]
        return []

    def _note_regrouping(self) -> None:
        """Report the documents that have moved to another group since the plan was made."""
        source = self._lineage.sources[0]
        if regrouped := source.regrouped:
            source.regrouped -= regrouped  # The reader's thread may be counting more meanwhile.
            self._notify(ProgressNote(counts=Counts(regrouped=regrouped)))

    def _gets_another_attempt(self, item: _FailedItem) -> bool:
        """Say whether a failed item is left for the chunk's next attempt, and not recorded now."""
        _, flags, _ = self._spec.work[item.result.position]
        if not item.failure.retryable or flags & WorkFlag.FAILED_BEFORE:
            return False
        return self._spec.attempt <= self._spec.options.retries

    def _forget_failures(self, positions: Sequence[int]) -> None:
        """Remove from the failure log any entries that these items have."""
        work = [self._spec.work[position] for position in positions]
        self._log.remove([key for key, flags, _ in work if flags & _LOGGED])

    def _record_failures(self, failed: Sequence[_FailedItem]) -> None:
        """Log the failures. An item with no good document also gets a record in the target."""
        if not failed:
            return
        self._log.add([(item.for_report(), item.result.stamp) for item in failed], self._spec.tag)
        by_key = {order_key(item.result.output.key): item for item in failed}
        wanted = []
        for key in self.target.lacking_a_result([item.result.output.key for item in failed]):
            planned_key, _, hint = self._spec.work[by_key[order_key(key)].result.position]
            wanted.append((planned_key, hint))
        records: dict[object, Document] = {}
        # The items are read again, as a failed call may have altered its item.
        for key, _, item, _ in self._lineage.read(wanted):
            records[order_key(key)] = self._failure_record(by_key[order_key(key)], item)
        self.target.put_failure_records(list(records.values()))

    def _failure_record(self, failed: _FailedItem, item: object) -> Document:
        failure = failed.failure
        shape = self._definition.shape
        record = failure.record or shape.failure_record(shape.envelope(item), failure.error)
        tag = self._spec.tag._replace(state=State.FAILED)
        mark = marks.new_mark(tag, self._definition.version) | failed.result.stamp
        mark |= {"error": failure.error, "traceback": failure.traceback}
        return record | {marks.FIELD: mark}
