"""Pinning writes to one collection, so that they fail once another has taken its name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Pin(NamedTuple):
    """A collection's address, and the id that its database has for the collection there.

    The address names the database too, so that a namesake in another one is not pinned.
    """

    address: str
    collection_id: Any


_current: ContextVar[Pin | None] = ContextVar("pin", default=None)


@contextmanager
def pinned(pin: Pin | None) -> Iterator[None]:
    """Pin the block's writes. One that would reach another collection raises `StoreUnavailable`."""
    token = _current.set(pin)
    try:
        yield
    finally:
        _current.reset(token)


def pinned_id(address: str) -> Any:
    """Return the id that the collection at this address must have, or None if any will do."""
    pin = _current.get()
    return pin.collection_id if pin and pin.address == address else None
