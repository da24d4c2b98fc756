"""Making a run's checkpoint, with the target's positions moved past the run's own writes.

The positions from the start of the run are always safe to keep. But the next run would then take
every write since for someone else's, and scan.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.checkpoint import Checkpoint, Tally
from prefect_builders.incremental.changes.feed_reading import (
    SECONDS_PER_ITEM,
    FeedReading,
    FeedStart,
)
from prefect_builders.incremental.encoded import digest_of, mark_of
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.planner.findings import Findings, WorkFlag
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.pages import pages
from prefect_builders.stores.documents.encoding import from_bson
from prefect_builders.stores.documents.values import order_key
from prefect_builders.stores.feed import Changes, Position, PositionLost


@dataclass(frozen=True)
class RemovableIds:
    """The target's documents that a run may delete: each one's item, by the order of its `_id`.

    A feed names a deleted document by an `_id` that can no longer be looked up.

    Attributes
    ----------
    leftovers : dict
        The documents of items that a clean build would not make.
    replaced : dict
        The outputs of a flat map's stale items, which may give other outputs now.
    """

    leftovers: dict[Any, Any] = field(default_factory=dict)
    replaced: dict[Any, Any] = field(default_factory=dict)


def removable_ids(target: Target, reading: FeedReading, findings: Findings) -> RemovableIds:
    """Look up the documents that a run may delete. Call it before the run's first write."""
    has_feed = any(start.is_target for start in reading.feed_starts)
    if not has_feed or _writes(findings) > limits.MOST_CHANGES or _writes_everything(findings):
        return RemovableIds()
    leftovers = _keys_by_id(target, findings.unsettled)
    if target.keyed_by_item:
        return RemovableIds(leftovers)
    rebuilt = (key for key, flags, _ in findings.work if not flags & WorkFlag.NEW.value)
    return RemovableIds(leftovers, _keys_by_id(target, rebuilt))


def _keys_by_id(target: Target, keys: Iterable[Any]) -> dict[Any, Any]:
    found = (target.documents(page, ["_id"]) for page in pages(keys))
    return {order_key(doc.get("_id")): key for key, doc in chain.from_iterable(found)}


def _writes(findings: Findings) -> int:
    """Count the items whose documents the run may write, mark or delete."""
    marked = len(findings.kept) + len(findings.relinked) + len(findings.unsettled)
    return len(findings.work) + marked


def _writes_everything(findings: Findings) -> bool:
    return _writes(findings) > limits.MANY_WRITES and not findings.unchanged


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
        self._attempt = tag.attempt
        self._writes = _writes(findings)
        self._seconds = reading.seconds + 2 * SECONDS_PER_ITEM * self._writes
        self._places = [place for place in reading.feed_starts if place.is_target]
        self._wrote_everything = _writes_everything(findings)
        self._leftovers = removable.leftovers
        self._replaced = removable.replaced

    def checkpoint(self, tally: Tally | None, logged: int) -> Checkpoint | None:
        """For a run that has built or logged all it planned. None if a store lost its history."""
        reading = self._reading
        positions = {place.role: place.position for place in reading.feed_starts}
        if self._wrote_everything and self._places and tally:
            positions |= self._after_sweep(tally.items - logged)
        elif 0 < self._writes <= limits.MOST_CHANGES:
            positions |= {place.role: self._after_own_changes(place) for place in self._places}
        stored = []
        for role, store, feed, first, is_target in reading.feed_starts:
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
            basis=reading.basis, positions=stored, logged=logged, tally=tally, window=reading.window
        )

    def _is_own(self, text: str) -> bool:
        return bool(text) and marks.parse_tag(text).attempt == self._attempt

    def _after_own_changes(self, place: FeedStart) -> Position:
        """The feed's present position if all changes were this run's, or else the earlier one."""
        changes = place.feed.read(place.position, limits.MOST_CHANGES, self._seconds)
        if not (isinstance(changes, Changes) and changes.complete):
            return place.position
        missing = set(map(order_key, changes.ids))
        for document in place.store.by_id(changes.ids):
            is_own = self._is_own(marks.tag_of(document))
            if not (is_own and marks.is_as_written(place.store.as_stored(document))):
                return place.position
            missing.discard(order_key(document["_id"]))
        missing -= self._leftovers.keys()
        if missing - self._replaced.keys():
            return place.position
        # Outputs that an item no longer has, as long as it has all of its new ones.
        keys = {order_key(self._replaced[id]): self._replaced[id] for id in missing}
        whole = sum(self._is_own(text) for _, text in self._target.tags(list(keys.values())))
        return changes.position if whole == len(keys) else place.position

    def _after_sweep(self, expected: int) -> dict[str, Position]:
        """The present positions, if the target holds just what this run wrote.

        Reading all of it takes a fraction of the time that reading its feed would.
        """
        positions = {place.role: place.feed.now() for place in self._places}
        logged = {order_key(entry["key"]) for entry in self._records.failure_log.entries()}
        codec = self._target.store.codec
        sizes = Counter[int]()  # documents, by the number that their item has
        for data in chain.from_iterable(store.encoded() for store in self._target.stores()):
            mark = mark_of(data)
            tag = marks.parse_tag(mark["tag"]) if mark.get("tag") else None
            if not tag or tag.owner != self._target.owner or tag.state is not State.OK:
                continue
            if logged and order_key(self._target.item_of(from_bson(data, codec))) in logged:
                continue
            digest = marks.digest_in(mark)
            if tag.attempt != self._attempt or (digest and digest != digest_of(data)):
                return {}
            sizes[mark.get("of") or 1] += 1
        whole = all(count % size == 0 for size, count in sizes.items())
        items = sum(count // size for size, count in sizes.items())
        return positions if whole and items == expected else {}
