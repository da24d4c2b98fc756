"""Between a chunk's items and its calls: items become requests, and answers become results."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle

from prefect_builders import limits
from prefect_builders.calls import cache
from prefect_builders.calls.backlog import Answer, Backlog, Request
from prefect_builders.calls.cache import Cache
from prefect_builders.calls.function import Input
from prefect_builders.engine.protocol import TemplateBuilder
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.processing import call_process_item, result_of, stamp_expiry
from prefect_builders.engine.template.reader import PlacedItem
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import StoreError
from prefect_builders.incremental import expiry
from prefect_builders.incremental.lookups.answers import AnsweredStamp, answers_of
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.values import Document


class Waiting(NamedTuple):
    """All that is needed of an item once its call is made. Only `expires` needs the `item`."""

    position: int
    stamp: Document
    envelope: Document
    item: Any


class CallItems:
    """Every item that it reads is given to `post` as a result, once its call is answered."""

    def __init__(
        self, builder: TemplateBuilder, writer: ResultWriter, post: Callable[[ItemResult], None]
    ) -> None:
        self.function = builder.build_function()
        self._builder, self._writer, self._post = builder, writer, post
        self._waiting: dict[int, Waiting] = {}

    def supply(self, items: Iterator[PlacedItem], backlog: Backlog) -> None:
        for waiting, request, _ in self._read(items, self.function.batch_size or 1, backlog):
            self._waiting[waiting.position] = waiting
            backlog.add(request)

    def receive(self, answer: Answer) -> None:
        self._post(self._result(self._waiting.pop(answer.position), answer))

    def store(self, results: Sequence[ItemResult]) -> int:
        """Write them, and say how many were built without a call of their own."""
        self._writer.store(results)
        return 0

    def _read(
        self, items: Iterator[PlacedItem], count: int, backlog: Backlog
    ) -> Iterator[tuple[Waiting, Request, str]]:
        """Those of the next items that need a result of the function, with their cache entries."""
        for position, stamp, item, problem in islice(items, count):
            count -= 1
            if problem:
                self._post(self._writer.failed(position, stamp, ItemFailure(problem)))
            elif item is None:
                self._post(self._writer.built(position, stamp, None))
            else:
                try:
                    envelope = self._builder.build_envelope(item)
                    kept = item if callable(self._builder.expires) else None
                    waiting = Waiting(position, dict(stamp), envelope, kept)
                    entry, given = self._input(stamp, item)
                    request = Request(position, cloudpickle.dumps(given))
                except Exception as error:  # noqa: BLE001
                    self._post(self._writer.failed(position, stamp, ItemFailure.of(error)))
                else:
                    yield waiting, request, entry
        backlog.complete = count > 0

    def _input(self, stamp: Document, item: Any) -> tuple[str, Input]:
        return "", Input(item, answers_of(stamp))

    def _result(self, waiting: Waiting, answer: Answer) -> ItemResult:
        position, stamp = waiting.position, waiting.stamp
        if isinstance(answer.result, BaseException):
            return self._writer.failed(position, stamp, ItemFailure.raised(answer.result))
        try:
            return self._built(waiting, answer)
        except Exception as error:  # noqa: BLE001
            return self._writer.failed(position, stamp, ItemFailure.of(error))

    def _built(self, waiting: Waiting, answer: Answer) -> ItemResult:
        started = time.perf_counter() - answer.seconds
        documents = self._builder.build_documents(answer.result, waiting.envelope, started)
        stamp_expiry(self._builder, waiting.stamp, waiting.item, documents)
        return self._writer.built(waiting.position, waiting.stamp, documents)


class WholeItems(CallItems):
    """The builder has its own `process_item`, so a call is all of that, and never async."""

    def __init__(
        self, builder: TemplateBuilder, writer: ResultWriter, post: Callable[[ItemResult], None]
    ) -> None:
        super().__init__(builder, writer, post)
        self.function = replace(self.function, call=self._process, is_async=False)

    def _process(self, item: Any, /, **answers: Any) -> Any:
        stamp = AnsweredStamp()
        stamp.make_answers = lambda: answers
        return call_process_item(self._builder, stamp, item)

    def _built(self, waiting: Waiting, answer: Answer) -> ItemResult:
        stamp_expiry(self._builder, waiting.stamp, waiting.item, answer.result)
        return result_of(self._writer, waiting.position, waiting.stamp, answer.result)


class CachedItems(CallItems):
    """Only the first item with an input that the cache lacks becomes a request.

    `failed` holds the inputs that have failed, so that the other items with them make no call.
    """

    def __init__(
        self,
        builder: TemplateBuilder,
        writer: ResultWriter,
        post: Callable[[ItemResult], None],
        known: Cache,
        failed: dict[str, ItemFailure],
    ) -> None:
        super().__init__(builder, writer, post)
        self._cache, self._failed = known, failed
        self._asked: dict[int, str] = {}
        self._alike: dict[str, list[Waiting]] = {}
        self._unwritten: dict[int, tuple[str, bool]] = {}
        """For each result on its way to the target: its entry, and whether it saved a call."""

    def _input(self, stamp: Document, item: Any) -> tuple[str, Input]:
        return self._cache.entry_for(Input(self.function.visible(item), answers_of(stamp)))

    def supply(self, items: Iterator[PlacedItem], backlog: Backlog) -> None:
        page = list(self._read(items, limits.CACHE_PAGE, backlog))
        results = self._cache.results([entry for _, _, entry in page])
        for waiting, request, entry in page:
            if entry in results:
                self._reuse(waiting, entry, results[entry])
            elif entry in self._failed:
                self._fail(waiting, entry)
            elif entry in self._alike:
                self._alike[entry].append(waiting)
            else:
                self._alike[entry], self._asked[waiting.position] = [waiting], entry
                backlog.add(request)

    def receive(self, answer: Answer) -> None:
        entry, packed = self._asked.pop(answer.position), b""
        first, *others = self._alike.pop(entry)
        try:
            if not isinstance(answer.result, BaseException):
                packed = self._pack(self._builder.build_fields(answer.result))
                answer = answer._replace(result=self._unpack(packed))  # as later runs will see it
            result = self._result(first, answer)
        except Exception as error:  # noqa: BLE001
            result = self._writer.failed(first.position, first.stamp, ItemFailure.of(error))
        if result.failure:
            self._failed[entry] = result.failure
        else:
            if expires := result.stamp.get(expiry.FIELD):
                packed = cache.pack(cache.unpack(packed), expires)
            self._cache.add(entry, packed)
            self._unwritten[first.position] = entry, False
        self._post(result)
        for waiting in others:
            if result.failure:
                self._fail(waiting, entry)
            else:
                self._reuse(waiting, entry, packed)

    def _pack(self, result: Any) -> bytes:
        """The cache holds a result as the target would."""
        return cache.pack(recoded(result, self._writer.target.store.codec, CODEC))

    def _unpack(self, packed: bytes) -> Any:
        return recoded(cache.unpack(packed), CODEC, self._writer.target.store.codec)

    def _reuse(self, waiting: Waiting, entry: str, packed: bytes) -> None:
        self._unwritten[waiting.position] = entry, True
        if self._builder.expires is not None:
            expiry.note_expiry(waiting.stamp, cache.expiry_of(packed))
        self._post(self._result(waiting, Answer(waiting.position, self._unpack(packed))))

    def _fail(self, waiting: Waiting, entry: str) -> None:
        self._post(self._writer.failed(waiting.position, waiting.stamp, self._failed[entry]))

    def store(self, results: Sequence[ItemResult]) -> int:
        """The cache comes first, as it holds what was paid for. What the target refuses goes."""
        self._cache.save()
        failed = set(self._writer.store(results))
        positions = (result.position for result in results)
        used = {at: self._unwritten.pop(at) for at in positions if at in self._unwritten}
        # If this raised, the batch would be stored and counted again. Its next use removes it.
        with suppress(StoreError):
            self._cache.remove([entry for at, (entry, _) in used.items() if at in failed])
        return sum(saved for at, (_, saved) in used.items() if at not in failed)
