"""Letting builders that must not run side by side take turns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
