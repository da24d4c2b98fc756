"""A builder's documents that a clean build would not make, and what becomes of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.incremental.target.orphans import OrphanPolicy, move_out, no_place_for_orphans
from prefect_builders.stores.documents.values import Document, order_key

ALWAYS_REMOVABLE = 100
IF_MEANT = "If this is meant, run with --allow-deletes (allow_deletes=True)."


class Fate(Enum):
    """What a run does with one leftover item."""

    DELETE = auto()
    MOVE = auto()
    DISCARD = auto()
    """It is only a failure record, so deleting it loses nothing."""
    FORGET = auto()
    """It has no document in the target, so only its placeholder is deleted."""
    MARK = auto()
    ARCHIVE = auto()
    LEAVE = auto()


def sort_leftovers(
    records: Records, keys: Sequence[Any], also_ours: Container[str] = (), holding: bool = False
) -> Iterator[tuple[Any, Reason, Fate]]:
    """Decide what to do with each of these absent keys, if its documents are still the builder's.

    While `holding`, whatever would leave the target is only marked, so that checks can run first.
    """
    target = records.target
    policy = records.definition.orphan_policy
    superseded = set(map(order_key, records.lineage.superseded(keys, target.store)))
    for key, states in _own_states(target, keys, also_ours):
        reason = Reason.SUPERSEDED if order_key(key) in superseded else Reason.ORPHAN
        yield key, reason, _fate(policy, reason, states, holding)


def _own_states(
    target: Target, keys: Sequence[Any], also_ours: Container[str]
) -> Iterable[tuple[Any, set[State]]]:
    """Return each key with the states of its documents. One without a mark counts as built."""
    found: dict[Any, tuple[Any, set[State]]] = {}
    for key, document in target.documents(keys, [marks.TAG, marks.OUTPUTS]):
        text = marks.tag_of(document)
        tag = marks.parse_tag(text) if text else None
        if tag is None or tag.owner == target.owner or tag.owner in also_ours:
            _, states = found.setdefault(order_key(key), (key, set()))
            if not marks.is_placeholder(document):
                states.add(tag.state if tag else State.OK)
    return found.values()


def _fate(policy: OrphanPolicy, reason: Reason, states: set[State], holding: bool) -> Fate:
    if not states:
        return Fate.FORGET
    if states == {State.FAILED}:
        return Fate.DISCARD
    if policy is OrphanPolicy.ARCHIVE:
        if reason is Reason.SUPERSEDED:
            return Fate.DELETE
        return Fate.LEAVE if states == {State.ARCHIVED} else Fate.ARCHIVE
    if not holding:
        if reason is Reason.SUPERSEDED or policy is OrphanPolicy.DELETE:
            return Fate.DELETE
        if policy is OrphanPolicy.MOVE:
            return Fate.MOVE
    return Fate.LEAVE if states == {State.ORPHAN} else Fate.MARK


def settle_leftovers(
    records: Records, keys: Sequence[Any], tag: Tag, holding: bool = False
) -> Counter[Fate]:
    """Remove or mark these items, which a clean build would not make."""
    target = records.target
    by_fate = defaultdict[Fate, list[Any]](list)
    for key, _, fate in sort_leftovers(records, keys, holding=holding):
        by_fate[fate].append(key)
    if by_fate[Fate.MOVE] and not records.lasting:
        raise no_place_for_orphans(target)

    def new_mark(key: Any, document: Document) -> Document:
        text = marks.tag_of(document)
        old = marks.parse_tag(text) if text else tag._replace(fingerprint="maggma")
        mark = {n: v for n, v in document.get(marks.FIELD, {}).items() if n != "orphaned"}
        mark |= records.lineage.leftover_stamp(document)
        new = old._replace(attempt=tag.attempt)  # by which the run knows the write for its own
        if records.definition.archive:
            return mark | {"tag": str(new._replace(state=State.ARCHIVED))}
        return mark | {"tag": str(new._replace(state=State.ORPHAN)), "orphaned": datetime.now(UTC)}

    move_out(target, by_fate[Fate.MOVE])
    target.delete(by_fate[Fate.DELETE] + by_fate[Fate.DISCARD] + by_fate[Fate.FORGET])
    target.rewrite_marks(by_fate[Fate.MARK] + by_fate[Fate.ARCHIVE], new_mark)
    return Counter({fate: len(some) for fate, some in by_fate.items()})


def too_many_removals(records: Records, findings: Findings, gone: int = 0) -> str:
    """Say why a run must not remove so much, if that is so. `gone` items vanished while it ran."""
    builder = records.definition
    name = records.manifest.given_name
    counts = findings.counts
    removals = findings.removals + gone * (not builder.archive)
    documents = findings.items + findings.removals - (0 if gone else counts[Reason.NEW])
    if records.by_content and documents and (empty := _new_and_empty_source(records)):
        return f"{name} has a new source, {empty}, and it is empty. Check its name. {IF_MEANT}"
    if removals <= ALWAYS_REMOVABLE or removals <= builder.max_delete * documents:
        return ""
    return (
        f"{name} would delete or orphan {removals:,} of its {documents:,} items, which is "
        f"more than max_delete={builder.max_delete:g} allows. Check that the source is whole. "
        + IF_MEANT
    )


def _new_and_empty_source(records: Records) -> str:
    stores = (source.store for source in records.lineage.sources)
    new = (store for store in stores if store.identity not in records.before.sources)
    return next((store.name for store in new if not store.query_one(properties=[store.key])), "")
