"""Store objects that several nodes share, although each builder closes its stores as it ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect_builders.dataflow.node import Node
from prefect_builders.dataflow.store_order import inner_stores
from prefect_builders.stores import as_store
from prefect_builders.stores.keep_open import can_keep_open, keep_open


class SharedStores:
    """The stores of a graph's nodes, managed so that no node closes one that another is using.

    Our own stores stay open until the last node that is using them ends. Any other store closes
    whenever it is told to, so the nodes that share one take turns.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._stores = {node.node_id: _by_id([*node._reads(), *node._writes()]) for node in nodes}
        self._users = Counter(key for stores in self._stores.values() for key in stores)

    def must_take_turns(self, one: str, other: str) -> bool:
        """Say whether the nodes with these ids cannot run side by side."""
        shared = self._stores[one].keys() & self._stores[other].keys()
        return not all(can_keep_open(self._stores[one][key]) for key in shared)

    @contextmanager
    def used_by(self, node: Node) -> Iterator[None]:
        """Close the node's stores afterwards, unless a node beside it is still using them."""
        with ExitStack() as stack:
            for key, store in self._stores[node.node_id].items():
                if self._users[key] > 1 and can_keep_open(store):
                    stack.enter_context(keep_open(store))
                else:
                    stack.callback(as_store(store).close)
            yield


def _by_id(stores: Iterable[Any]) -> dict[int, Any]:
    """Map the `id` of each store, and of each store inside one, to the store."""
    found: dict[int, Any] = {}
    for store in stores:
        found |= _by_id(inner_stores(store)) | {id(store): store}
    return found
