"""The two templates behind `MapReduceBuilder`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from prefect_builders import limits
from prefect_builders.builders.base import Builder
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.builders.templates.flat_map import FlatMapBuilder
from prefect_builders.builders.templates.template import Template
from prefect_builders.copies import as_it_is_now
from prefect_builders.incremental.group_key import group_key
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.mapreduce.pairs import ByEmittedKey, Emitted, PairsTarget, as_emitted
from prefect_builders.mapreduce.shapes import PairsShape, ReducedShape
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.codec_options import recoded, with_standard_uuids
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document, order_key

Mapper = Callable[..., Iterable[tuple[Any, Any]] | None]
Reducer = Callable[[Any, list[Any]], Any]
_stored_key = group_key(["key"], "key")


class Phase(Template):
    """It takes its settings from the `MapReduceBuilder` that it is a part of."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return Builder.__new__(cls, *args, **kwargs)  # the whole has watched its constructor

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        self.whole, self._identity, self.name = whole, identity, identity.name
        shared = "timeout chunk_size retry_failed store_process_time max_delete version logger"
        for setting in [*shared.split(), "track", "untracked", "build_mode"]:
            setattr(self, setting, getattr(whole, setting))

    def connect(self) -> None:
        self.whole.connect()

    def _codecs(self, pairs: Store) -> tuple[Codec, Codec]:
        """Return the codecs of the source, whose values the user's functions see, and the pairs."""
        source = as_store(self.whole.sources[0])
        return with_standard_uuids(source.codec), with_standard_uuids(as_store(pairs).codec)

    def build_identity(self) -> Identity:
        return self._identity

    def build_listed(self) -> list[Identity]:
        return self.whole.build_listed()

    def build_awaits_upstream(self) -> bool:
        return self.whole.build_awaits_upstream()


class MapPhase(Phase, FlatMapBuilder):
    def __init__(
        self, source: Store, pairs: Store, mappers: Sequence[Mapper], combiner: Reducer | None
    ) -> None:
        self.mappers, self.combiner = mappers, combiner
        super().__init__(source, pairs)

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        super().join(whole, identity)
        self.query, self.projection = whole.query, whole.projection
        self.compare_content = whole.compare_content
        if isinstance(whole.expires, timedelta):  # a function is asked about the reducer's results
            self.expires = whole.expires
        if lookups := whole.build_lookups():
            self.lookups, self.sources = lookups, whole.sources
        self.archive, self.delete_orphans = whole.archive, not whole.archive

    def build_target(self) -> PairsTarget:
        pairs = PairsTarget(self.target)
        pairs.name = as_store(self.whole.target).name  # the user made no store of pairs
        return pairs

    def unary_function(self, item: Document, **answers: Any) -> list[Document]:
        emitted = _mapped(self.mappers[0], [item], **answers)
        for mapper in self.mappers[1:]:
            emitted = _mapped(mapper, emitted)
        by_key: dict[Any, Document] = {}
        as_read, in_pairs = self._codecs(self.target)
        for key, value in emitted:
            if type(key) not in (str, int):
                # As the reducer will see it.
                key = from_bson(to_bson({"key": key}, codec=as_read), as_read)["key"]
            stored = _stored_key([key])
            pair = by_key.setdefault(order_key(stored), {"key": stored, "values": []})
            if stored is not key:
                pair["emitted"] = key
            _add(pair["values"], as_it_is_now(value), key, self.combiner)
        if as_read != in_pairs:
            return [recoded(pair, as_read, in_pairs) for pair in by_key.values()]
        return list(by_key.values())

    def build_shape(self) -> PairsShape:
        return PairsShape(
            source=as_store(self.source),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )


def _mapped(mapper: Mapper, inputs: Iterable[Any], /, **answers: Any) -> Iterator[tuple[Any, Any]]:
    for given in inputs:
        for pair in mapper(given, **answers) or ():
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                name = getattr(mapper, "__name__", "a mapper")
                raise TypeError(
                    f"{name} must yield (key, value) pairs, not a {type(pair).__name__}"
                )
            yield pair[0], pair[1]


def _add(values: list[Any], value: Any, key: Any, combiner: Reducer | None) -> None:
    values.append(value)
    if combiner and len(values) >= limits.COMBINE_EVERY:
        values[:] = [combiner(as_emitted(key), values.copy())]


class ReducePhase(Phase):
    def __init__(
        self, pairs: Store, target: Store, reducer: Reducer, combiner: Reducer | None
    ) -> None:
        self.reducer, self.combiner = reducer, combiner
        super().__init__(pairs, target)

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        super().join(whole, identity)
        self.checks = getattr(whole, "checks", ())
        if whole.expires is not None:
            self.expires = whole.expires

    def build_stores(self) -> list[Any]:
        return [*super().build_stores(), self.whole.sources[0]]

    def build_lineage(self) -> Lineage:
        return ByEmittedKey(self.sources[0], self._identity.part_of)

    def build_shape(self) -> ReducedShape:
        return ReducedShape(
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )

    def unary_function(self, item: Emitted) -> Any:
        as_read, in_pairs = self._codecs(self.sources[0])
        key = as_emitted(recoded(item.key, in_pairs, as_read))
        emitted = item.values
        if as_read is not CODEC or in_pairs is not CODEC:
            emitted = (recoded(value, in_pairs, as_read) for value in emitted)
        values: list[Any] = []
        for value in emitted:
            _add(values, value, key, self.combiner)
        return self.reducer(key, values)
