"""Pinning writes to one collection, so that they fail once another has taken its name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from prefect_builders.stores.base import Store

Check = Callable[["Store"], object]
"""A function that is given a sink's state, and raises if the sink must not be written."""


class Pin(NamedTuple):
    """A collection's address, and the id that its database has for the collection there.

    The address names the database too, so that a namesake in another one is not pinned.
    """

    address: str
    collection_id: Any


_current: ContextVar[Pin | None] = ContextVar("pin", default=None)
_check: ContextVar[Check | None] = ContextVar("check", default=None)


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


@contextmanager
def allowed_by(check: Check) -> Iterator[None]:
    """Name the check that has allowed the block's writes, for a target that cannot be pinned."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def repeat_check(state: Store) -> None:
    """Raise if the present block may no longer write to the sink that has this state."""
    if check := _check.get():
        check(state)
