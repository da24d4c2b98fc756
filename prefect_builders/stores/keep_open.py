"""Keeping a store open for several users, each of whom closes it when done."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# How many blocks keep each store open, by its `id`. If the count were an attribute of the store,
# a copy or a pickle would take it along.
_users = Counter[int]()
_lock = threading.RLock()


def can_keep_open(store: Any) -> bool:
    """Return whether the store's `close` is ours, which never cuts off a `keep_open` block."""
    return bool(type(store).close.__module__.startswith(f"{__package__}."))


def is_kept_open(store: Any) -> bool:
    """Return whether a `keep_open` block is using the store."""
    return id(store) in _users


@contextmanager
def keep_open(store: Any) -> Iterator[None]:
    """Keep the store usable throughout the block. The last such block to end closes it."""
    with _lock:
        _users[id(store)] += 1
    try:
        yield
    finally:
        with _lock:
            _users[id(store)] -= 1
            if not _users[id(store)]:
                del _users[id(store)]
                store.close()
