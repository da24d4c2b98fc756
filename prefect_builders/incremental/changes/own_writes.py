"""Making a run's checkpoint, with the target's positions moved past the run's own writes.

The positions from the start of the run are always safe to keep. But the next run would then take
every write since for someone else's, and scan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.checkpoint import Checkpoint, Tally
from prefect_builders.incremental.changes.feed_reading import (
    LINK_LISTS_ROLE,
    SECONDS_PER_ITEM,
    FeedReading,
    FeedStart,
)
from prefect_builders.incremental.changes.links import names_in
from prefect_builders.incremental.changes.read_feeds import (
    RENEWALS_ROLE,
    stores_with_marks,
)
from prefect_builders.incremental.encoded import digest_of, intact_outputs, mark_of
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.planner.findings import Findings, WorkFlag
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import DUPLICATED, Target
from prefect_builders.pages import pages
from prefect_builders.stores.documents.encoding import from_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, PositionLost


@dataclass(frozen=True)
class RemovableIds:
    """The target's documents that a run may delete: each one's item, by the order of its `_id`.

    A feed names a deleted document by an `_id` that can no longer be looked up.

    Attributes
    ----------
    leftovers : dict
        The documents of items that a clean build would not make.
    replaced : dict
        The outputs of a flat map's stale items, which may give other outputs now, and the renewals
        of any stale items. Also the documents and placeholders of a builder that skips items.
    link_lists : list of str, optional
        The lists that the marks of those items name. None stands for all lists.
    """

    leftovers: dict[Any, Any] = field(default_factory=dict)
    replaced: dict[Any, Any] = field(default_factory=dict)
    link_lists: list[str] | None = None


def removable_ids(target: Target, reading: FeedReading, findings: Findings) -> RemovableIds:
    """Look up the documents that a run may delete. Call it before the run's first write."""
    has_feed = any(start.is_target for start in reading.feed_starts)
    if not has_feed or _writes(findings) > limits.MOST_CHANGES or _writes_everything(findings):
        return RemovableIds()
    rebuilt = [key for key, flags, _ in findings.work if not flags & WorkFlag.NEW.value]
    leftovers = _keys_by_id(target, findings.unsettled)
    has_one_document_each = target.keyed_by_item and not target.skips.exists()
    replaced = {} if has_one_document_each else _keys_by_id(target, rebuilt)
    if any(start.role == RENEWALS_ROLE for start in reading.feed_starts):
        leftovers |= target.renewals.items_by_id(findings.unsettled)
        replaced |= target.renewals.items_by_id(rebuilt)
    if reading.scan_because or not reading.needs_link_lists:
        return RemovableIds(leftovers, replaced)
    relinked = [key for key, _, _ in findings.relinked]
    lists = _link_lists_of(target, chain(rebuilt, relinked, findings.unsettled))
    return RemovableIds(leftovers, replaced, lists)


def _link_lists_of(target: Target, keys: Iterable[Any]) -> list[str]:
    """Return the names of the lists in the items' own marks, and in their renewed ones."""
    names: set[str] = set()
    for page in pages(keys):
        if target.link_lists.exists():
            for read in (target.documents, target.renewed_documents):
                for _, document in read(page, [marks.TAG, marks.LINKS]):
                    names.update(names_in(get_path(document, marks.LINKS)))
    return list(names)


def _keys_by_id(target: Target, keys: Iterable[Any]) -> dict[Any, Any]:
    found = (target.documents(page, ["_id"]) for page in pages(keys))
    return {order_key(doc.get("_id")): key for key, doc in chain.from_iterable(found)}


def _writes(findings: Findings) -> int:
    """Count the items whose documents the run may write, mark or delete."""
    marked = len(findings.kept) + len(findings.relinked) + len(findings.unsettled)
    return len(findings.work) + marked


def _writes_everything(findings: Findings) -> bool:
    return _writes(findings) > limits.MANY_WRITES and not findings.unchanged


