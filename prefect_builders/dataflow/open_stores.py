"""Keeping a store open while any running node uses it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from prefect_builders.dataflow.node import Node
from prefect_builders.stores.maggma.adapter import as_store


class Holds:
    """A builder closes its stores as it ends, which would cut off another that shares one.

    That code is the user's or maggma's, so `close` is shadowed on the shared object until the
    last node that is using it ends.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        users = Counter(key for node in nodes for key in _stores_of(node))
        self._shared = {key for key, count in users.items() if count > 1}
        self._running = Counter[int]()
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, node: Node) -> Iterator[None]:
        stores = _stores_of(node)
        with self._lock:
            self._running.update(stores.keys())
            for key in stores.keys() & self._shared:
                for each in (stores[key], as_store(stores[key])):
                    vars(each)["close"] = _stay_open
        try:
            yield
        finally:
            with self._lock:
                self._running.subtract(stores.keys())
                idle = [store for key, store in stores.items() if not self._running[key]]
                for each in (*idle, *map(as_store, idle)):
                    vars(each).pop("close", None)
                for store in idle:
                    as_store(store).close()


def _stores_of(node: Node) -> dict[int, Any]:
    return {id(store): store for store in (*node._reads(), *node._writes())}


def _stay_open() -> None:
    """What `close` does while the store is held."""
