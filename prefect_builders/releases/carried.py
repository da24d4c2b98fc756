"""Carrying over the live documents that no builder wrote, so that a swap loses none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from prefect_builders.incremental import marks
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import column, get_path
from prefect_builders.stores.documents.values import Document, among, order_key

# The links are asked for because they have an index of their own.
_UNMARKED: Document = {marks.LINKS: None, marks.TAG: None}
_BY_HAND: Document = _UNMARKED | {"_bt": None}
"""The unmarked documents but for maggma's results, which a run adopts or removes."""


def mirror_unmarked(live: Store, staged: Store) -> None:
    """Make the documents that no builder wrote the same in `staged` as they are in `live`."""
    _remove_deleted(live, staged, _BY_HAND)
    carry_unmarked(live, staged, _BY_HAND)


def mirror_unmarked_back(live: Store, previous: Store) -> None:
    """Do the same for a previous generation. It keeps those that the release has taken over."""
    _remove_deleted(live, previous, None)
    for results in pages(results_in_the_way(live, previous)):
        previous.remove_docs(among("_id", [result["_id"] for result in results]))
    carry_unmarked(live, previous)


def results_in_the_way(live: Store, incoming: Store) -> Iterator[Document]:
    """Yield the `_id` and the key of each incoming result that has a hand-made document's key.

    A result that has the document's `_id` too was built over that document, so it is left out.
    """
    fields = ["_id", live.key, marks.TAG]
    for page in pages(live.query(_BY_HAND, fields)):
        own_ids = {order_key(document.get("_id")) for document in page}
        keys = [key for key in column(page, live.key) if key is not None]
        for found, _ in incoming.fetch(keys, None, fields):
            if marks.tag_of(found) and order_key(found.get("_id")) not in own_ids:
                yield found


def _remove_deleted(live: Store, incoming: Store, criteria: Document | None) -> None:
    """Remove each hand-made document whose `_id` is not among the live ones that match."""
    held = (document.get("_id") for document in incoming.query(_BY_HAND, ["_id"]))
    for ids in pages(held):
        remaining = {order_key(each["_id"]) for each in live.by_id(ids, criteria, ["_id"])}
        if deleted := [each for each in ids if order_key(each) not in remaining]:
            incoming.remove_docs(among("_id", deleted))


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
