"""The two templates behind `MapReduceBuilder`, and the store of pairs between them.

A pair document holds what one source document emitted for one key:
`{"pair": ..., "key": ..., "values": [...]}`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from prefect_builders.builders import Builder
from prefect_builders.builders.templates.flat_map import (
    ORIGIN,
    FlatMapBuilder,
    OneToMany,
    output_key,
)
from prefect_builders.builders.templates.group_key import group_key
from prefect_builders.builders.templates.template import Template
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineage import BUNDLE_DOCUMENTS, Expected, Item, Lineage
from prefect_builders.incremental.source import Source
from prefect_builders.stores import Store
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document, among, both, order_key

Mapper = Callable[[Any], Iterable[tuple[Any, Any]] | None]
Reducer = Callable[[Any, list[Any]], Any]
COMBINE_EVERY = 1_000
BY_KEY = ["key", marks.TAG]
REDUCED = {"_id": 0, **dict.fromkeys(["key", "emitted", "values", "last_updated", ORIGIN], 1)}
_stored_key = group_key(["key"], "key")


class Phase(Template):
    """It connects as the `MapReduceBuilder` that it is a part of."""

    whole: Builder

    def connect(self) -> None:
        self.whole.connect()


class ToPairs(OneToMany):
    outputs_can_collide = False  # their keys are ours

    def prepare(self) -> None:
        super().prepare()
        self.target.prepare(BY_KEY, unique=False)


class MapPhase(Phase, FlatMapBuilder):
    def __init__(
        self,
        source: Store,
        pairs: Store,
        mappers: Sequence[Mapper],
        combiner: Reducer | None,
        **kwargs: Any,
    ) -> None:
        self.mappers, self.combiner = mappers, combiner
        super().__init__(source, pairs, delete_orphans=True, **kwargs)

    def build_lineage(self) -> OneToMany:
        source = Source(self.source, self.query, self.projection, self.compare_content)
        return ToPairs(source, self.target)

    def unary_function(self, item: Document) -> Iterator[Document]:
        emitted: Iterable[Any] = [item]
        for mapper in self.mappers:
            emitted = _mapped(mapper, emitted)
        by_key: dict[Any, Document] = {}
        for key, value in emitted:
            if type(key) not in (str, int):
                key = from_bson(to_bson({"key": key}))["key"]  # as the reducer will see it
            stored = _stored_key([key])
            pair = by_key.setdefault(order_key(stored), {"key": stored, "values": []})
            if stored is not key:
                pair["emitted"] = key
            _add(pair["values"], value, key, self.combiner)
        return iter(by_key.values())

    def build_documents(self, result: Any, envelope: Document, started: float) -> list[Document]:
        """Nobody else reads the pairs, so they go without a state and timings."""
        source = envelope["pair"]
        return [
            {**envelope, **pair, "pair": output_key(source, n)} for n, pair in enumerate(result)
        ]


def _mapped(mapper: Mapper, inputs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for given in inputs:
        for pair in mapper(given) or ():
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                name = getattr(mapper, "__name__", "a mapper")
                raise TypeError(
                    f"{name} must yield (key, value) pairs, not a {type(pair).__name__}"
                )
            yield pair[0], pair[1]


def _add(values: list[Any], value: Any, key: Any, combiner: Reducer | None) -> None:
    values.append(value)
    if combiner and len(values) >= COMBINE_EVERY:
        values[:] = [combiner(_as_emitted(key), values.copy())]


def _as_emitted(key: Any) -> Any:
    return tuple(map(_as_emitted, key)) if isinstance(key, list) else key


@dataclass(frozen=True)
class Emitted:
    """One key's values, which are read from a temporary file as they are used."""

    stored_key: Any
    key: Any
    newest: datetime | None
    values: Iterator[Any]


