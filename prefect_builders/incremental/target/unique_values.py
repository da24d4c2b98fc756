"""A value under one of the target's own unique indexes, passing from one document to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.target.flat import ORIGIN
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy, move_out
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, from_bson
from prefect_builders.stores.documents.values import among, both, get_path, order_key

DUPLICATE_ADVICE = (
    ". If a marked orphan has that value, leave out delete_orphans=False. If two documents have "
    "swapped their values, delete one of them from the target."
)


def remove_blocking_leftovers(
    target: Target,
    lineage: Lineage,
    refused: Sequence[tuple[Encoded, Duplicate]],
    policy: OrphanPolicy,
) -> tuple[int, int]:
    """Remove now those of the values' holders that the end of the run would remove.

    Returns how many were removed, and how many of those were moved to `<target>._removed`.
    """
    item_key, holders = target.store.key if target.keyed_by_item else ORIGIN, []
    for row, duplicate in refused:
        document = from_bson(row.data)
        same = (among(field, _members(get_path(document, field))) for field in duplicate.fields)
        found = target.store.query(both(marks.owned_by(target.owner), *same), [item_key])
        holders += [get_path(holder, item_key) for holder in found]
    if not (absent := lineage.absent(holders) if holders else []):
        return 0, 0
    doomed = absent if policy is OrphanPolicy.DELETE else lineage.superseded(absent, target.store)
    target.delete(doomed)
    if policy is not OrphanPolicy.MOVE:
        return len(doomed), 0
    deleted = set(map(order_key, doomed))
    orphans = [key for key in absent if order_key(key) not in deleted]
    move_out(target, orphans)
    return len(absent), len(orphans)


def _members(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
