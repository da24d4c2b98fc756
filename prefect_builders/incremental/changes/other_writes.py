"""Telling which changes to a target other runs made, so that they do not call for a scan.

Such a run is another of the same builder, as with two watches, or one of a builder that shares the
target. Its writes can be compared key by key, if they leave the checkpoint's counts true.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.checkpoint import Tally
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.records import Records
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Unreadable
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document


def keys_rewritten(
    records: Records, store: Store, ids: Sequence[Any], only_edits: bool, tally: Tally
) -> list[Any] | None:
    """Return the items of the changed documents, or None if only a scan shows all that happened.

    `only_edits` is as in `Changes`. A deleted document can no longer say whose it was, and one that
    was edited by hand may have had another key.
    """
    target = records.target
    if not target.keyed_by_item or store.identity != target.store.identity:
        return None
    others = {record.owner for record in records.ownership.manifests} - set(target.owners)
    # A new document of the builder's own, or an orphan that has come back, is not in the tally.
    own_are_counted = only_edits and not tally.orphans
    keys = []
    try:
        for document in store.by_id(ids):
            is_known = marks.owner_of(document) in others or (
                own_are_counted and _is_good_result(document, target.owner)
            )
            if not (is_known and marks.is_as_written(store.as_stored(document))):
                return None
            keys.append(target.item_of(document))
    except Unreadable:
        return None
    return keys if len(keys) == len(ids) else None


def _is_good_result(document: Document, owner: str) -> bool:
    if marks.owner_of(document) != owner:
        return False
    tag = marks.parse_tag(marks.tag_of(document))
    return tag.state is State.OK and bool(marks.digest_in(document[marks.FIELD]))


def handovers_of_others(records: Records) -> str:
    """Return a digest that changes when another builder begins, or ends, taking over some keys.

    Those may have been this builder's, which the documents do not show afterwards.
    """
    handovers = []
    for record in sorted(records.ownership.manifests, key=lambda record: record.owner):
        if record.took_keys and record.owner != records.target.owner:
            last_end = record.last_run.get("at")
            has_ended = bool(last_end) and to_datetime(last_end) >= to_datetime(record.took_keys)
            handovers.append([record.owner, to_datetime(record.took_keys), has_ended])
    return marks.content_digest({"": handovers}) if handovers else ""