def _is_as_written(data: bytes, mark: Document) -> bool:
    """Return False if an encoded document's content no longer has the digest in its mark."""
    digest = marks.digest_in(mark)
    return not digest or digest == digest_of(data)


class OwnWrites:
    """Tells a run's writes to its target from anyone else's. `tag` is what the run has written."""

    def __init__(
        self,
        records: Records,
        reading: FeedReading,
        findings: Findings,
        tag: Tag,
        removable: RemovableIds,
    ) -> None:
        self._records = records
        self._target = records.target
        self._reading = reading
        self._tag = tag
        self._kept = len(findings.kept)
        self._writes = _writes(findings)
        self._seconds = reading.seconds + 2 * SECONDS_PER_ITEM * self._writes
        self._places = [place for place in reading.feed_starts if place.is_target]
        self._wrote_everything = _writes_everything(findings)
        self._leftovers = removable.leftovers
        self._replaced = removable.replaced
        self._old_link_lists = removable.link_lists

    def remove_unused_link_lists(self) -> None:
        """Remove the lists that the run's writes have left without a mark."""
        lists = self._target.link_lists
        may_have_some = self._writes and self._old_link_lists != []
        if may_have_some and self._reading.needs_link_lists and lists.exists():
            stores = stores_with_marks(self._target).values()
            lists.remove_unused(self._old_link_lists, list(stores))

    def checkpoint(self, tally: Tally | None, logged: int, same: int) -> Checkpoint | None:
        """Return the checkpoint of a run that has built or logged all that it planned.

        It is None if a store has lost its history.

        `same` is the number of results that needed no write.
        """
        reading = self._reading
        starts = [*reading.feed_starts, *self._new_stores_with_marks()]
        positions = {place.role: place.position for place in starts}
        positions |= self._after_own_writes(tally, logged, same)
        stored = []
        for role, store, feed, first, is_target in starts:
            if role == LINK_LISTS_ROLE:
                had_lists = reading.before and reading.before.position(role, store.identity)
                if not (had_lists or self._target.link_lists.exists()):
                    continue
                positions[role] = self._past_harmless_changes(feed, first)
            if self._writes > limits.MANY_WRITES and not is_target:
                # Or the next run would have to pass over those writes in a shared oplog.
                answer = feed.read(positions[role], 0, self._seconds)
                if isinstance(answer, Changes) and not answer.ids:
                    positions[role] = answer.position
            confirmed = feed.confirm(positions[role])
            moved = positions[role] is not first and not is_target
            if moved and isinstance(feed.confirm(first), PositionLost):
                return None  # What the run read in between may have been undone.
            if isinstance(confirmed, PositionLost):
                return None
            stored.append({"role": role, "store": store.identity, "position": confirmed})
        return Checkpoint(
            basis=reading.basis,
            positions=stored,
            logged=logged,
            tally=tally,
            window=reading.window,
            handovers=reading.handovers,
        )

    def _is_own(self, text: str) -> bool:
        return bool(text) and marks.parse_tag(text).attempt == self._tag.attempt

    def _new_stores_with_marks(self) -> Iterator[FeedStart]:
        """Yield a start for the feed of each store beside the target that this run alone made."""
        if not (self._places and self._writes):
            return
        followed = {place.role for place in self._places}
        for role, store in stores_with_marks(self._target).items():
            if role not in followed and not isinstance(feed := store.feed(), NoFeed):
                position = feed.now()
                tags = map(marks.tag_of, store.query(None, [marks.TAG]))
                if all(map(self._is_own, tags)):
                    yield FeedStart(role, store, feed, position, is_target=True)

    def _past_harmless_changes(self, feed: Feed, start: Position) -> Position:
        """Return the link lists' present position, unless a list that is in use has gone."""
        changes = feed.read(start, limits.MOST_CHANGES, self._seconds) if self._writes else None
        if not (isinstance(changes, Changes) and changes.complete):
            return start
        for names in pages(changes.ids):
            absent = self._target.link_lists.absent(names)
            if any(True for _ in self._target.linked(list(absent))):
                return start
        return changes.position

    def _after_own_writes(self, tally: Tally | None, logged: int, same: int) -> dict[str, Position]:
        """Return the present positions of the target's feeds that have only this run's changes."""
        if not (self._writes and self._places):
            return {}
        if not (self._wrote_everything and tally):
            is_few = self._writes - same <= limits.MOST_CHANGES
            return self._after_own_changes(limits.MOST_CHANGES) if is_few else {}
        if self._writes - same - self._kept <= limits.MANY_WRITES:
            positions = self._after_own_changes(limits.MANY_WRITES)
            if len(positions) == len(self._places):
                return positions
        return self._after_sweep(tally.items - logged)

    def _after_own_changes(self, most_changes: int) -> dict[str, Position]:
        found = {place.role: self._past_own_changes(place, most_changes) for place in self._places}
        return {role: position for role, position in found.items() if position}

    def _past_own_changes(self, place: FeedStart, most_changes: int) -> Position | None:
        """Return the feed's present position if all its changes were this run's."""
        changes = place.feed.read(place.position, most_changes, self._seconds)
        if not (isinstance(changes, Changes) and changes.complete):
            return None
        has_results = place.role != RENEWALS_ROLE
        missing = set(map(order_key, changes.ids))
        for written_id, data in place.store.encoded_by_id(changes.ids):
            mark = mark_of(data)
            if not self._is_own(mark.get("tag", "")):
                return None
            if has_results and not _is_as_written(data, mark):
                return None
            missing.discard(order_key(written_id))
        missing -= self._leftovers.keys()
        if missing - self._replaced.keys():
            return None
        # Outputs or renewals that an item no longer has, as long as it has all of its new ones.
        keys = {order_key(self._replaced[id]): self._replaced[id] for id in missing}
        whole = sum(self._is_own(text) for _, text in self._target.tags(list(keys.values())))
        return changes.position if whole == len(keys) else None

    def _after_sweep(self, expected: int) -> dict[str, Position]:
        """Return the present positions, if the target holds just what this run built.

        Reading all of it takes a fraction of the time that reading its feed would.
        """
        positions = {place.role: place.feed.now() for place in self._places}
        logged = {order_key(entry["key"]) for entry in self._records.failure_log.entries()}
        codec = self._target.store.codec
        has_marks_beside = self._target.renewals.exists()
        sizes = defaultdict[int, int](int)  # documents, by the number that their item has
        outputs_if_intact = intact_outputs(str(self._tag))
        for data in chain.from_iterable(store.encoded() for store in self._target.stores()):
            if not logged and (outputs := outputs_if_intact(data)):
                sizes[outputs] += 1
                continue
            mark = mark_of(data)
            tag = marks.parse_tag(mark["tag"]) if mark.get("tag") else None
            if not tag or tag.owner != self._target.owner or tag.state is not State.OK:
                continue
            if logged and order_key(self._target.item_of(from_bson(data, codec))) in logged:
                continue
            if not _is_as_written(data, mark):
                return {}
            if tag.attempt != self._tag.attempt:
                has_marks_beside = True
            sizes[mark.get("of") or 1] += 1
        if has_marks_beside:
            return positions if self._has_built_all(expected, logged) else {}
        whole = all(count % size == 0 for size, count in sizes.items())
        items = sum(count // size for size, count in sizes.items())
        return positions if whole and items == expected else {}

    def _has_built_all(self, expected: int, logged: set[Any]) -> bool:
        """Return whether so many items have this run's mark in force, and no other has a result."""
        items = 0
        for key, revision, text in self._target.confirmations.applied(
            self._target.built(), self._tag
        ):
            if text in ("", DUPLICATED) or (logged and order_key(key) in logged):
                continue
            tag = marks.parse_tag(text)
            if tag.owner == self._target.owner and tag.state is State.OK:
                if revision is None or tag.attempt != self._tag.attempt:
                    return False
                items += 1
        return items == expected
