"""A value under one of the target's own unique indexes, passing from one document to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.streams import same_key
from prefect_builders.incremental.target.flat import ORIGIN
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy, move_out
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, from_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key

DUPLICATE_ADVICE = (
    ". If a marked orphan has that value, leave out delete_orphans=False. If two documents have "
    "swapped their values, delete one of them from the target."
)


class Room(NamedTuple):
    """Whether any document was removed, how many items were, and how many of those were moved."""

    was_made: bool
    removed: int
    moved: int


def remove_blocking_leftovers(
    target: Target,
    lineage: Lineage,
    refused: Sequence[tuple[Encoded, Duplicate]],
    policy: OrphanPolicy,
) -> Room:
    """Remove now those of the values' holders that would be removed later in the run."""
    holders: list[Any] = []
    # A key that differs only under a collation, as "Bob" and "bob" may, is the same to the target.
    # So the old document has to go even if the builder keeps its orphans.
    replaced: set[Any] = set()
    former_outputs: list[Any] = []
    for row, duplicate in refused:
        document = from_bson(row.data, target.store.codec)
        for holder in _holders(target, document, duplicate.fields):
            item = target.item_of(holder)
            if not same_key(item, target.item_of(document)):
                holders.append(item)
                if duplicate.fields == [target.store.key]:
                    replaced.add(order_key(item))
            elif not target.keyed_by_item and marks.tag_of(holder) != marks.tag_of(document):
                former_outputs.append(target.key_of(holder))
    target.store.delete(former_outputs)

    absent = lineage.absent(holders) if holders else []
    superseded = set(map(order_key, lineage.superseded(absent, target.store)))
    doomed = []
    orphans = []
    for key in absent:
        if policy is OrphanPolicy.DELETE or order_key(key) in superseded:
            doomed.append(key)
        elif policy is OrphanPolicy.MOVE:
            orphans.append(key)
        elif order_key(key) in replaced:
            doomed.append(key)
    target.delete(doomed)
    move_out(target, orphans)
    return Room(bool(former_outputs or doomed or orphans), len(doomed) + len(orphans), len(orphans))


def _holders(target: Target, document: Document, fields: Sequence[str]) -> Iterator[Document]:
    """Return the builder's documents that have this document's values in the fields."""
    same = (among(field, _members(get_path(document, field))) for field in fields)
    criteria = both(marks.owned_by(target.owner), *same)
    return target.store.query(criteria, [target.store.key, ORIGIN, marks.TAG])


def _members(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
