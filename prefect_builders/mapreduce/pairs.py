"""The store of pairs between a map-reduce's two phases, as the one writes and the other reads it.

A pair document holds what one source document emitted for one key:
`{"_id": ..., "source": ..., "key": ..., "values": [...]}`. Its `_id` spells out both of those, so
a change feed tells which key a deleted pair had.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, compress, groupby, repeat
from operator import itemgetter
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import Touched
from prefect_builders.incremental.group_key import PLAIN, group_key, values_in
from prefect_builders.incremental.lineages.lineage import (
    Expected,
    Lineage,
    ReadItem,
)
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.target.flat import ORIGIN, FlatTarget
from prefect_builders.stores import Store
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page
from prefect_builders.stores.documents.paths import column, get_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, among, both, order_key

BY_KEY = ["key", ORIGIN, marks.TAG, marks.WRITTEN]
"""An index that covers planning, and finds a key's pairs in the order in which they are reduced."""
_COMPARED = ["key", marks.TAG, marks.WRITTEN]
_COUNTING = (marks.State.OK, marks.State.ARCHIVED)
pair_id = group_key(["source", "key"], "")


class PairsTarget(FlatTarget):
    def prepare(self, by_content: bool = False) -> None:
        super().prepare(by_content)
        self.store.prepare(BY_KEY, unique=False)

    def may_collide(self, keys: Iterator[Any]) -> bool:
        return False  # their keys are ours


def as_emitted(key: Any) -> Any:
    return tuple(map(as_emitted, key)) if isinstance(key, list) else key


@dataclass(frozen=True)
class Emitted:
    """One key's values, which are read from a temporary file as they are used."""

    stored_key: Any
    key: Any
    newest: datetime | None
    values: Iterator[Any]


class _Revision:
    """The revision of one key's pairs, in whatever order they come, and in bounded memory."""

    def __init__(self) -> None:
        self.count = self._sum = 0
        self._tags = Counter[str]()

    def add(self, results: list[str]) -> None:
        """Take in `marks.result_of` some pairs. In format 1 that is a tag, and not a digest."""
        self.count += len(results)
        if tags := [result for result in results if ":" in result]:
            self._tags.update(tags)
            results = [result for result in results if ":" not in result]
        self._sum += sum(map(int, results, repeat(16)))

    def __str__(self) -> str:
        digests = [str(self._sum)] if self._sum else []
        return marks.combined(sorted(self._tags.items()), *digests)


class ByEmittedKey(Lineage):
    """An item is all of one owner's pairs with one key. Its hint is their number."""

    revision_is_content = True

    def __init__(self, pairs: Any, owner: str) -> None:
        super().__init__([SourceView(pairs, marks.owned_by(owner, "(ok|archived)"), None, False)])
        self.pairs, self._owner = self.sources[0].store, owner
        self._ours = self.sources[0].query

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        # Summed here, because MongoDB's `$group` takes six times as long as reading the index.
        for _, runs in groupby(self._runs(near), itemgetter(0)):
            revision = _Revision()
            for _, key, results in runs:  # noqa: B007
                revision.add(results)
            yield key, str(revision), revision.count

    def _runs(self, near: list[Any] | None) -> Iterator[tuple[Any, Any, list[str]]]:
        """The results of neighbours in the index that have one key."""
        only = among("key", near) if near else None
        for keys, tags, results in self.pairs.columns(_COMPARED, only):
            ours = set(filter(self._is_ours, set(tags)))
            rows = zip(map(type, keys), keys, tags, results, strict=True)
            ours_only = compress(rows, map(ours.__contains__, tags))
            for (_, key), run in groupby(ours_only, itemgetter(0, 1)):
                yield order_key(key), key, [result or tag for _, _, tag, result in run]

    def _is_ours(self, text: str) -> bool:
        tag = marks.parse_tag(text)
        return tag.owner == self._owner and tag.state in _COUNTING

    def touched(self, number: int, ids: list[Any]) -> Touched | None:
        keys = [values_in(id, ["source", "key"], "").get("key") for id in ids]
        # An older release left pairs whose `_id` says nothing.
        return Touched(keys, []) if all(type(key) in PLAIN for key in keys) else None

    def selected(self, query: Document) -> Iterator[Any]:
        return (pair["key"] for pair in self.pairs.scan("key", [], both(self._ours, query)))

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        pairs = self.pairs.query(both(self._ours, among("key", [key])), [self.pairs.key])
        return [pair[self.pairs.key] for pair in pairs]

    def weight(self, hint: Any) -> int:
        count: int = hint
        return count

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        bundle, pairs = [], 0
        for key, count in wanted:
            bundle.append(key)
            if (pairs := pairs + count) >= limits.BUNDLE_DOCUMENTS:
                yield from self._read(bundle)
                bundle, pairs = [], 0
        if bundle:
            yield from self._read(bundle)

    def _read(self, keys: list[Any]) -> Iterator[ReadItem]:
        numbers = {order_key(key): number for number, key in enumerate(keys)}
        newest, emitted = [datetime.min] * len(keys), list(keys)
        revisions = [_Revision() for _ in keys]

        def rows_in(page: Page) -> Iterator[tuple[Any, ...]]:
            ours = (pair for pair in page.documents if self._is_ours(pair[marks.FIELD]["tag"]))
            for place, some in groupby(ours, lambda pair: order_key(pair["key"])):
                number, pairs = numbers[place], list(some)
                revisions[number].add(list(map(marks.result_of, pairs)))
                emitted[number] = pairs[-1].get("emitted", emitted[number])
                if dates := list(filter(None, column(pairs, "last_updated"))):
                    newest[number] = max(newest[number], to_datetime(max(dates)))
                # Pickled, as the garbage collector would keep going through so many lists.
                values = map(pickle.dumps, column(pairs, "values"))
                places = map((number,).__add__, map(order_key, column(pairs, ORIGIN)))
                yield from zip(places, values, strict=True)

        # Whole, because MongoDB takes longer to cut fields out of a pair than we to decode them.
        rows = chain.from_iterable(map(rows_in, self.pairs.sweep(among("key", keys))))
        ordered = sort_on_disk(rows, itemgetter(0), size=lambda row: len(row[1]))
        for number, group in groupby(ordered, lambda row: row[0][0]):
            key, revision = keys[number], str(revisions[number])
            values = chain.from_iterable(map(pickle.loads, map(itemgetter(1), group)))
            date = None if newest[number] == datetime.min else newest[number]
            item = Emitted(key, as_emitted(emitted[number]), date, values)
            yield key, {"rev": revision, "read": revision}, item, ""

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        """A key that nothing emits always goes, if this builder made it."""
        found = target.fetch(keys, {marks.TAG: {"$exists": True}}, [target.key])
        return [get_path(document, target.key) for document, _ in found]

    def check(self) -> None:
        """There are no pairs before the first run, and nothing is wrong with that."""

    def prepare(self) -> None:
        self.pairs.prepare(BY_KEY, unique=False)
