"""The calls that a worker is making, as its supervisor has to know them if the worker dies.

`Caller` makes each call inside `InFlight.call`. The supervisor passes the notes to `Suspects`,
which works out which item caused a crash.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from prefect_builders.workers.current_item import CurrentItem


class CallBegan(NamedTuple):
    """A note to the supervisor that the function was called with the items at these positions."""

    positions: Sequence[int]


class CallEnded(NamedTuple):
    """A note to the supervisor that a call has ended. A call is known by its first position."""

    first_position: int


class InFlight:
    """Announces each call. The oldest is the worker's current item, whose `timeout` is counting.

    `around` is given each call's positions, and returns a context in which to make the call.
    """

    def __init__(
        self,
        current_item: CurrentItem,
        notify: Callable[[CallBegan | CallEnded], None],
        around: Callable[[Sequence[int]], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._around = around
        self._current_item = current_item
        self._notify = notify
        self._began: dict[int, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def call(self, positions: Sequence[int]) -> Iterator[None]:
        """Announce a call for as long as the block lasts. Any thread may do so."""
        first = positions[0]
        with self._lock:
            self._notify(CallBegan(positions))
            self._began[first] = time.monotonic()
            self._show_oldest()
        try:
            with self._around(positions):
                yield
        finally:
            with self._lock:
                del self._began[first]
                self._show_oldest()
                self._notify(CallEnded(first))

    def _show_oldest(self) -> None:
        if self._began:
            oldest = next(iter(self._began))  # A dict keeps the order in which calls began.
            self._current_item.begin(oldest, since=self._began[oldest])
        else:
            self._current_item.end()
