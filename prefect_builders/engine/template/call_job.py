"""A template's chunk, on the worker's side, if its calls are batched, async, limited or cached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from prefect_builders.calls import cache
from prefect_builders.calls.backlog import Answer, Backlog
from prefect_builders.calls.cache import Cache
from prefect_builders.calls.caller import Caller
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.waits import REFUSED_TO_GIVE_UP
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.call_items import CachedItems, CallItems, WholeItems
from prefect_builders.engine.template.call_plan import entries_of
from prefect_builders.engine.template.job import TemplateJob
from prefect_builders.engine.template.messages import Assignment, ItemFailure, ItemResult, Progress
from prefect_builders.workers import WorkerContext


class CallJob(TemplateJob):
    write_seconds = 0.25  # a result that dies with its worker is paid for twice

    def __init__(self, context: WorkerContext, assignment: Assignment) -> None:
        super().__init__(context, assignment)
        self._in_flight = InFlight(context.current_item, lambda note: context.notify(note))
        self._failures = 0
        builder, writer = self.builder, self._writer
        self._items: CallItems
        if self._function.cache_on:
            store = writer.target.store.sibling(cache.SUFFIX, cache.KEY)
            known = Cache(
                store, self.spec.tag, self.spec.calls_afresh, cache.InputCodecs.of(builder)
            )
            self._items = CachedItems(builder, writer, self._post, known, self._deadly(known))
        elif attribute_use.overrides(builder, "process_item"):
            self._items = WholeItems(builder, writer, self._post)
        else:
            self._items = CallItems(builder, writer, self._post)

    def _deadly(self, known: Cache) -> dict[str, ItemFailure]:
        """The inputs that took a worker down, which other items with that input would do too."""
        crashed = self.assignment.crashed
        work = [self.spec.work[position] for position in crashed]
        entries = entries_of(self._function, self._lineage, known, work)
        return {
            entry: ItemFailure(reason, retryable=True)
            for (entry, _), reason in zip(entries, crashed.values(), strict=True)
        }

    def _store(self, results: Sequence[ItemResult]) -> None:
        if saved := self._items.store(results):
            self._notify(Progress(counts=Counts(saved=saved)))

    def _process_untried(self, positions: Sequence[int]) -> Iterator[bool]:
        waiting = set(positions)
        for suspects in self.assignment.suspects:
            yield from self._call([[at for at in suspects if at in waiting]])
            waiting.difference_update(suspects)
            yield False  # to have these written before the next group can crash
        rest = [at for at in positions if at in waiting]
        trial = [at for at in rest if at < self._trial]
        yield from self._call([trial, [at for at in rest if at >= self._trial]])

    def _call(self, parts: list[list[int]]) -> Iterator[bool]:
        function = self._items.function
        self._backlog = backlog = Backlog(function.batch_size, self._limits, self.builder.logger)
        self._unread = chain.from_iterable(map(self._reader.items, parts))
        caller = Caller(function, backlog, self._limits, self._in_flight)
        try:
            while not self._gave_up and not caller.work(self):
                if backlog.refused >= REFUSED_TO_GIVE_UP:
                    self._give_up()
                yield False
        except Exception:
            yield False  # to have what is paid for written
            raise

    def supply(self) -> None:
        self._items.supply(self._unread, self._backlog)

    def receive(self, answers: list[Answer]) -> None:
        for answer in answers:
            self._note_time(answer.position, answer.seconds)
            self._items.receive(answer)
        if self._failures >= self._trial > 0 and not self._has_succeeded:
            self._backlog.drop_new()
        self._outbox.send_if_due()

    def interrupts(self) -> bool:
        return self._outbox.blocked or self._backlog.refused >= REFUSED_TO_GIVE_UP

    def _post(self, result: ItemResult) -> None:
        self._has_succeeded |= not result.failure
        self._failures += bool(result.failure)
        self._outbox.add(result)
