"""Removing the records of items that a builder no longer has.

Stores beside the target, such as the failure log, have entries for single items. `prune` and the
upkeep of the cache use this module to delete the entries of items that are gone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect_builders.incremental.records import Records
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, order_key


def gone_among(records: Records, keys: Sequence[Any]) -> set[Any]:
    """Return the `order_key` of each of these items that neither the target nor a source has."""
    built = {order_key(key) for key, _ in records.target.tags(keys)}
    unbuilt = [key for key in keys if order_key(key) not in built]
    return set(map(order_key, records.lineage.absent(unbuilt)))


def forget_gone_items(records: Records, store: Store, own: Document, item_path: str) -> int:
    """Remove from a side store the documents of items that are gone, and return their number.

    `own` selects the builder's documents, and `item_path` is where each has its item's key.
    """
    removed = 0
    for page in pages(store.scan(store.key, [item_path], own)):
        items = [get_path(document, item_path) for document in page]
        gone = gone_among(records, items)
        keys = [
            get_path(document, store.key)
            for document, item in zip(page, items, strict=True)
            if order_key(item) in gone
        ]
        if keys:
            store.delete(keys)
        removed += len(keys)
    return removed