class ByEmittedKey(Lineage):
    """An item is all the pairs with one key. Its hint is their number and their revision.

    Every write of a pair gives it a new tag, so a count for each tag is revision enough.
    """

    revisions_last = False

    def __init__(self, source: Source, target: Store) -> None:
        super().__init__([source], target)
        self.pairs, self.ours = source.store, source.query or {}

    def expected(self) -> Iterator[Expected]:
        # Counted here, because MongoDB's `$group` takes six times as long as reading the index.
        pages = self.pairs.columns(BY_KEY)
        rows = chain.from_iterable(zip(map(order_key, k), k, t, strict=True) for k, t in pages)
        is_ours = re.compile(self.ours[marks.TAG]["$regex"]).match
        for _, group in groupby(rows, itemgetter(0)):
            _, key, first = next(group)
            counts = Counter(chain([first], map(itemgetter(2), group)))  # noqa: B031
            if ours := sorted(each for each in counts.items() if is_ours(each[0])):
                revision = marks.combined(ours)
                yield key, revision, (sum(count for _, count in ours), revision)

    def selected(self, query: Document) -> Iterator[Any]:
        return (pair["key"] for pair in self.pairs.scan("key", [], both(self.ours, query)))

    def weight(self, hint: Any) -> int:
        count: int = hint[0]
        return count

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[Item]:
        bundle: dict[Any, tuple[Any, str]] = {}
        pairs = 0
        for key, (count, revision) in wanted:
            bundle[order_key(key)], pairs = (key, revision), pairs + count
            if pairs >= BUNDLE_DOCUMENTS:
                yield from self._read(bundle)
                bundle, pairs = {}, 0
        if bundle:
            yield from self._read(bundle)

    def _read(self, bundle: dict[Any, tuple[Any, str]]) -> Iterator[Item]:
        newest: dict[Any, datetime] = {}
        emitted: dict[Any, Any] = {}

        def rows() -> Iterator[tuple[Any, ...]]:
            criteria = both(self.ours, among("key", [key for key, _ in bundle.values()]))
            for pair in self.pairs.query(criteria, REDUCED):
                identity = order_key(pair["key"])
                emitted.setdefault(identity, pair.get("emitted", pair["key"]))
                if date := pair.get("last_updated"):
                    newest[identity] = max(newest.get(identity, datetime.min), date)
                yield identity, order_key(pair[marks.FIELD]["source"]), pair["values"]

        ordered = sort_on_disk(
            rows(), itemgetter(0, 1), size=lambda row: len(to_bson({"": row[2]}))
        )
        for identity, group in groupby(ordered, itemgetter(0)):
            key, revision = bundle[identity]
            values = (value for _, _, some in group for value in some)
            item = Emitted(key, _as_emitted(emitted[identity]), newest.get(identity), values)
            yield key, revision, item, ""

    def leftovers(self, keys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """A key that nothing emits always goes."""
        present = set(map(order_key, self.selected(among("key", list(keys))))) if keys else set()
        return [], [key for key in keys if order_key(key) not in present]

    def built_by_maggma(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None, bool]]:
        return iter(())

    def prepare_sources(self) -> None:
        self.pairs.prepare(BY_KEY, unique=False)


class ReducePhase(Phase):
    def __init__(
        self, pairs: Store, target: Store, reducer: Reducer, combiner: Reducer | None, **kwargs: Any
    ) -> None:
        self.reducer, self.combiner = reducer, combiner
        super().__init__(pairs, target, **kwargs)

    def build_lineage(self) -> Lineage:
        return ByEmittedKey(Source(self.sources[0], self.query, None, False), self.target)

    def build_envelope(self, item: Emitted) -> Document:
        dated = {self.target.last_updated_field: item.newest} if item.newest else {}
        return {self.target.key: item.stored_key, **dated}

    def unary_function(self, item: Emitted) -> Any:
        values: list[Any] = []
        for value in item.values:
            _add(values, value, item.key, self.combiner)
        return self.reducer(item.key, values)
