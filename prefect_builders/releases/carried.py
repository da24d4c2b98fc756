"""Carrying over the live documents that no builder wrote, so that a swap loses none."""

from __future__ import annotations

from collections.abc import Iterable

from prefect_builders.incremental import marks
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, order_key

# The links are asked for because they have an index of their own.
_UNMARKED: Document = {marks.LINKS: None, marks.TAG: None}
_BY_HAND: Document = _UNMARKED | {"_bt": None}
"""The unmarked documents but for maggma's results, which a run adopts or removes."""


def mirror_unmarked(live: Store, incoming: Store) -> None:
    """Make the documents that no builder wrote the same in `incoming` as they are in `live`."""
    held = (document.get("_id") for document in incoming.query(_BY_HAND, ["_id"]))
    for ids in pages(held):
        remaining = {order_key(each["_id"]) for each in live.by_id(ids, _BY_HAND, ["_id"])}
        if deleted := [each for each in ids if order_key(each) not in remaining]:
            incoming.remove_docs(among("_id", deleted))
    carry_unmarked(live, incoming, _BY_HAND)


def carry_unmarked(live: Store, incoming: Store, criteria: Document = _UNMARKED) -> None:
    """Copy the documents that no builder wrote, unless `incoming` has a result in their place."""
    for page in pages(live.query(criteria)):
        ids = [document["_id"] for document in page]
        copies = {order_key(each["_id"]): each for each in incoming.by_id(ids, criteria)}
        changed = [each for each in page if copies.get(order_key(each["_id"])) != each]
        if outdated := [each["_id"] for each in changed if order_key(each["_id"]) in copies]:
            incoming.remove_docs(among("_id", outdated))
        insert_missing(incoming, changed)


def insert_missing(store: Store, documents: Iterable[Document]) -> None:
    """Insert those documents whose keys the store lacks. They are not validated again."""
    for page in pages(documents):
        keys = [get_path(document, store.key) for document in page]
        found = store.fetch([key for key in keys if key is not None], None, [store.key])
        present = {order_key(get_path(document, store.key)) for document, _ in found}
        rows = [
            Encoded(key, to_bson(document, codec=store.codec))
            for key, document in zip(keys, page, strict=True)
            if order_key(key) not in present
        ]
        store.put(rows, new=True)
