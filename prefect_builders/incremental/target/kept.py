"""Giving documents a new mark without building them again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import NewMark, Target
from prefect_builders.incremental.target.new_marks import MarkChange, NewMarks
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import Document, order_key

KEPT_RUN = "kept"


def keep(
    records: Records,
    expected: Sequence[Expected],
    tag: Tag,
    by_content: bool,
    saves_link_lists: bool,
) -> bool:
    """Mark documents as the present code's: maggma's, or those that `keep_results` accepts.

    It also renews marks of an older format, and links to looked-up documents with new `_id`s.

    One whose source has changed since the plan was made is left for the next run to build,
    and the answer is then False.
    """
    compared = "read" if by_content else "rev"
    planned = {order_key(key): revision for key, revision, _ in expected}
    found = records.lineage.read([(key, hint) for key, _, hint in expected])
    stamps = {order_key(key): stamp for key, stamp, _, _ in found}
    if saves_link_lists:
        records.target.link_lists.save(stamps.values())
    common = marks.new_mark(tag._replace(run=KEPT_RUN), records.definition.version)

    def digest(document: Document) -> str:
        return marks.content_digest(records.target.store.as_stored(document))

    def new_mark(key: Any, document: Document) -> Document | None:
        stamp = stamps.get(order_key(key))
        old = dict(document.get(marks.FIELD, {}))
        if not stamp or stamp[compared] != planned[order_key(key)]:
            return None
        known = compared if compared in old else "rev"
        if old and not marks.same_revision(stamp[known], old.get(known)):
            return None
        # Builders downstream know the document by this, so it stays, even if it is an old tag.
        result = marks.result_of(document) or digest(document)
        mark = old | common | stamp | {"out": result}
        if "read" in old and not marks.same_revision(stamp["read"], old["read"]):
            mark["read"] = old["read"]  # or an edit since the plan could go unseen
        if ":" in result:
            mark["kept"] = digest(document)
        return mark

    keys = [key for key, _, _ in expected]
    if records.lasting:
        with suppress(StoreConfigurationError):  # The login may not write the stores beside it.
            keys = _mark_beside(records.target, keys, new_mark)
    records.target.rewrite_marks(keys, new_mark)
    return all(stamps.get(key, {}).get(compared) == revision for key, revision in planned.items())


def _mark_beside(target: Target, keys: list[Any], new_mark: NewMark) -> list[Any]:
    """Store new marks beside the documents that allow it. Return the keys of the other items."""
    found = list(target.documents(keys, [marks.FIELD]))
    own_marks = [document.get(marks.FIELD, {}) for _, document in found]
    changes = defaultdict[Any, list[MarkChange]](list)
    to_write = set()
    for own, (key, document) in zip(own_marks, target.renewals.applied(found), strict=True):
        # Without a digest in `out`, the new mark is made from the whole document.
        has_digest = "out" in own and "kept" not in own
        mark = new_mark(key, document) if has_digest else None
        if mark and marks.can_stand_for(own, mark):
            change = MarkChange(target.key_of(document), own["tag"], document[marks.FIELD], mark)
            changes[order_key(key)].append(change)
        elif mark or not has_digest:
            to_write.add(order_key(key))
    new_marks = NewMarks(target)
    for key in keys:
        if order_key(key) in changes and order_key(key) not in to_write:
            new_marks.add_item(key, changes[order_key(key)])
    new_marks.save()
    return [key for key in keys if order_key(key) in to_write]


def inherit(target: Target, owner: str) -> None:
    """Make a replaced builder's documents this one's. They stay as stale as they were."""

    def new_mark(key: Any, document: Document) -> Document | None:
        if marks.owner_of(document) != owner:
            return None
        tag = marks.parse_tag(marks.tag_of(document))._replace(owner=target.owner)
        mark: Document = document[marks.FIELD]
        return mark | {"tag": str(tag)}

    for keys in pages(target.items_of(owner)):
        target.rewrite_marks(keys, new_mark)
