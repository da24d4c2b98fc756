"""The calls that a chunk has yet to make: new batches, halves of failed ones, and those put off.

`ScheduledProcessor` adds a request for each item. `Caller` takes the next call from here, makes it,
and reports back through `returned` or `raised`.
"""

from __future__ import annotations

import logging
import math
import pickle
import random
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from prefect_builders.calls.batch_sizes import BatchSizes
from prefect_builders.calls.function import Input
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.waits import REFUSED_TO_GIVE_UP, Waits
from prefect_builders.errors import RetryLater
from prefect_builders.throttling import pause_asked_by
from prefect_builders.workers.faults import public_headline

OUTAGE_AFTER = 24
"""After this many single-item failures in a row, assume that the service is down."""
BATCHES_KEPT = 4
"""In an outage, this many failed batches, beyond one for each slot, wait for the service."""
LAST_TRIES = 5
"""In an outage, this many waiting items are tried alone before all of them are failed."""


class Request(NamedTuple):
    """One item's input. It is pickled, so that a call which alters it spoils no later call."""

    position: int
    data: bytes


class CallResult(NamedTuple):
    """The result for a request, or the exception in its place, and its part of the call's time."""

    position: int
    result: Any
    seconds: float = 0.0


@dataclass
class _Split:
    """A batch that failed and was halved, and how many of its halves have yet to succeed."""

    size: int
    halves_left: int = 2


@dataclass(eq=False)
class Call:
    """The requests that go into one call of the function.

    If they are half of a batch that failed, `split` is that batch, and `error` is its error.
    """

    requests: list[Request]
    error: BaseException | None = None
    split: _Split | None = None
    waits: Waits = field(default_factory=Waits)

    def inputs(self) -> list[Input]:
        """Return a new copy of each request's input."""
        return [pickle.loads(request.data) for request in self.requests]


