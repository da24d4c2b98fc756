"""A template's chunk, on the worker's side: items are read, processed and written.

    ItemReader ─ Processor ─ Outbox ─ ResultWriter
    reader.py    processor/  outbox.py  writer.py

`TemplateAttempt`, in the supervisor, creates the job through `Attempt.drive`, and calls its
`advance` and `write` in turn. Items are known by their position in the chunk.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain

from prefect_builders import limits
from prefect_builders.calls import usage
from prefect_builders.calls.cache import Cache, cache_store
from prefect_builders.calls.helpers.session import HelperSession
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.waits import GAVE_UP
from prefect_builders.engine.definition import TemplateDefinition, require_template
from prefect_builders.engine.door import describe
from prefect_builders.engine.module_state import prove_late_imports
from prefect_builders.engine.protocol import CHUNK_SIZE
from prefect_builders.engine.report import MAX_SLOWEST, Counts, Timing
from prefect_builders.engine.template.call_plan import entries_of
from prefect_builders.engine.template.connection import connected
from prefect_builders.engine.template.messages import (
    Assignment,
    ItemFailure,
    ItemResult,
    ProgressNote,
)
from prefect_builders.engine.template.outbox import Outbox
from prefect_builders.engine.template.processor.cached import CachedProcessor
from prefect_builders.engine.template.processor.direct import DirectProcessor
from prefect_builders.engine.template.processor.encoder import Encoder
from prefect_builders.engine.template.processor.processor import Processor
from prefect_builders.engine.template.processor.route import Route
from prefect_builders.engine.template.processor.scheduled import ScheduledProcessor
from prefect_builders.engine.template.reader import ItemReader, PlacedItem
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.engine.withheld_counts import as_reported
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.reads.active_guard import Guard, under
from prefect_builders.incremental.reads.file_log import FileLog
from prefect_builders.incremental.reads.guard import guarded_by
from prefect_builders.stores.documents.values import order_key
from prefect_builders.stores.local.store import LocalStore
from prefect_builders.workers import WorkerContext, cores

_NO_POSITION = -1


class TemplateJob:
    """Passes a chunk's items from the reader, through the processor, to the outbox.

    The work is one generator, `_steps`. It yields whenever the supervisor has to ask for a write,
    and `advance` takes it up again afterwards.
    """

    def __init__(self, context: WorkerContext, assignment: Assignment) -> None:
        self._context = context
        self._assignment = assignment
        spec = assignment.spec
        self._spec = spec
        previous = context.job if isinstance(context.job, TemplateJob) else None
        self._definition: TemplateDefinition = (
            previous._definition if previous else require_template(describe(context.payload))
        )
        definition = self._definition
        self._guard = Guard(spec.permit, definition.builder)
        with guarded_by(self._guard):
            context.connected_payload(lambda _: connected(definition))
        self._file_log = FileLog(definition.builder, spec.tag.owner, spec.permit)
        self._lineage: Lineage = self._lineage_after(previous)
        self._writer = ResultWriter(definition, self._lineage, spec, self._notify)
        self._reader = ItemReader(definition, self._lineage, spec.work, self._writer.note_gone)
        self._encoder = Encoder(definition, self._writer.target, spec)
        self._helpers = self._new_helper_session()
        self._processor = self._new_processor()
        self._outbox = self._new_outbox()
        # How many more failures end the chunk's trial. It is 0 if there is no trial, or no longer.
        self._failures_to_stop = 0
        # A heap of the seconds and the position of each of the slowest items.
        self._slowest = [(0.0, _NO_POSITION)] * MAX_SLOWEST
        self._steps = self._process_all()

    def _lineage_after(self, previous: TemplateJob | None) -> Lineage:
        """Return the previous job's lineage if that job was of this run, or else a new one.

        A worker's chunks of one run share a lineage, and so the documents it has looked up.
        """
        if previous and previous._spec.tag == self._spec.tag:
            lineage = previous._lineage
        else:
            lineage = self._definition.new_lineage()
            if self._spec.moment:
                lineage.sources[0].read_as_of(self._spec.moment)
        if self._spec.now:
            lineage.set_time(self._spec.now)
        return lineage

    def _new_helper_session(self) -> HelperSession | None:
        """Return the session that answers the calls of `@cached` helpers, if there are any."""
        spec = self._spec
        if not spec.permit.helpers:
            return None
        helper_limits = None
        if self._definition.function.rate_limit:
            helper_limits = self._new_limits(f"{spec.tag.owner}/helpers")
        target = self._writer.target.store
        return HelperSession(self._guard, target, spec.tag, spec.calls_afresh, helper_limits)

    def _new_processor(self) -> Processor:
        """Choose the processor by how the function is to be called."""
        route = Route(self._definition, self._encoder)
        run_limits = self._new_limits(self._spec.tag.owner, self._definition.function.concurrency)
        current_item = self._context.current_item
        around = self._helpers.calling_for if self._helpers else None
        if self._definition.function.is_plain:
            return DirectProcessor(route, run_limits, current_item, self._reader.items, around)
        in_flight = InFlight(
            current_item, lambda note: self._context.notify(note), around or nullcontext
        )
        logger = self._definition.logger
        if not self._definition.function.cache_on:
            return ScheduledProcessor(route, run_limits, in_flight, self._is_blocked, logger)
        store = cache_store(self._writer.target.store)
        cache = Cache(store, self._definition, self._spec.tag, self._spec.calls_afresh)
        failures = self._crashed_entries(cache)
        return CachedProcessor(
            route, run_limits, in_flight, self._is_blocked, logger, cache, failures, self._helpers
        )

    def _new_limits(self, owner: str, concurrency: int | None = None) -> Limits:
        tag = self._spec.tag
        function = self._definition.function
        store = self._writer.beside.sibling(usage.SUFFIX, usage.KEY)
        shared = usage.SharedUsage(store, owner)
        chunk = self._spec.label
        return Limits(shared, tag.attempt, chunk, concurrency, function.rate_limit)

    def _crashed_entries(self, cache: Cache) -> dict[str, ItemFailure]:
        """Return the inputs that took a worker down. Other items with those inputs would too."""
        crashed = self._assignment.crashed
        work = [self._spec.work[position] for position in crashed]
        entries = entries_of(self._definition.function, self._lineage, cache, work)
        return {
            entry: ItemFailure(reason, retryable=True)
            for (entry, _, _), reason in zip(entries, crashed.values(), strict=True)
        }

    def _new_outbox(self) -> Outbox:
        """Choose the size of a batch, and whether it is written while the next is processed."""
        store = self._writer.target.store
        size = self._definition.chunk_size
        # The user's own `update_targets` must not run beside their `process_item`.
        threaded = "update_targets" not in self._definition.overrides
        # With more threads than cores, mongod spends a tenth of its time spinning on its own locks.
        crowded = store.has_local_server and (self._spec.options.workers or cores()) >= cores()
        if crowded and threaded and size == CHUNK_SIZE:
            size = limits.CROWDED_BATCH
        # SQLite gives up the GIL at every row, so a write beside other work slows both.
        in_turn = crowded or isinstance(store, LocalStore)
        seconds = self._processor.write_seconds
        return Outbox(self._store, size, seconds, threaded=threaded, in_turn=in_turn)

    def advance(self) -> bool:
        """Work until the end, and return True, or until a write is needed, and return False."""
        caching_helpers = self._helpers.active() if self._helpers else nullcontext()
        with guarded_by(self._guard), caching_helpers, self._outbox:
            for _ in self._steps:
                return False
            return True

    def write(self) -> None:
        self._outbox.flush()

    def _process_all(self) -> Iterator[None]:
        """Do the assigned items, and yield whenever the supervisor has to ask for a write.

        Items that crashed an earlier worker are recorded as failed. Then come the groups that are
        suspected of a crash, each by itself, and then the trial items and all the others.
        """
        positions = self._unwritten()
        trial = self._spec.trial if self._assignment.on_trial else 0
        self._failures_to_stop = sum(1 for position in positions if position < trial)

        # These go first, so that a second crash does not find them unrecorded.
        crashed = self._assignment.crashed
        yield from self._record_crashes([each for each in positions if each in crashed])
        waiting = set(positions).difference(crashed)
        for group in self._assignment.suspects:
            suspects = [position for position in group if position in waiting]
            waiting.difference_update(suspects)
            yield from self._process(self._reader.items(suspects))
            yield  # These are to be written before the next group can crash.

        # The reader gives items in any order, so those of the trial are read by themselves.
        rest = sorted(waiting)
        trial_items = self._reader.items([position for position in rest if position < trial])
        other_items = self._reader.items([position for position in rest if position >= trial])
        yield from self._process(chain(trial_items, other_items))
        self._report_slowest()

    def _unwritten(self) -> Sequence[int]:
        """Return the assigned positions, less those that an earlier start of this chunk wrote."""
        positions = self._assignment.positions
        if not self._spec.may_be_repeated:
            return positions
        keys = {position: self._spec.key_at(position) for position in positions}
        tags = self._writer.target.tags(list(keys.values()))
        written = {order_key(key) for key, tag in tags if tag == str(self._spec.tag)}
        done = [position for position, key in keys.items() if order_key(key) in written]
        self._writer.note_built(done)
        return sorted(set(positions).difference(done))

    def _record_crashes(self, positions: Sequence[int]) -> Iterator[None]:
        """Fail the items that took an earlier worker down, without calling the function again."""
        for position, stamp, _, _ in self._reader.items(positions):
            failure = ItemFailure(self._assignment.crashed[position], retryable=True)
            result = self._encoder.failed(position, stamp, failure)
            self._judge_trial(result)
            self._outbox.add(result, urgent=True)
            if self._outbox.blocked:
                yield

    def _process(self, items: Iterator[PlacedItem]) -> Iterator[None]:
        """Pass items through the processor to the outbox. Yield while a failed write blocks it."""
        processor = self._processor
        outbox = self._outbox
        if processor.has_given_up:
            return
        try:
            with closing(processor.process(items)) as results:
                for result in results:
                    if result is None:
                        outbox.send_if_due()
                    else:
                        if result.seconds > self._slowest[0][0]:
                            heapq.heappushpop(self._slowest, (result.seconds, result.position))
                        if self._failures_to_stop:
                            self._judge_trial(result)
                        outbox.add(result)
                    if outbox.blocked and processor.is_at_rest:
                        yield
        except Exception:
            yield  # The results so far may have been paid for, so they are written first.
            raise
        if processor.has_given_up:
            self._notify(ProgressNote(gave_up=GAVE_UP))

    def _judge_trial(self, result: ItemResult) -> None:
        """End the trial at the first success. Stop if as many items have failed as are on trial."""
        if not result.failure:
            self._failures_to_stop = 0
        elif self._failures_to_stop:
            self._failures_to_stop -= 1
            if not self._failures_to_stop:
                self._processor.stop()

    def _report_slowest(self) -> None:
        timings = tuple(
            Timing(seconds, show_key(self._spec.key_at(position)))
            for seconds, position in self._slowest
            if position != _NO_POSITION
        )
        self._notify(ProgressNote(counts=Counts(slowest=timings)))

    def _store(self, results: Sequence[ItemResult]) -> None:
        """Write a batch of results. The outbox calls this, perhaps on its own thread."""
        self._guard.raise_if_refused()
        with under(None):  # The builder's own `update_targets` may read its target.
            prove_late_imports()
            if self._helpers:
                positions = [result.position for result in results]
                self._helpers.before_write({each: self._spec.key_at(each) for each in positions})
            # The files that were read go first, or a kill could leave the results untraceable.
            self._file_log.record(self._spec.generation)
            self._processor.before_write()
            failed = self._writer.store(results)
            if saved := self._processor.after_write(results, failed):
                self._notify(ProgressNote(counts=Counts(saved=saved)))
            if self._helpers:
                calls, saved = self._helpers.after_write(positions)
                self._notify(ProgressNote(counts=Counts(calls=calls, saved=saved)))

    def _is_blocked(self) -> bool:
        return self._outbox.blocked

    def _notify(self, progress: ProgressNote) -> None:
        postponed = {at: failure.as_reported() for at, failure in progress.postponed.items()}
        counts = as_reported(progress.counts)
        self._context.notify(replace(progress, counts=counts, postponed=postponed))
