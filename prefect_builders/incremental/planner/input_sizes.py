"""Noticing that an input has lost most of its documents, although the items survive that.

A look-up's collection that is being loaded again, or a half restored source of groups or of a
join, makes no orphans. The items are simply built from less, and come out blank or too small. So
the manifest records the size of each such input, and `max_delete` guards that too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.changes.followed import LOOKUP_ROLE, Followed
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE, IF_MEANT
from prefect_builders.stores.documents.values import Document, both

_NOT_AN_ORPHAN = {"_build.orphaned": None}


@dataclass(frozen=True)
class InputSize:
    """The documents in one input when they were last counted, and the changes to it since."""

    documents: int
    changes: int = 0


def guarded_inputs(lineage: Lineage, archive: bool) -> list[Followed]:
    """Return the inputs whose loss would not show as orphans. An archive may lose its source."""
    if lineage.outlives_documents and not archive:
        return list(lineage.followed())
    return [each for each in lineage.followed() if each.role.startswith(LOOKUP_ROLE)]


def count_documents(followed: Followed) -> int:
    """Count the documents of an input that the builder reads."""
    if _is_read_whole(followed) and (size := followed.store.indexed_size()) is not None:
        return size
    return followed.store.count(both(followed.query, _NOT_AN_ORPHAN))


def stated_size(followed: Followed) -> int | None:
    """Return the number of an input's documents, if its store knows that without counting."""
    return followed.store.stated_size() if _is_read_whole(followed) else None


def is_empty(followed: Followed) -> bool:
    """Return whether the builder would read no document of an input."""
    criteria = both(followed.query, _NOT_AN_ORPHAN)
    return followed.store.query_one(criteria, [followed.store.key]) is None


def _is_read_whole(followed: Followed) -> bool:
    """Return whether an input has documents, and can lose them only by their deletion.

    That is not so for an input with a query, which an edit can make a document leave. Nor is it so
    for another builder's target, where a document may be marked as an orphan.
    """
    if followed.query:
        return False
    first = followed.store.query_one(properties=[followed.store.key, marks.FIELD])
    return first is not None and marks.FIELD not in first


def recorded_sizes(stored: list[Document]) -> dict[str, InputSize]:
    """Return the sizes in a manifest, by the role of each input."""
    return {each["role"]: InputSize(each["documents"], each["changes"]) for each in stored}


def as_stored(sizes: Mapping[str, InputSize]) -> list[Document]:
    """Return the sizes as a manifest keeps them."""
    return [
        {"role": role, "documents": size.documents, "changes": size.changes}
        for role, size in sizes.items()
    ]


def measure(records: Records, reading: FeedReading) -> dict[str, InputSize]:
    """Return each guarded input's size, by the input's role.

    Counting is slow. So the recorded size is kept for as long as the change feed has reported few
    changes in proportion to that size.
    """
    recorded = recorded_sizes(records.before.sizes)
    sizes = {}
    for followed in guarded_inputs(records.lineage, records.definition.archive):
        before = recorded.get(followed.role)
        if before and not reading.scan_because:
            changes = before.changes + reading.changed.get(followed.role, 0)
            if changes * limits.COUNTED_PER_CHANGE <= before.documents:
                sizes[followed.role] = InputSize(before.documents, changes)
                continue
        sizes[followed.role] = InputSize(count_documents(followed))
    return sizes


def fewest_allowed(documents: int, share: float, items: int) -> int:
    """Return the fewest documents that an input may have, for a run that builds `items`."""
    if not items:
        return 0
    fewest = math.ceil(documents * (1 - share))
    if items <= ALWAYS_REMOVABLE:  # so a small loss also harms only a few items
        fewest = min(fewest, documents - ALWAYS_REMOVABLE)
    return max(fewest, 0)


def shrinkage(
    records: Records, before: Mapping[str, InputSize], now: Mapping[str, InputSize], items: int
) -> str:
    """Return a refusal if an input has lost too much to build `items` from, or an empty string."""
    if not before:
        return ""
    builder = records.definition
    for followed in guarded_inputs(records.lineage, builder.archive):
        if followed.role in before:
            had = before[followed.role].documents
            has = now[followed.role].documents
            if has < fewest_allowed(had, builder.max_delete, items):
                return refusal(followed, had, has, builder.max_delete)
    return ""


def refusal(followed: Followed, had: int, has: int, share: float) -> str:
    """Return the message for an input that has lost more than `share` of its documents."""
    return (
        f"{followed.store.name} has lost {had - has:,} of its {had:,} documents, which is more "
        f"than max_delete={share:g} allows, so results would be built from too little. Check that "
        f"it is whole. {IF_MEANT}"
    )
