"""Letting builders that must not run side by side take turns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

IDLE_TURN_SECONDS = 1.0
LOOK_SECONDS = 0.02


class Turns:
    """A queue of builders, served in order of arrival so that a busy one cannot shut others out.

    `conflict` takes two builders' names, and says whether they must not run at the same time.
    """

    def __init__(self, conflict: Callable[[str, str], bool]) -> None:
        self._conflict = conflict
        self._queue: list[str] = []
        self._changed = threading.Condition()

    @contextmanager
    def taken_by(self, name: str) -> Iterator[None]:
        """Wait until no conflicting builder is ahead, and hold the turn during the block."""

        def is_next() -> bool:
            ahead = self._queue[: self._queue.index(name)]
            return not any(self._conflict(name, other) for other in ahead)

        with self._changed:
            self._queue.append(name)
            self._changed.wait_for(is_next)
        try:
            yield
        finally:
            with self._changed:
                self._queue.remove(name)
                self._changed.notify_all()


class IdleTurns:
    """Lets one idle builder at a time ask its stores, so that all of them need one connection.

    A turn lapses after `IDLE_TURN_SECONDS`, so a builder that finds work holds up no other.
    """

    def __init__(self) -> None:
        self._holder: object = None
        self._lapses_at = 0.0
        self._released = threading.Condition()

    @contextmanager
    def taken(self, unless: Callable[[], bool]) -> Iterator[None]:
        """Hold the turn during the block. Once `unless` returns True, go ahead without it."""
        me = object()
        with self._released:
            while not unless():
                if self._holder is None or time.monotonic() > self._lapses_at:
                    self._holder = me
                    self._lapses_at = time.monotonic() + IDLE_TURN_SECONDS
                    break
                self._released.wait(LOOK_SECONDS)
        try:
            yield
        finally:
            with self._released:
                if self._holder is me:
                    self._holder = None
                    self._released.notify()
