"""What a function sees when it runs on a worker."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

from prefect_builders import withholding
from prefect_builders.workers.current_item import CurrentItem

Connection = Callable[[Any], AbstractContextManager[None]]


class WorkerContext:
    """The first argument of every function that a worker calls.

    Attributes
    ----------
    unpack : callable
        Makes the object that the pool was given. A worker process gets a new copy each time.
    notify : callable
        Sends a note to the supervisor while the call goes on.
    current_item : CurrentItem
        Announces each item, so that a timeout or a crash is charged to the right one.
    job : Any
        Work in progress that the next call picks up.
    at_exit : ExitStack
        What to close when the worker process exits.
    """

    def __init__(
        self,
        unpack: Callable[[], Any],
        notify: Callable[[Any], None],
        current_item: CurrentItem,
        connected: bool = False,
    ) -> None:
        self.unpack = unpack
        self.notify = notify
        self.current_item = current_item
        self.job: Any = None
        self.at_exit = ExitStack()
        self._connected = connected

    @cached_property
    def payload(self) -> Any:
        """One copy of the pool's object, kept for the life of the worker."""
        payload = self.unpack()
        withholding.note_builder(payload)
        return payload

    def connected_payload(self, connected: Connection | None = None) -> Any:
        """Return `payload`, after calling its `connect()` if this worker has not done so yet.

        With `connected`, the block `connected(payload)` is entered instead, until the worker exits.
        """
        if not self._connected:
            if connected:
                self.at_exit.enter_context(connected(self.payload))
            else:
                self.payload.connect()
            self._connected = True
        return self.payload
