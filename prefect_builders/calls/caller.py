"""The loop that makes a chunk's calls: in this thread, on other threads, or on the event loop.

`ScheduledProcessor` runs this loop. It takes each call from the `Backlog`, begins it when the
`Limits` allow, and gives the outcome back to the backlog.
"""

from __future__ import annotations

import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from prefect_builders.calls import event_loop
from prefect_builders.calls.backlog import Backlog, Call, CallResult
from prefect_builders.calls.function import MAX_CONCURRENCY, Function
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.limits import SYNC_SECONDS, Limits
from prefect_builders.errors import StoreError


class _EndedCall(NamedTuple):
    """A call with its results, or with the exception that it raised."""

    call: Call
    outcome: list[Any] | BaseException
    seconds: float


class Caller:
    """Keeps as many calls in flight as the limits allow. Only the calls leave this thread.

    Attributes
    ----------
    is_finished : bool
        Whether the backlog is complete, and every request in it has been answered.
    """

    def __init__(
        self, function: Function, backlog: Backlog, limits: Limits, in_flight: InFlight
    ) -> None:
        self.is_finished = False
        self._function = function
        self._backlog = backlog
        self._limits = limits
        self._in_flight = in_flight
        self._running: dict[Call, Future[None] | None] = {}
        self._ended = SimpleQueue[_EndedCall]()
        self._threads: ThreadPoolExecutor | None = None

    def answers(
        self, supply: Callable[[], None], must_wait: Callable[[], bool]
    ) -> Iterator[list[CallResult]]:
        """Make calls, and yield the new answers several times a second, even if there are none.

        `supply` is to add a few requests to the backlog, or to say that it is complete. While
        `must_wait` returns True no call begins, and this ends early once none is in flight. Call
        it again to go on.
        """
        if self._function.concurrency and not self._function.is_async:
            self._threads = ThreadPoolExecutor(self._function.concurrency, "call")
        try:
            yield from self._work(supply, lambda: must_wait() or self._backlog.has_given_up)
        except Exception:
            while self._running:  # These calls are paid for, so their answers must not be lost.
                with suppress(StoreError):
                    self._collect(SYNC_SECONDS)
            yield self._backlog.take_answers()
            raise
        finally:
            self._close()

    def _work(
        self, supply: Callable[[], None], must_wait: Callable[[], bool]
    ) -> Iterator[list[CallResult]]:
        """In turn, collect the calls that have ended, ask for requests, and begin more calls."""
        backlog = self._backlog
        calls_leave_thread = self._threads is not None or self._function.is_async
        delay = 0.0
        while True:
            self._collect(delay)
            if calls_leave_thread and not must_wait():
                self._begin_calls()  # This comes before the answers, so that no slot stands idle.
            yield backlog.take_answers()
            if must_wait():
                if not self._running:
                    return
                self._limits.sync(len(self._running), waiting=0)
                delay = SYNC_SECONDS
            elif not backlog.complete and len(backlog) < max(1, self._limits.slots):
                supply()
                self._begin_calls()
                delay = 0.0
            elif self._running or backlog or backlog.try_waiting_item():
                delay = self._begin_calls()
            else:
                self.is_finished = True
                yield backlog.take_answers()
                return

    def _close(self) -> None:
        """Cancel any calls in flight, and give this chunk's slots back to the run."""
        for future in self._running.values():  # Calls are left in flight only after Ctrl-C.
            if future:
                future.cancel()
        if self._threads:
            self._threads.shutdown(wait=False)
        with suppress(StoreError):  # The chunk's share of the limits then lapses by itself.
            self._limits.leave()

    def _begin_calls(self) -> float:
        """Begin every call that may begin, and return the seconds until another might."""
        backlog = self._backlog
        to_come = 0 if backlog.complete else MAX_CONCURRENCY
        self._limits.sync(len(self._running), len(backlog) + to_come)
        while backlog:
            if delay := self._limits.delay(len(self._running), len(backlog) + to_come):
                return delay
            self._begin(backlog.take())
        return SYNC_SECONDS if self._running else 0

    def _begin(self, call: Call) -> None:
        if self._function.is_async:
            self._running[call] = event_loop.submit(self._call_async(call))
        elif self._threads:
            self._running[call] = self._threads.submit(copy_context().run, self._call, call)
        else:
            self._running[call] = None
            self._call(call)

    def _collect(self, timeout: float) -> None:
        """Give the backlog the outcome of each call that has ended. Wait only for the first."""
        with suppress(Empty):
            while True:
                call, outcome, seconds = self._ended.get(timeout=timeout)
                del self._running[call]
                self._limits.note_duration(seconds)
                if isinstance(outcome, list):
                    self._backlog.returned(call, outcome, seconds)
                elif isinstance(outcome, Exception | SystemExit | CancelledError):
                    self._backlog.raised(call, outcome, seconds)
                else:
                    raise outcome  # This is Ctrl-C, or another order to stop.
                timeout = 0

    def _call(self, call: Call) -> None:
        with self._making(call) as results:
            results += self._function.results(call.inputs())

    async def _call_async(self, call: Call) -> None:
        with self._making(call) as results:
            results += await self._function.results_async(call.inputs())

    @contextmanager
    def _making(self, call: Call) -> Iterator[list[Any]]:
        """Announce and time a call. The block puts its results into the list, or raises."""
        results: list[Any] = []
        outcome: list[Any] | BaseException = results
        started = time.monotonic()
        try:
            with self._in_flight.call([request.position for request in call.requests]):
                yield results
        except BaseException as error:  # noqa: BLE001 - `_collect` deals with it
            outcome = error
        self._ended.put(_EndedCall(call, outcome, time.monotonic() - started))
