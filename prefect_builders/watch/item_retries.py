"""When each failed item of a template is tried again. Times are those of `time.monotonic`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from prefect_builders.stores.documents.values import order_key
from prefect_builders.watch.pace import LEAST_DELAY

LONGEST_WAIT = 300.0
RETRY_SHARE = 0.1
"""The most of the time that is spent on an item that fails slowly."""
SLACK = 0.1
"""The share of its wait by which an item may be late, so that many can share a round."""
MOST_ITEMS = 50_000
OTHERS = object()
"""Stands for all the items beyond `MOST_ITEMS`, which share one wait."""


class Wait(NamedTuple):
    """How long a failed item waits between two tries, and when the next one is due.

    `cost` is the length of the shortest round in which the item failed, in seconds.
    """

    delay: float
    due: float
    cost: float


class ItemRetries:
    """Keeps a wait for each failed item, which doubles whenever the item fails again.

    A round calls `begin`, its planner calls `is_due` for every failed item, and `end` follows. An
    item that the planner does not ask about has healed or was edited, and its wait is forgotten.

    Attributes
    ----------
    next_round : float
        When a round has to begin, so that no item is tried much later than it is due.
    """

    def __init__(self, first_delay: float) -> None:
        self._first_delay = max(first_delay, LEAST_DELAY)
        self._longest_delay = max(first_delay, LONGEST_WAIT)
        self._waits: dict[Any, Wait] = {}
        self._asked: dict[Any, Wait] = {}  # the waits of the items in the present round
        # Items that failed before the watch began are due at once.
        self._wait_of_new_failures = Wait(self._first_delay, due=0.0, cost=math.inf)
        self._round_began = 0.0
        self.next_round = math.inf

    def begin(self, now: float) -> None:
        """Note that a round has begun."""
        self._round_began = now
        self._asked = {}

    def is_due(self, key: Any) -> bool:
        """Return whether the present round should try this failed item again."""
        item = order_key(key)
        if item not in self._waits and max(len(self._asked), len(self._waits)) >= MOST_ITEMS:
            item = OTHERS
        wait = self._waits.get(item, self._wait_of_new_failures)
        self._asked[item] = wait
        return wait.due <= self._round_began

    def end(self, now: float, any_failed: bool) -> None:
        """Note that the round has ended, and lengthen the waits of the items that it tried.

        Which of them failed again is known only when the next round plans.
        """
        seconds = now - self._round_began
        # Many items share one wait, so each distinct wait is worked out once.
        next_waits = {wait: self._next(wait, now, seconds) for wait in set(self._asked.values())}
        self._waits = {item: next_waits[wait] for item, wait in self._asked.items()}
        self._asked = {}
        self._wait_of_new_failures = Wait(self._first_delay, now + self._first_delay, seconds)

        deadlines = [wait.due + SLACK * wait.delay for wait in next_waits.values()]
        if any_failed:
            deadlines.append(self._wait_of_new_failures.due)
        self.next_round = min(deadlines, default=math.inf)

    def _next(self, wait: Wait, now: float, round_seconds: float) -> Wait:
        if wait.due > self._round_began:  # the item was not tried
            return wait
        delay = min(2 * wait.delay, self._longest_delay)
        cost = min(wait.cost, round_seconds)
        pause = min(max(delay, cost / RETRY_SHARE), self._longest_delay)
        return Wait(delay, now + pause, cost)
