"""The calls of a builder's `@cached` helpers during one chunk.

`TemplateJob` makes a `HelperSession`, and keeps it active while the chunk runs. The wrapper that
`@cached` puts around a helper finds that session with `session_for`, and passes each call to it.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import inspect
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from prefect_builders.calls.cache import cache_store
from prefect_builders.calls.helpers import values
from prefect_builders.calls.helpers.entries import (
    DIGEST_LENGTH,
    HelperCall,
    HelperEntries,
    HelperResult,
)
from prefect_builders.calls.helpers.files import HelperFiles
from prefect_builders.calls.helpers.uses import BatchUses, UseLog, uses_store
from prefect_builders.calls.limits import Limits
from prefect_builders.errors import BuildersError, StoreError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.helpers import Helper
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.reads.active_guard import Guard, current_guard, under
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document

_sessions: dict[Guard, HelperSession] = {}
_calls_made: ContextVar[set[HelperCall]] = ContextVar("helper calls")
"""The helper calls of the function, or of the outer helper, that is running."""


def session_for(helper: Helper) -> HelperSession | None:
    """Return the session that answers a helper's calls in this thread, or None for a plain call."""
    guard = current_guard()
    if guard is None:
        return None
    if helper.name in guard.permit.helpers and not helper.is_made_by_a_run:
        return _sessions.get(guard)
    _warn_of_plain_calls(guard.builder.logger, helper.name)
    return None


@functools.cache
def _warn_of_plain_calls(logger: logging.Logger, helper: str) -> None:
    logger.warning(
        "%s is not cached, because it was made while the builder ran, or is a library's. Put "
        "@cached on a function or a method at the top level of your own module or class.",
        helper,
    )


