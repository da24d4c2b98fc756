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
    """`cost` is the length of the shortest round in which the item failed."""

    delay: float
    due: float
    cost: float


class ItemRetries:
    """A round calls `begin`, its planner asks `is_due` of every failed item, and `end` follows.

    So an item that it is not asked about has healed or was edited, and is forgotten.
    """

    def __init__(self, first: float) -> None:
        self._first, self._longest = max(first, LEAST_DELAY), max(first, LONGEST_WAIT)
        self._waits: dict[Any, Wait] = {}
        self._asked: dict[Any, Wait] = {}
        self._new = Wait(self._first, 0.0, math.inf)  # failures from before the watch are due
        self._began = 0.0
        self.next_round = math.inf

    def begin(self, now: float) -> None:
        self._began, self._asked = now, {}

    def is_due(self, key: Any) -> bool:
        place = order_key(key)
        if place not in self._waits and max(len(self._asked), len(self._waits)) >= MOST_ITEMS:
            place = OTHERS
        wait = self._asked[place] = self._waits.get(place, self._new)
        return wait.due <= self._began

    def end(self, now: float, any_failed: bool) -> None:
        """Which items failed in this round is known only when the next one plans."""
        seconds = now - self._began
        later = {wait: self._after(wait, now, seconds) for wait in set(self._asked.values())}
        self._waits, self._asked = {at: later[wait] for at, wait in self._asked.items()}, {}
        self._new = Wait(self._first, now + self._first, seconds)
        latest = [wait.due + SLACK * wait.delay for wait in later.values()]
        self.next_round = min([*latest, self._new.due if any_failed else math.inf])

    def _after(self, wait: Wait, now: float, seconds: float) -> Wait:
        if wait.due > self._began:
            return wait
        delay, cost = min(2 * wait.delay, self._longest), min(wait.cost, seconds)
        return Wait(delay, now + min(max(delay, cost / RETRY_SHARE), self._longest), cost)
