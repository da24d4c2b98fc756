"""A template's chunk, on the worker's side: read each item, process it, and post the result."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from prefect_builders.builders.checks import items_of
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.report import MAX_SLOWEST, Counts, Failure, Timing, show_key
from prefect_builders.engine.template.messages import Brief, Receipt, Verdict
from prefect_builders.engine.template.outbox import Outbox
from prefect_builders.engine.template.writer import TemplateWriter
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineage import Item, Result
from prefect_builders.incremental.marks import Revision
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.local.store import LocalStore
from prefect_builders.workers import WorkerContext
from prefect_builders.workers.faults import headline, user_traceback

LOOK_UP_SECONDS = 0.3
WORTH_SHARING_SECONDS = 1.0


class TemplateJob:
    def __init__(self, context: WorkerContext, brief: Brief) -> None:
        self.context, self.brief = context, brief
        self.builder: Template = context.connected_payload()
        self.lineage = self.builder.build_lineage()
        self.lineage.owner = brief.tag.owner
        writer = self._writer = TemplateWriter(
            self.builder, self.lineage, context.tell, brief.last_attempt
        )
        self._outbox = Outbox(
            writer.store,
            self.builder.chunk_size,
            # The user's own `update_targets` must not run beside their `process_item`.
            threaded=not writer.by_builder,
            # SQLite gives up the GIL at every row, so a write beside other work slows both.
            in_turn=isinstance(self.lineage.target, LocalStore),
        )
        self._waiting = {order_key(work[0]): position for position, work in brief.work.items()}
        self._ok_mark = marks.new_mark(brief.tag, None, self.builder.version)
        self._failed_mark = self._ok_mark | {"tag": str(brief.tag._replace(failed=True))}
        self._probed: list[Result] | None = [] if brief.probes else None
        self._slowest: list[tuple[float, int]] = [(0.0, -1)] * MAX_SLOWEST
        self._steps = self._process_all()

    def advance(self) -> bool:
        with self._outbox:
            return next(self._steps, True)

    def write(self) -> None:
        self._outbox.flush()

    def _process_all(self) -> Iterator[bool]:
        """Yields False whenever a failed write has to be retried before going on."""
        current_item, waiting = self.context.current_item, self._waiting
        if self.brief.check_written:
            self._skip_written()
        looked_up, left_then = time.monotonic(), len(waiting)
        for key, revision, item, problem in self._items():
            if (position := waiting.pop(order_key(key), None)) is None:
                continue  # a twin that appeared since the plan was made; the next run reports it
            started = current_item.begin(position)
            result = self._process(position, revision, item, problem)
            current_item.end()
            now = time.monotonic()
            if now - started > self._slowest[0][0]:
                heapq.heapreplace(self._slowest, (now - started, position))
            if result and not self._post(result):
                break
            if self._outbox.blocked:
                yield False
            if now - looked_up > LOOK_UP_SECONDS:
                seconds_left = (now - looked_up) / (left_then - len(waiting)) * len(waiting)
                if (
                    current_item.wanted
                    and seconds_left > WORTH_SHARING_SECONDS
                    and not self._probed
                ):
                    self.context.tell(Receipt(given_up=list(waiting.values())))
                    waiting.clear()
                    break
                looked_up, left_then = now, len(waiting)
        self._finish()

    def _skip_written(self) -> None:
        keys = [key for key, _, _ in self.brief.work.values()]
        written = (key for key, tag in self.lineage.tags(keys) if tag == self._ok_mark["tag"])
        done = [self._waiting.pop(order_key(key)) for key in written]
        self.context.tell(Receipt(counts=Counts(built=len(done)), done=done))

    def _items(self) -> Iterator[Item]:
        items = self._read()
        if not attribute_use.overrides(self.builder, "get_items"):
            return items
        return self._through_get_items(items)

    def _read(self) -> Iterator[Item]:
        """Condemned items go first, so that a second crash does not find them unrecorded."""
        positions = list(self._waiting.values())
        condemned = [at for at in positions if at in self.brief.verdicts]
        others = (at for at in positions if at not in self.brief.verdicts)
        for part in (condemned, list(islice(others, self.brief.probes)), list(others)):
            work = (self.brief.work[position] for position in part)
            yield from self.lineage.read([(key, hint) for key, _, hint in work])

    def _through_get_items(self, items: Iterator[Item]) -> Iterator[Item]:
        builder, offered = self.builder, dict[Any, tuple[Any, Revision, str]]()

        def offer() -> Iterator[Any]:
            for key, revision, item, problem in items:
                offered[order_key(key)] = key, revision, problem
                yield item

        builder.build_items = offer()
        try:
            for item in items_of(builder):
                identity = order_key(builder.build_envelope(item)[builder.target.key])
                if identity not in offered:
                    raise ConfigurationError(
                        f"{builder.name}.get_items gave an item that super().get_items() did not. "
                        "Derive from Builder or FlatMapBuilder to make items of your own."
                    )
                key, revision, problem = offered.pop(identity)
                yield key, revision, item, problem
        finally:
            builder.build_items = None
        for key, revision, _ in offered.values():  # filtered out, so a clean build lacks them
            yield key, revision, None, ""

    def _process(self, position: int, revision: Revision, item: Any, problem: str) -> Result | None:
        key, new, _ = self.brief.work[position]
        if item is None:
            return Result(position, key, new, ())
        if verdict := (Verdict(problem) if problem else self.brief.verdicts.get(position)):
            envelope = self.builder.build_envelope(item)
            record = self.builder.build_failure(envelope, verdict.error, verdict.traceback)
            return self._failed(position, revision, record, verdict.retryable)
        # After an error here the item may have been altered, so another pass reads it afresh.
        try:
            processed = self.builder.process_item(item)
            if isinstance(processed, dict) and "error" in processed.get(marks.FIELD, ()):
                return self._failed(position, revision, processed, retryable=True)
            return self._built(position, revision, processed)
        except InvalidDocument as error:
            verdict = Verdict.unstorable(headline(error))
        except Exception as error:  # noqa: BLE001
            verdict = Verdict(headline(error), True, user_traceback(error))
        self.context.tell(Receipt(verdicts={position: verdict}))
        return None

    def _built(self, position: int, revision: Revision, processed: Any) -> Result:
        key, new, _ = self.brief.work[position]
        documents = self.lineage.outputs(key, processed, {**self._ok_mark, "rev": revision})
        if documents and self.lineage.is_record(documents[0]):
            return Result(
                position, key, new, [self.lineage.record_row(key, documents[0])], record=True
            )
        rows = list(map(self._writer.encode, documents))
        return Result(position, key, new, rows, documents if self._writer.by_builder else ())

    def _failed(
        self, position: int, revision: Revision, record: Document, retryable: bool
    ) -> Result:
        key, new, _ = self.brief.work[position]
        details = record[marks.FIELD]
        mark = {**self._failed_mark, "rev": revision, **details}
        (record,) = self.lineage.outputs(key, record, mark)
        failure = Failure(key, details["error"], details["traceback"])
        rows = [self.lineage.record_row(key, record)]
        return Result(position, key, new, rows, (), True, failure, retryable)

    def _post(self, result: Result) -> bool:
        """Send a result on its way, unless it may be one of a run of like failures."""
        if self._probed is not None:
            first = (self._probed or [result])[0]
            if result.failure and first.failure and _alike(result.failure, first.failure):
                self._probed.append(result)
                return len(self._probed) < self.brief.probes
            for held in self._probed:
                self._outbox.add(held)
            self._probed = None
        self._outbox.add(result, urgent=result.position in self.brief.verdicts)
        return True

    def _finish(self) -> None:
        if self._probed:
            postponed = {r.position: r.failure for r in self._probed if r.failure}
            self.context.tell(Receipt(postponed=postponed, suspended=True))
            return
        work = self.brief.work
        slowest = tuple(Timing(t, show_key(work[at][0])) for t, at in self._slowest if at >= 0)
        vanished = list(self._waiting.values())
        self.context.tell(Receipt(counts=Counts(slowest=slowest), done=vanished))


def _alike(one: Failure, other: Failure) -> bool:
    """The same kind of error from the same place. Messages differ, as they quote the data."""
    kinds = {failure.error.partition(":")[0] for failure in (one, other)}
    return len(kinds) == 1 and one.traceback == other.traceback
