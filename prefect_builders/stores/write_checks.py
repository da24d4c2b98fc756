"""Repeating the check that has allowed a write, for a sink, which cannot be pinned."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_builders.stores.base import Store

WriteCheck = Callable[[Store], object]
"""A function that is given a sink's state, and raises if the sink must not be written."""

_check: ContextVar[WriteCheck | None] = ContextVar("check", default=None)


@contextmanager
def allowed_by(check: WriteCheck) -> Iterator[None]:
    """Name the check that has allowed the block's writes."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def repeat_check(state: Store) -> None:
    """Raise if the present block may no longer write to the sink that has this state."""
    if check := _check.get():
        check(state)
