"""Letting all the stores of a process that have the same login use one connection.

A watch does this, since it keeps every store open. Otherwise each store has a client of its own,
which it closes when it is told to.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prefect_builders.stores.mongo.connection import Connection

IDLE_MILLISECONDS = 10_000
"""A shared client closes a socket that it has not needed for this long."""
_PLAIN = (str, bytes, int, float, bool, type(None))


@dataclass
class _ConnectionSlot:
    """The place of one login's connection. Its lock lets only one thread open that."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    connection: Connection | None = None

    def empty(self) -> None:
        connection = self.connection  # The lock may be held for a minute, while no server answers.
        self.connection = None
        if connection:
            if connection.streams:
                connection.streams.close()
            connection.let_go()


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.slots: dict[Hashable, _ConnectionSlot] = {}


_registry = _Registry()


@contextmanager
def sharing_connections() -> Iterator[None]:
    """Share the connections that any thread opens during the block.

    Afterwards, each one closes when the last store that uses it does.
    """
    with _registry.lock:
        _registry.users += 1
    try:
        yield
    finally:
        with _registry.lock:
            _registry.users -= 1
            ended = [] if _registry.users else list(_registry.slots.values())
            if not _registry.users:
                _registry.slots = {}
        for slot in ended:
            slot.empty()


def is_sharing() -> bool:
    return bool(_registry.users)


def shared_connection(arguments: object, open_new: Callable[[], Connection]) -> Connection:
    """Hold and return the connection that was made with exactly these arguments, or open it."""
    key = (os.getpid(), _exactly(arguments))  # A client does not survive a fork.
    with _registry.lock:
        slot = (
            _registry.slots.setdefault(key, _ConnectionSlot())
            if _registry.users
            else _ConnectionSlot()
        )
    with slot.lock:
        connection = slot.connection or open_new()
        connection.hold()
        slot.connection = connection
        return connection


def _exactly(value: object) -> Hashable:
    """Return a key that is equal only for equal plain data, and for the very same objects."""
    if type(value) in _PLAIN:
        return type(value), value
    if type(value) is dict:
        return dict, frozenset((name, _exactly(member)) for name, member in value.items())
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return list, tuple(map(_exactly, value))
    return _ObjectKey(value)


class _ObjectKey:
    """Stands for one object in a key, and keeps it alive so that its `id` is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ObjectKey) and other.value is self.value
