"""A way to stop work in other threads, which signals do not reach.

Python raises Ctrl-C only in the main thread. So each other thread adds a way to stop its work, such
as `pool.close`, and the main thread calls `stop`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class Stopper:
    """Collects actions that stop work. An action that is added after `stop` is run at once."""

    def __init__(self) -> None:
        self.stopped = False
        self._actions: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def add(self, action: Callable[[], None]) -> None:
        with self._lock:
            if not self.stopped:
                self._actions.append(action)
                return
        action()

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
        for action in self._actions:
            action()
