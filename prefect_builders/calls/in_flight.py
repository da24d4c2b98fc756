"""The calls that a worker is making, as its supervisor has to know them if the worker dies."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from prefect_builders.workers.current_item import CurrentItem


class CallBegan(NamedTuple):
    """A note to the supervisor. A call is known by its first position."""

    positions: Sequence[int]


class CallEnded(NamedTuple):
    first_position: int


class InFlight:
    """Announces each call. The oldest is the worker's current item, whose `timeout` is counting."""

    def __init__(
        self, current_item: CurrentItem, notify: Callable[[CallBegan | CallEnded], None]
    ) -> None:
        self._current_item, self._notify = current_item, notify
        self._began: dict[int, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def call(self, positions: Sequence[int]) -> Iterator[None]:
        """Any thread may use it."""
        with self._lock:
            self._notify(CallBegan(positions))
            self._began[positions[0]] = time.monotonic()
            self._show_oldest()
        try:
            yield
        finally:
            with self._lock:
                del self._began[positions[0]]
                self._show_oldest()
                self._notify(CallEnded(positions[0]))

    def _show_oldest(self) -> None:
        if oldest := next(iter(self._began.items()), None):
            self._current_item.begin(oldest[0], since=oldest[1])
        else:
            self._current_item.end()
