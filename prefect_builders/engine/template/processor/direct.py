"""The processor for a function that is called for one item after another."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from prefect_builders.calls.event_loop import wait_for
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.waits import REFUSED_TO_GIVE_UP, Waits
from prefect_builders.copies import copy_result
from prefect_builders.engine.template.messages import ItemFailure, ItemResult
from prefect_builders.engine.template.processor.processor import Processor
from prefect_builders.engine.template.processor.route import Route, Task
from prefect_builders.engine.template.reader import PlacedItem
from prefect_builders.errors import RetryLater, StoreError
from prefect_builders.throttling import pause_asked_by
from prefect_builders.workers.current_item import CurrentItem

PAUSE_CHECK_SECONDS = 0.25
"""How often to ask whether another worker has paused the run."""


class DirectProcessor(Processor):
    """Calls the function in this thread, with the item itself and not a copy.

    `read` gives the items at some positions afresh, for a call that has to be repeated.
    `around` is given an item's position, and returns a context in which to make its call.
    """

    def __init__(
        self,
        route: Route,
        limits: Limits,
        current_item: CurrentItem,
        read: Callable[[Sequence[int]], Iterator[PlacedItem]],
        around: Callable[[Sequence[int]], AbstractContextManager[object]] | None = None,
    ) -> None:
        super().__init__()
        self._route = route
        self._limits = limits
        self._current_item = current_item
        self._read = read
        self._around = around
        self._next_pause_check = 0.0
        self._refused_in_a_row = 0

    def process(self, items: Iterator[PlacedItem]) -> Generator[ItemResult]:
        return self._process(items, waits=None)

    def _process(self, items: Iterator[PlacedItem], waits: Waits | None) -> Generator[ItemResult]:
        """Call the function for each item, and yield the results.

        `waits` holds the earlier pauses of an item whose call is being repeated.
        """
        # A light function takes less time than this loop, so the loop calls few methods.
        route = self._route
        call = route.function.call
        current_item = self._current_item
        around = self._around
        now = time.monotonic()
        for task in map(route.start, items):
            if self._is_stopped:
                return
            if not isinstance(task, Task):
                yield task
                continue
            if now >= self._next_pause_check:
                self._wait_out_pause()
            started = current_item.begin(task.position)
            try:
                if around:
                    with around([task.position]):
                        returned = _completed(call(task.item, **task.answers))
                else:
                    returned = call(task.item, **task.answers)
                    if type(returned) is not dict:
                        returned = _completed(returned)
            except (Exception, SystemExit) as error:  # noqa: BLE001
                returned = pause_asked_by(error) or error
            now = time.monotonic()
            if isinstance(returned, RetryLater):
                current_item.end()
                yield from self._put_off(task, returned, waits or Waits())
            else:
                # `finish` may run the user's `expires` or validator, so the timeout covers it too.
                result = route.finish(task, returned, now - started)
                current_item.end()
                self._refused_in_a_row = 0
                yield result

    def _put_off(self, task: Task, pause: RetryLater, waits: Waits) -> Iterator[ItemResult]:
        """Pause all workers, and then read the item again, as the call may have altered it."""
        if error := waits.refusal(pause):
            self._refused_in_a_row += 1
            if self._refused_in_a_row >= REFUSED_TO_GIVE_UP:
                self.has_given_up = True
                self.stop()
            yield self._route.fail(task, ItemFailure.raised(error))
        else:
            self._limits.pause(waits.seconds)
            self._next_pause_check = 0.0
            yield from self._process(self._read([task.position]), waits)

    def _wait_out_pause(self) -> None:
        with suppress(StoreError):  # The next write meets the same error, and is retried.
            self._limits.wait_out_pause()
        self._next_pause_check = time.monotonic() + PAUSE_CHECK_SECONDS


def _completed(returned: Any) -> Any:
    """Run an awaitable or a generator to its end, since that work is part of the call."""
    returned = wait_for(returned)
    return copy_result(returned) if isinstance(returned, Iterator) else returned
