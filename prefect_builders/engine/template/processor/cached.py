"""The processor for a builder with `cache_on`.

An *entry* is the key of an input in the cache. Items with one entry share one call: the first makes
the request, and the others wait for its answer.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.calls.backlog import Backlog, CallResult, Request
from prefect_builders.calls.cache import Cache, expiry_of, with_expiry
from prefect_builders.calls.function import Input
from prefect_builders.calls.helpers.session import HelperSession
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.limits import Limits
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.processor.route import Route, Task
from prefect_builders.engine.template.processor.scheduled import ScheduledProcessor
from prefect_builders.engine.template.reader import PlacedItem
from prefect_builders.errors import StoreError
from prefect_builders.incremental import expiry
from prefect_builders.skip import SKIP


class _Candidate(NamedTuple):
    """A task that has yet to be looked up in the cache, with the request that it may need."""

    task: Task
    request: Request
    entry: str


class _CacheUse(NamedTuple):
    """The entry that a result has in the cache, and whether that entry saved a call."""

    entry: str
    saved_a_call: bool


class CachedProcessor(ScheduledProcessor):
    """Makes a request only for the first item with an input that the cache lacks.

    `failures` holds the entries whose inputs are known to fail, so that their items make no call.
    `helpers` is the chunk's session, if the builder has `@cached` helpers.
    """

    def __init__(
        self,
        route: Route,
        run_limits: Limits,
        in_flight: InFlight,
        must_wait: Callable[[], bool],
        logger: logging.Logger,
        cache: Cache,
        failures: dict[str, ItemFailure],
        helpers: HelperSession | None,
    ) -> None:
        super().__init__(route, run_limits, in_flight, must_wait, logger)
        self._items_per_read = limits.CACHE_PAGE
        self._cache = cache
        self._failures = failures
        self._helpers = helpers
        self._candidates: list[_Candidate] = []
        self._entry_of_request: dict[int, str] = {}
        self._tasks_awaiting: dict[str, list[Task]] = {}
        self._unwritten: dict[int, _CacheUse] = {}

    def _accept(self, task: Task, backlog: Backlog) -> None:
        """Work out the task's entry. `_supply` then looks up all the new entries at once."""
        visible = self._route.function.visible(task.item)
        entry, given = self._cache.entry_for(Input(visible, task.answers))
        self._candidates.append(_Candidate(task, self._request(task, given), entry))

    def _supply(self, items: Iterator[PlacedItem], backlog: Backlog) -> None:
        """Read some items. Each takes a cached result, waits for an equal input, or is queued."""
        self._candidates = []
        super()._supply(items, backlog)
        cached = self._cache.results([candidate.entry for candidate in self._candidates])
        for task, request, entry in self._candidates:
            if entry in cached:
                self._reuse(task, entry, cached[entry])
            elif entry in self._failures:
                self._ready.append(self._route.fail(task, self._failures[entry]))
            elif entry in self._tasks_awaiting:
                self._tasks_awaiting[entry].append(task)
            else:
                self._tasks_awaiting[entry] = [task]
                self._entry_of_request[task.position] = entry
                backlog.add(request)

    def _receive(self, answer: CallResult) -> None:
        """Cache the answer of a call, and give it to every task that has the same input."""
        entry = self._entry_of_request.pop(answer.position)
        first, *others = self._tasks_awaiting.pop(entry)
        result, packed = self._finish_first(first, answer)
        self._ready.append(result)
        if result.failure:
            # The record has the first item's key, so the others cannot share it.
            failure = result.failure._replace(record=None)
            self._failures[entry] = failure
            self._ready.extend(self._route.fail(task, failure) for task in others)
            return
        if expires := result.stamp.get(expiry.FIELD):
            packed = with_expiry(packed, expires)
        uses = self._helpers.uses_of(first.position) if self._helpers else {}
        self._cache.add(entry, packed, uses)
        self._unwritten[first.position] = _CacheUse(entry, saved_a_call=False)
        for task in others:
            self._reuse(task, entry, packed)

    def _finish_first(self, task: Task, answer: CallResult) -> tuple[ItemResult, bytes]:
        """Return the result of the task that made the call, and the answer packed for the cache."""
        if isinstance(answer.result, BaseException):
            return self._route.finish(task, answer.result, answer.seconds), b""
        try:
            is_skipped = answer.result is SKIP
            packed = self._cache.pack(
                None if is_skipped else self._route.shape.plain_result(answer.result)
            )
            returned = self._unpack(packed)  # So this run sees what later runs will see.
        except Exception as error:  # noqa: BLE001
            return self._route.fail(task, ItemFailure.of(error), answer.seconds), b""
        return self._route.finish(task, returned, answer.seconds), packed

    def _unpack(self, packed: bytes) -> Any:
        """Return the result that the cache has stored.

        The cache holds None for `SKIP`, since no plain result is None.
        """
        result = self._cache.unpack(packed)
        return SKIP if result is None else result

    def _reuse(self, task: Task, entry: str, packed: bytes) -> None:
        """Finish a task with a packed result, without a call of its own."""
        self._unwritten[task.position] = _CacheUse(entry, saved_a_call=True)
        if self._route.shape.expires is not None:
            expiry.note_expiry(task.stamp, expiry_of(packed))
        self._ready.append(self._route.finish(task, self._unpack(packed), seconds=0.0))

    def before_write(self) -> None:
        """Save the cache first, as it holds what was paid for."""
        self._cache.save()

    def after_write(self, results: Sequence[ItemResult], failed: Collection[int]) -> int:
        """Remove from the cache the results that the target has refused."""
        refused_entries = []
        saved_calls = 0
        for result in results:
            use = self._unwritten.pop(result.position, None)
            if use and result.position in failed:
                refused_entries.append(use.entry)
            elif use and use.saved_a_call:
                saved_calls += 1
        # If this raised, the batch would be stored and counted again. An entry that stays is
        # removed when it is next used.
        with suppress(StoreError):
            self._cache.remove(refused_entries)
        return saved_calls
