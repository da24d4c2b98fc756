"""A builder's documents that a clean build would not make, and what becomes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.records import Records
from prefect_builders.stores.documents.values import Document, order_key

ALWAYS_REMOVABLE = 100


class Fate(Enum):
    DELETE = auto()
    DISCARD = auto()
    """It is only a failure record, so deleting it loses nothing."""
    MARK = auto()
    ARCHIVE = auto()
    LEAVE = auto()


def sort_leftovers(
    records: Records,
    keys: Sequence[Any],
    deleting: bool,
    also_ours: Container[str] = (),
    holding: bool = False,
) -> Iterator[tuple[Any, Reason, Fate]]:
    """What to do with each of these absent keys, if its document is still the builder's.

    While `holding`, superseded documents are marked like orphans, and not deleted.
    """
    target, archive = records.target, records.builder.archive
    superseded = set(map(order_key, records.lineage.superseded(keys, target.store)))
    for key, text in target.tags(keys):
        tag = marks.parse_tag(text) if text else None
        if tag and tag.owner != target.owner and tag.owner not in also_ours:
            continue
        state = tag.state if tag else State.OK
        reason = Reason.SUPERSEDED if order_key(key) in superseded else Reason.ORPHAN
        if state is State.FAILED:
            yield key, reason, Fate.DISCARD
        elif deleting or (reason is Reason.SUPERSEDED and (archive or not holding)):
            yield key, reason, Fate.DELETE
        elif state is (State.ARCHIVED if archive else State.ORPHAN):
            yield key, reason, Fate.LEAVE
        else:
            yield key, reason, Fate.ARCHIVE if archive else Fate.MARK


def settle_leftovers(
    records: Records, keys: Sequence[Any], deleting: bool, tag: Tag, holding: bool = False
) -> Counter[Fate]:
    """Delete or mark them. Each is checked again first: its source may have come back."""
    fates = list(sort_leftovers(records, records.lineage.absent(keys), deleting, holding=holding))
    records.target.delete([key for key, _, fate in fates if fate in (Fate.DELETE, Fate.DISCARD)])

    def new_mark(key: Any, document: Document) -> Document:
        text = marks.tag_of(document)
        old = marks.parse_tag(text) if text else tag._replace(fingerprint="maggma")
        mark = {n: v for n, v in document.get(marks.FIELD, {}).items() if n != "orphaned"}
        mark |= records.lineage.leftover_stamp(document)
        new = old._replace(attempt=tag.attempt)  # by which the run knows the write for its own
        if records.builder.archive:
            return mark | {"tag": str(new._replace(state=State.ARCHIVED))}
        return mark | {"tag": str(new._replace(state=State.ORPHAN)), "orphaned": datetime.now(UTC)}

    changing = [key for key, _, fate in fates if fate in (Fate.MARK, Fate.ARCHIVE)]
    records.target.rewrite_marks(changing, new_mark)
    return Counter(fate for _, _, fate in fates)


def too_many_removals(records: Records, findings: Findings, gone: int = 0) -> str:
    """Why a run must not remove so much, if that is so. `gone` items vanished while it ran."""
    builder, name, counts = records.builder, records.manifest.given_name, findings.counts
    removals = findings.removals + gone * (not builder.archive)
    documents = findings.items + findings.removals - (0 if gone else counts[Reason.NEW])
    if records.by_content and documents and (empty := _new_and_empty_source(records)):
        return (
            f"{name} has a new source, {empty}, and it is empty. Check its name. "
            "If this is meant, run with --allow-deletes (allow_deletes=True)."
        )
    if removals <= ALWAYS_REMOVABLE or removals <= builder.max_delete * documents:
        return ""
    return (
        f"{name} would delete or orphan {removals:,} of its {documents:,} items, which is "
        f"more than max_delete={builder.max_delete:g} allows. Check that the source is whole. "
        "If this is meant, run with --allow-deletes (allow_deletes=True)."
    )


def _new_and_empty_source(records: Records) -> str:
    stores = (source.store for source in records.lineage.sources)
    new = (store for store in stores if store.identity not in records.before.sources)
    return next((store.name for store in new if not store.query_one(properties=[store.key])), "")