class HelperSession:
    """Answers each call of a helper from the cache, or else makes the call and caches its result.

    Any thread may call. Equal calls that overlap wait for the first of them.

    Parameters
    ----------
    afresh : bool
        Whether only the results of `tag`'s own run count, as in a full rebuild.
    limits : Limits, optional
        The `rate_limit` that the helpers' calls share.
    """

    def __init__(
        self, guard: Guard, target: Store, tag: Tag, afresh: bool, limits: Limits | None
    ) -> None:
        self._guard = guard
        self._versions = guard.permit.helpers
        self._run = tag.run
        self._only_of_run = tag.run if afresh else ""
        self._limits = limits
        self._entries = HelperEntries(cache_store(target), tag.owner)
        self._use_log = UseLog(uses_store(target), tag.owner)
        self._files = {name: HelperFiles(name, guard, tag.owner) for name in self._versions}
        self._lock = threading.Lock()
        self._turn_lock = threading.Lock()
        self._counts = Counter[str]()
        self._under_way: dict[HelperCall, Future[None]] = {}
        self._unsaved: dict[HelperCall, HelperResult] = {}
        self._batches_in_flight: list[BatchUses] = []
        self._batch_at: dict[int, BatchUses] = {}

    # What the chunk calls

    @contextmanager
    def active(self) -> Iterator[None]:
        """Answer the helpers' calls for as long as the block lasts."""
        _sessions[self._guard] = self
        try:
            yield
        finally:
            del _sessions[self._guard]

    @contextmanager
    def calling_for(self, positions: Sequence[int]) -> Iterator[None]:
        """Charge the helper calls of the block to the items at these positions."""
        batch = BatchUses(positions)
        self._batch_at.update(dict.fromkeys(positions, batch))
        self._batches_in_flight.append(batch)
        token = _calls_made.set(batch.calls)
        try:
            yield
        finally:
            _calls_made.reset(token)
            self._batches_in_flight.remove(batch)

    def uses_of(self, position: int) -> Document:
        """Return what to store of the helper calls that were made for the item at this position."""
        batch = self._batch_at.get(position)
        return batch.fields_for(position) if batch else {}

    def before_write(self, keys: Mapping[int, Any]) -> None:
        """Store what must be known before the results of these items, by position, are written."""
        for call in list(self._unsaved):
            self._save(call)
        for files in self._files.values():
            files.charge_to_builder()
        self._use_log.record(keys, self._batch_at)

    def after_write(self, positions: Sequence[int]) -> tuple[int, int]:
        """Return how many calls were made, and how many saved, since this was last called."""
        for position in positions:
            self._batch_at.pop(position, None)
        with self._lock:
            counts = self._counts
            self._counts = Counter()
        return counts["made"], counts["saved"]

    # What the helpers call

    def call(self, helper: Helper, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return a helper's result for these arguments, from the cache or by calling the helper."""
        call = self._identify(helper, args, kwargs)
        while earlier := self._begin(call):
            earlier.result()
        try:
            result = self._find_or_take_turn(helper, call)
            if result is None:
                with _noting_inner_calls() as inner:
                    returned = helper.call(*args, **kwargs)
                result = self._keep(helper, call, returned, inner)
        finally:
            self._end(call)
        return self._deliver(helper, call, result)

    async def call_async(
        self, helper: Helper, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Do what `call` does, without holding up the event loop."""
        call = self._identify(helper, args, kwargs)
        while earlier := self._begin(call):
            await asyncio.wrap_future(earlier)
        try:
            result = await asyncio.to_thread(self._find_or_take_turn, helper, call)
            if result is None:
                with _noting_inner_calls() as inner:
                    returned = await helper.call(*args, **kwargs)
                result = await asyncio.to_thread(self._keep, helper, call, returned, inner)
        finally:
            self._end(call)
        return self._deliver(helper, call, result)

    # The steps of a call

    def _identify(
        self, helper: Helper, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> HelperCall:
        """Digest a call's arguments, and the state of the files that the helper reads."""
        inner_helpers = self._versions[helper.name].helpers
        generations = [self._files[name].generation for name in inner_helpers]
        digest = hashlib.sha256(repr(generations).encode())
        for name, value in inspect.signature(helper.call).bind(*args, **kwargs).arguments.items():
            # What the helper takes from its builder is part of its version.
            if name not in helper.untracked and value is not self._guard.builder:
                digest.update(
                    name.encode() + b"=" + self._encode_argument(helper, name, value) + b"\n"
                )
        return HelperCall(helper.name, digest.hexdigest()[:DIGEST_LENGTH])

    def _encode_argument(self, helper: Helper, name: str, value: Any) -> bytes:
        untracked = helper.untracked | self._guard.untracked
        try:
            return values.encode_argument(value, untracked, self._guard.origins.is_users_class)
        except values.NotData as kind:
            raise BuildersError(
                f"{helper.name} is @cached, so its arguments must be data, and {name!r} holds a "
                f"{kind}. If that decides no result, as a client does not, give the name of the "
                'argument or of its attribute, as in @cached(untracked=["client"]).'
            ) from None

    def _begin(self, call: HelperCall) -> Future[None] | None:
        """Take charge of a call and return None, or return the end of an equal call to wait for."""
        with self._lock:
            if earlier := self._under_way.get(call):
                return earlier
            self._under_way[call] = Future()
            self._under_way[call].set_running_or_notify_cancel()  # So no waiter can cancel it.
            return None

    def _end(self, call: HelperCall) -> None:
        """Release the equal calls that are waiting for this one."""
        with self._lock:
            self._under_way.pop(call).set_result(None)

    def _find_or_take_turn(self, helper: Helper, call: HelperCall) -> HelperResult | None:
        """Return the call's cached result. If there is none, wait until the call may be made."""
        with under(None):
            version = self._versions[call.helper].digest
            result = self._unsaved.get(call) or self._entries.find(call, version, self._only_of_run)
            if result is not None and not _can_be_decoded(helper, result):
                result = None  # Its class has been renamed, under a `version` that has stayed.
            if result is None and self._limits:
                with self._turn_lock:
                    while delay := self._limits.delay(running=0, waiting=1):
                        time.sleep(delay)
        with self._lock:
            self._counts["made" if result is None else "saved"] += 1
        return result

    def _keep(
        self, helper: Helper, call: HelperCall, returned: Any, inner: set[HelperCall]
    ) -> HelperResult:
        """Cache what a helper has returned at once, since a later step may kill the worker."""
        try:
            result = HelperResult(values.encode_result(returned), frozenset(inner))
            _decode(helper, result)
        except values.NotData as kind:
            raise BuildersError(
                f"{helper.name} is @cached, and its result holds a {kind}, which cannot be cached. "
                "Return data, such as text, numbers, lists, dicts, arrays or pydantic models."
            ) from None
        self._guard.raise_if_refused()
        self._unsaved[call] = result
        with suppress(StoreError), under(None):  # It is tried again before the item is written.
            self._save(call)
        return result

    def _save(self, call: HelperCall) -> None:
        if result := self._unsaved.get(call):
            self._files[call.helper].record()
            self._entries.save(call, self._versions[call.helper].digest, result, self._run)
            self._unsaved.pop(call, None)

    def _deliver(self, helper: Helper, call: HelperCall, result: HelperResult) -> Any:
        """Note that the running function has used this call, and return the decoded result.

        A new result is decoded too, so that every run sees the same value.
        """
        calls = _calls_made.get(None)
        in_flight = list(self._batches_in_flight)
        if calls is None and len(in_flight) == 1:  # The function has started a thread of its own.
            calls = in_flight[0].calls
        if calls is not None:
            calls.update({call, *result.inner})
        return _decode(helper, result)


@contextmanager
def _noting_inner_calls() -> Iterator[set[HelperCall]]:
    """Give the block a set that collects the helper calls which are made inside it."""
    inner: set[HelperCall] = set()
    token = _calls_made.set(inner)
    try:
        yield inner
    finally:
        _calls_made.reset(token)


def _decode(helper: Helper, result: HelperResult) -> Any:
    function = source_code.function_behind(helper.call)
    assert function is not None
    return values.decode_result(
        result.data, function.__globals__ | source_code.closed_over(function)
    )


def _can_be_decoded(helper: Helper, result: HelperResult) -> bool:
    try:
        _decode(helper, result)
    except (values.NotData, ValueError):
        return False
    return True
