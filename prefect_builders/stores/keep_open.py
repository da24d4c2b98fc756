"""Keeping a store open for several users, each of whom closes it when done."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# By `id`, and not on the store, where a copy or a pickle would take the count along.
_users = Counter[int]()
_lock = threading.RLock()


def can_keep_open(store: Any) -> bool:
    """Whether its `close` is ours, which either waits for `keep_open` or cuts no reader off."""
    return bool(type(store).close.__module__.startswith(f"{__package__}."))


def is_kept_open(store: Any) -> bool:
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
