"""The calls that a chunk has yet to make: new batches, halves of failed ones, and those put off."""

from __future__ import annotations

import logging
import pickle
import random
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prefect_builders.calls.function import Input
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.waits import Waits
from prefect_builders.errors import RetryLater
from prefect_builders.workers.faults import headline

OUTAGE_AFTER = 24
"""So many items failing alone, with no call succeeding between, are taken for an outage."""
BATCHES_KEPT = 4
LAST_TRIES = 5


class Request(NamedTuple):
    """One item's input. It is pickled, so that a call which alters it spoils no later call."""

    position: int
    data: bytes


class Answer(NamedTuple):
    """The result for a request, or the exception in its place, and its part of the call's time."""

    position: int
    result: Any
    seconds: float = 0.0


@dataclass(eq=False)
class Call:
    """`error` is that of the batch which this call is a part of, if that failed."""

    requests: list[Request]
    error: BaseException | None = None
    waits: Waits = field(default_factory=Waits)

    def inputs(self) -> list[Input]:
        return [pickle.loads(request.data) for request in self.requests]


class Backlog:
    """Says which call is next, and finds the bad items of a failed batch by halving it.

    In an outage, halving would only multiply the calls. It stops then, and new batches go first.
    As soon as any call succeeds it goes on. Halves that have waited too long fail as a whole.

    Attributes
    ----------
    answers : list of Answer
        What is settled, for the owner to take.
    complete : bool
        Set it when no more requests will be added.
    refused : int
        How many calls in a row were put off beyond the bound.
    """

    def __init__(self, batch_size: int | None, limits: Limits, logger: logging.Logger) -> None:
        self.answers: list[Answer] = []
        self.complete = False
        self.refused = 0
        self._batched, self._size = bool(batch_size), batch_size or 1
        self._limits, self._logger = limits, logger
        self._new, self._halves, self._put_off = deque[Request](), deque[Call](), deque[Call]()
        self._last_tries = LAST_TRIES
        self._has_warned = False

    def add(self, request: Request) -> None:
        self._new.append(request)

    def drop_new(self) -> None:
        """Make no call for the requests that have had none."""
        self._new.clear()
        self.complete = True

    def __len__(self) -> int:
        """The calls that could begin now."""
        halves = 0 if self._in_outage else len(self._halves)
        return len(self._put_off) + halves + self._new_batches

    @property
    def _new_batches(self) -> int:
        return -(-len(self._new) // self._size) if self.complete else len(self._new) // self._size

    @property
    def _in_outage(self) -> bool:
        return self._limits.failing >= OUTAGE_AFTER

    def take(self) -> Call:
        if self._put_off:
            return self._put_off.popleft()
        if self._halves and not self._in_outage:
            return self._halves.pop()
        return Call([self._new.popleft() for _ in range(min(self._size, len(self._new)))])

    def wind_up(self) -> bool:
        """With nothing else to do, try a waiting item alone. False if no call is left to make."""
        if self._halves and self._last_tries:
            self._last_tries -= 1
            [half] = random.choices(self._halves, [len(half.requests) for half in self._halves])
            self._put_off.append(Call([half.requests.pop()]))
            if not half.requests:
                self._halves.remove(half)
            return True
        self._fail_halves(keeping=0)
        return False

    def returned(self, call: Call, results: list[Any], seconds: float) -> None:
        """Take in a call's results, any of which may be an exception."""
        later: list[Request] = []
        for request, result in zip(call.requests, results, strict=True):
            if isinstance(result, RetryLater):
                later.append(request)
            else:
                self.answers.append(Answer(request.position, result, seconds / len(results)))
        if not all(isinstance(result, BaseException) for result in results):
            self._limits.note_success()
            self._last_tries, self.refused = LAST_TRIES, 0
        if later:
            pauses = (result for result in results if isinstance(result, RetryLater))
            self._postpone(replace(call, requests=later), max(pauses, key=lambda p: p.seconds))

    def raised(self, call: Call, error: BaseException, seconds: float) -> None:
        if isinstance(error, RetryLater):
            self._postpone(call, error)
        elif len(call.requests) > 1:
            self._halve(call.requests, error)
        else:
            self.answers.append(Answer(call.requests[0].position, error, seconds))
            if self._batched:
                self._limits.note_failure()

    def _halve(self, requests: list[Request], error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "A batch of %d failed, so its items are tried in smaller ones: %s"
            self._logger.warning(message, len(requests), headline(error))
        # Bad items are often neighbours, and one after another they would look like an outage.
        requests, middle = random.sample(requests, len(requests)), len(requests) // 2
        self._halves += [Call(requests[:middle], error), Call(requests[middle:], error)]
        if self._in_outage:
            self._fail_halves(keeping=(self._limits.slots + BATCHES_KEPT) * self._size)

    def _fail_halves(self, keeping: int) -> None:
        waiting = sum(len(half.requests) for half in self._halves)
        while waiting > keeping:
            half = self._halves.popleft()
            waiting -= len(half.requests)
            self.answers += [Answer(request.position, half.error) for request in half.requests]

    def _postpone(self, call: Call, pause: RetryLater) -> None:
        if error := call.waits.refusal(pause):
            self.refused += 1
            self.answers += [Answer(request.position, error) for request in call.requests]
        else:
            self._put_off.append(call)
            self._limits.pause(call.waits.seconds)
