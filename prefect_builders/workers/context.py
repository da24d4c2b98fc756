"""What a function sees when it runs on a worker."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from prefect_builders.workers.current_item import CurrentItem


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
        self._connected = connected

    @cached_property
    def payload(self) -> Any:
        """One copy of the pool's object, kept for the life of the worker."""
        return self.unpack()

    def connected_payload(self) -> Any:
        """`payload`, after its `connect()` if it is a new copy."""
        if not self._connected:
            self.payload.connect()
            self._connected = True
        return self.payload