class Backlog:
    """Says which call is next, and finds the bad items of a failed batch by halving it.

    In an outage, halving would only multiply the calls. So the halves wait and new batches go
    first, until any call succeeds. Halves that have waited too long fail as a whole.

    Halving also shows when a batch has failed only for its size. Later batches are then smaller.

    Attributes
    ----------
    complete : bool
        The owner sets this when it will add no more requests.
    """

    def __init__(self, batch_size: int | None, limits: Limits, logger: logging.Logger) -> None:
        self.complete = False
        self._answers: list[CallResult] = []
        self._refused_in_a_row = 0
        self._is_batched = batch_size is not None
        self._batch_size = batch_size or 1
        self._limits = limits
        self._logger = logger
        self._new = deque[Request]()
        self._halves = deque[Call]()
        self._put_off = deque[Call]()
        self._last_tries = LAST_TRIES
        self._has_warned = False

    def add(self, request: Request) -> None:
        self._new.append(request)

    def take_answers(self) -> list[CallResult]:
        """Remove and return the answers that have come since this was last called."""
        answers = self._answers
        self._answers = []
        return answers

    @property
    def has_given_up(self) -> bool:
        """Whether several calls in a row have failed by raising `RetryLater` too often."""
        return self._refused_in_a_row >= REFUSED_TO_GIVE_UP

    def drop_new(self) -> None:
        """Forget the requests that have not been in a call yet, and expect no more."""
        self._new.clear()
        self.complete = True

    def __len__(self) -> int:
        """Return the number of calls that could begin now."""
        halves = 0 if self._in_outage else len(self._halves)
        return len(self._put_off) + halves + self._new_batches

    @property
    def _new_batches(self) -> int:
        """How many batches the new requests make. A partial one counts once no more will come."""
        if self.complete:
            return math.ceil(len(self._new) / self._next_size)
        return len(self._new) // self._next_size

    @property
    def _next_size(self) -> int:
        return self._limits.batch_sizes.next_size(self._batch_size)

    @property
    def _in_outage(self) -> bool:
        return self._limits.failing >= OUTAGE_AFTER

    def take(self) -> Call:
        """Remove and return the call that is to begin next."""
        if self._put_off:
            return self._put_off.popleft()
        if self._halves and not self._in_outage:
            return self._take_half()
        size = min(self._next_size, len(self._new))
        if size == self._limits.batch_sizes.too_large:
            self._limits.learn(BatchSizes.after_new_try)
        return Call([self._new.popleft() for _ in range(size)])

    def _take_half(self) -> Call:
        """Take the latest half, or as much of it as is expected to work."""
        half = self._halves.pop()
        size = self._limits.batch_sizes.best(self._batch_size)
        if len(half.requests) <= size:
            return half
        self._halves.append(Call(half.requests[size:], half.error))
        return Call(half.requests[:size], half.error)

    def try_waiting_item(self) -> bool:
        """Queue a call of one item that an outage has left waiting, to see if the service is back.

        When the last tries are used up, fail all the waiting items and return False.
        """
        if not (self._halves and self._last_tries):
            self._fail_halves(keeping=0)
            return False
        self._last_tries -= 1
        sizes = [len(half.requests) for half in self._halves]
        [half] = random.choices(self._halves, weights=sizes)
        self._put_off.append(Call([half.requests.pop()]))
        half.split = None
        if not half.requests:
            self._halves.remove(half)
        return True

    def returned(self, call: Call, results: list[Any], seconds: float) -> None:
        """Take in a call's results, any of which may be an exception."""
        later: list[Request] = []
        pauses: list[RetryLater] = []
        for request, result in zip(call.requests, results, strict=True):
            if pause := pause_asked_by(result):
                later.append(request)
                pauses.append(pause)
            else:
                self._answers.append(CallResult(request.position, result, seconds / len(results)))
        if not all(isinstance(result, BaseException) for result in results):
            self._limits.note_success()
            self._last_tries = LAST_TRIES
            self._refused_in_a_row = 0
            if self._is_batched and not later:
                self._learn_from_success(call)
        if later:
            longest = max(pauses, key=lambda pause: pause.seconds)
            self._postpone(replace(call, requests=later), longest)

    def _learn_from_success(self, call: Call) -> None:
        """Note a size that works. If both halves of a failed batch work, it was too large."""
        self._limits.learn(partial(BatchSizes.after_success, size=len(call.requests)))
        if split := call.split:
            split.halves_left -= 1
            if not split.halves_left:
                self._limits.learn(partial(BatchSizes.after_too_large, size=split.size))

    def raised(self, call: Call, error: BaseException, seconds: float) -> None:
        """Take in the error that a call raised."""
        if pause := pause_asked_by(error):
            self._postpone(call, pause)
        elif len(call.requests) > 1:
            self._halve(call.requests, error)
        else:
            [request] = call.requests
            self._answers.append(CallResult(request.position, error, seconds))
            if self._is_batched:
                self._limits.note_failure()

    def _halve(self, requests: list[Request], error: BaseException) -> None:
        """Queue the requests of a failed batch again, as two calls of half the size."""
        if not self._has_warned:
            self._has_warned = True
            message = "A batch of %d failed, so its items are tried in smaller ones: %s"
            self._logger.warning(message, len(requests), public_headline(error))
        # Bad items are often neighbours, and one after another they would look like an outage.
        shuffled = random.sample(requests, len(requests))
        middle = len(shuffled) // 2
        split = _Split(len(requests))
        self._halves.append(Call(shuffled[:middle], error, split))
        self._halves.append(Call(shuffled[middle:], error, split))
        if self._in_outage:
            self._fail_halves(keeping=(self._limits.slots + BATCHES_KEPT) * self._batch_size)

    def _fail_halves(self, keeping: int) -> None:
        """Fail the oldest halves, until at most `keeping` requests are left in the others."""
        waiting = sum(len(half.requests) for half in self._halves)
        while waiting > keeping:
            half = self._halves.popleft()
            waiting -= len(half.requests)
            self._answers += [CallResult(request.position, half.error) for request in half.requests]

    def _postpone(self, call: Call, pause: RetryLater) -> None:
        """Pause the run and queue the call again, or fail it if it has waited too long already."""
        if error := call.waits.refusal(pause):
            self._refused_in_a_row += 1
            self._answers += [CallResult(request.position, error) for request in call.requests]
        else:
            self._put_off.append(call)
            self._limits.pause(call.waits.seconds)
