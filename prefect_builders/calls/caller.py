"""Making a chunk's calls: in this thread, on other threads, or on the event loop."""

from __future__ import annotations

import time
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from prefect_builders.calls import event_loop
from prefect_builders.calls.backlog import Answer, Backlog, Call
from prefect_builders.calls.function import MAX_CONCURRENCY, Function
from prefect_builders.calls.in_flight import InFlight
from prefect_builders.calls.limits import SYNC_SECONDS, Limits
from prefect_builders.errors import StoreError


class Client(Protocol):
    """Where the requests come from, and where their answers go."""

    def supply(self) -> None:
        """Add a few requests to the backlog, or say that it is complete."""

    def receive(self, answers: list[Answer]) -> None:
        """It is called several times a second, with or without answers."""

    def interrupts(self) -> bool:
        """Whether to begin no more calls for now."""


class Caller:
    """Keeps as many calls in flight as the limits allow. Only the calls leave this thread."""

    def __init__(
        self, function: Function, backlog: Backlog, limits: Limits, in_flight: InFlight
    ) -> None:
        self._function, self._backlog, self._limits = function, backlog, limits
        self._in_flight = in_flight
        self._running: dict[Call, Future[None] | None] = {}
        self._ended = SimpleQueue[tuple[Call, list[Any] | BaseException, float]]()
        self._threads: ThreadPoolExecutor | None = None

    def work(self, client: Client) -> bool:
        """Call until all is answered (True) or the client interrupts. No call is left in flight."""
        if self._function.concurrency and not self._function.is_async:
            self._threads = ThreadPoolExecutor(self._function.concurrency, "call")
        try:
            return self._work(client)
        except Exception:
            while self._running:  # they are paid for
                with suppress(StoreError):
                    self._collect(SYNC_SECONDS)
            self._hand_over(client)
            raise
        finally:
            for future in filter(None, self._running.values()):  # after Ctrl-C
                future.cancel()
            if self._threads:
                self._threads.shutdown(wait=False)
            with suppress(StoreError):  # the share then lapses by itself
                self._limits.leave()

    def _work(self, client: Client) -> bool:
        backlog, delay = self._backlog, 0.0
        while True:
            self._collect(delay)
            if (self._threads or self._function.is_async) and not client.interrupts():
                self._begin_calls()  # before storing results, so that no slot stands idle
            self._hand_over(client)
            if client.interrupts():
                if not self._running:
                    return False
                self._limits.sync(len(self._running), 0)
                delay = SYNC_SECONDS
                continue
            if hungry := not backlog.complete and len(backlog) < max(1, self._limits.slots):
                client.supply()
            elif not (self._running or backlog or backlog.try_waiting_item()):
                self._hand_over(client)
                return True
            delay = self._begin_calls() * (not hungry)

    def _hand_over(self, client: Client) -> None:
        answers, self._backlog.answers = self._backlog.answers, []
        client.receive(answers)

    def _begin_calls(self) -> float:
        """Begin all that may begin, and say how long it is until another might."""
        backlog, limits = self._backlog, self._limits
        to_come = 0 if backlog.complete else MAX_CONCURRENCY
        limits.sync(len(self._running), len(backlog) + to_come)
        while backlog:
            if delay := limits.delay(len(self._running), len(backlog) + to_come):
                return delay
            call = backlog.take()
            if self._function.is_async:
                self._running[call] = event_loop.submit(self._call_async(call))
            elif self._threads:
                self._running[call] = self._threads.submit(copy_context().run, self._call, call)
            else:
                self._running[call] = None
                self._call(call)
        return SYNC_SECONDS if self._running else 0

    def _collect(self, timeout: float) -> None:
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
                    raise outcome  # Ctrl-C, or another order to stop
                timeout = 0

    def _call(self, call: Call) -> None:
        with self._making(call) as give:
            give(self._function.results(call.inputs()))

    async def _call_async(self, call: Call) -> None:
        with self._making(call) as give:
            give(await self._function.results_async(call.inputs()))

    @contextmanager
    def _making(self, call: Call) -> Iterator[Callable[[list[Any]], None]]:
        results: list[Any] = []
        outcome: list[Any] | BaseException = results
        started = time.monotonic()
        try:
            with self._in_flight.call([request.position for request in call.requests]):
                yield results.extend
        except BaseException as error:  # noqa: BLE001 - `_collect` deals with it
            outcome = error
        self._ended.put((call, outcome, time.monotonic() - started))
