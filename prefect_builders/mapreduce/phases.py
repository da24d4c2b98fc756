"""The two templates behind `MapReduceBuilder`.

The map phase writes each source document's pairs to a store beside the target. The reduce phase
reads that store, and writes the target.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Self, cast

from prefect_builders import limits
from prefect_builders.builders.base import Builder
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.builders.templates.flat_map import FlatMapBuilder
from prefect_builders.builders.templates.template import Template
from prefect_builders.copies import copy_result
from prefect_builders.engine.protocol import CHUNK_SIZE
from prefect_builders.incremental.manifest.identity import Identity
from prefect_builders.incremental.reads.active_guard import under
from prefect_builders.mapreduce import partials
from prefect_builders.mapreduce.buckets import Bucket, BucketCombiner, Combine, hold
from prefect_builders.mapreduce.decimals import with_decimals, with_stand_ins
from prefect_builders.mapreduce.lineage import ByEmittedKey
from prefect_builders.mapreduce.pairs import Codecs, PairRun, stored_key_of, with_tuples
from prefect_builders.mapreduce.partials import PartialsStore
from prefect_builders.mapreduce.reader import Emitted
from prefect_builders.mapreduce.revisions import is_bucketed
from prefect_builders.mapreduce.shapes import PairsShape, ReducedShape
from prefect_builders.mapreduce.targets import PairsTarget, TotalsTarget
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.codec_options import with_standard_uuids
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document, equality_key

Mapper = Callable[..., Iterable[tuple[Any, Any]] | None]
Reducer = Callable[[Any, list[Any]], Any]


class Phase(Template):
    """One phase of a map-reduce. It takes its settings from `whole`, the user's builder."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # This skips the watch on the constructor's reads, which `whole` has had already.
        return Builder.__new__(cls, *args, **kwargs)

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        """Become a part of the user's builder, under this identity."""
        self.whole = whole
        self._identity = identity
        self.name = identity.name
        self.timeout = whole.timeout
        self.chunk_size = whole.chunk_size
        self.retry_failed = whole.retry_failed
        self.store_process_time = whole.store_process_time
        self.max_delete = whole.max_delete
        self.version = whole.version
        self.logger = whole.logger
        self.track = whole.track
        self.untracked = whole.untracked
        self.build_mode = whole.build_mode

    def connect(self) -> None:
        self.whole.connect()

    def _codecs(self, pairs: Store) -> Codecs:
        source = as_store(self.whole.sources[0])
        return Codecs(with_standard_uuids(source.codec), with_standard_uuids(as_store(pairs).codec))

    def build_identity(self) -> Identity:
        return self._identity

    def build_listed(self) -> list[Identity]:
        return self.whole.build_listed()

    def build_awaits_upstream(self) -> bool:
        return self.whole.build_awaits_upstream()


class MapPhase(Phase, FlatMapBuilder):
    """Passes each source document through the mappers, and stores a pair for each key."""

    def __init__(
        self, source: Store, pairs: Store, mappers: Sequence[Mapper], combiner: Reducer | None
    ) -> None:
        self.mappers = mappers
        self.combiner = combiner
        super().__init__(source, pairs)

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        super().join(whole, identity)
        if whole.chunk_size == CHUNK_SIZE:
            self.chunk_size = limits.MAPPED_BATCH
        self.query = whole.query
        self.projection = whole.projection
        self.compare_content = whole.compare_content
        self.ignore_last_updated = whole.ignore_last_updated
        self.archive = whole.archive
        self.delete_orphans = not whole.archive
        if isinstance(whole.expires, timedelta):  # A function is asked about the reducer's results.
            self.expires = whole.expires
        if lookups := whole.build_lookups():
            self.lookups = lookups
            self.sources = whole.sources

    def build_target(self) -> PairsTarget:
        pairs = PairsTarget(self.target)
        pairs.name = as_store(self.whole.target).name  # Messages name the store that the user made.
        return pairs

    def build_shape(self) -> PairsShape:
        return PairsShape(
            source=as_store(self.source),
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
            codecs=self._codecs(self.target),
        )

    def unary_function(self, item: Document, **answers: Any) -> tuple[tuple[Any, Document], ...]:
        """Return each key that the document emits, with the fields of its pair."""
        emitted = _mapped(self.mappers[0], [item], **answers)
        for mapper in self.mappers[1:]:
            emitted = _mapped(mapper, emitted)
        pairs: dict[Any, tuple[Any, Document]] = {}
        for key, value in emitted:
            if type(key) in (str, int):
                storable_key = key
            else:
                storable_key, key = _as_stored_and_seen(key, self._codecs(self.target).as_read)
            stored_key = stored_key_of([storable_key])
            comparable = equality_key(stored_key)
            if comparable not in pairs:
                pairs[comparable] = (key, {"key": stored_key, "values": [copy_result(value)]})
            else:
                _, pair = pairs[comparable]
                hold(pair["values"], [copy_result(value)], _for_key(self.combiner, key))
            if stored_key is not storable_key:
                pairs[comparable][1]["emitted"] = storable_key
        return tuple(pairs.values())


def _mapped(mapper: Mapper, inputs: Iterable[Any], /, **answers: Any) -> Iterator[tuple[Any, Any]]:
    """Yield all that the mapper emits for the inputs, and refuse anything that is not a pair."""
    for given in inputs:
        for pair in mapper(given, **answers) or ():
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
                name = getattr(mapper, "__name__", "a mapper")
                kind = type(pair).__name__
                raise TypeError(f"{name} must yield (key, value) pairs, not a {kind}")
            yield pair[0], pair[1]


def _as_stored_and_seen(key: Any, codec: Codec) -> tuple[Any, Any]:
    """Return an emitted key as BSON gives it back, and as the reducer will see it."""
    forms = {"stored": key, "seen": with_stand_ins(key, codec)}
    forms = from_bson(to_bson(forms, codec=codec), codec)
    return forms["stored"], with_tuples(with_decimals(forms["seen"]))


def _for_key(combiner: Reducer | None, key: Any) -> Combine | None:
    return partial(combiner, key) if combiner else None


class ReducePhase(Phase):
    """Gives each key's values to the reducer. With a combiner, it keeps partial results."""

    def __init__(
        self, pairs: Store, target: Store, reducer: Reducer, combiner: Reducer | None
    ) -> None:
        self.reducer = reducer
        self.combiner = combiner
        super().__init__(pairs, target)

    def join(self, whole: IncrementalBuilder, identity: Identity) -> None:
        super().join(whole, identity)
        self.checks = getattr(whole, "checks", ())
        self.build_indexes = whole.build_indexes
        if whole.expires is not None:
            self.expires = whole.expires

    def build_stores(self) -> list[Any]:
        return [*super().build_stores(), self.whole.sources[0]]

    def _partials(self) -> PartialsStore:
        suffix = partials.suffix_beside(self._identity.pairs)
        store = as_store(self.target).sibling(suffix, partials.KEY)
        return PartialsStore(store, self._identity.part_of)

    def build_lineage(self) -> ByEmittedKey:
        return ByEmittedKey(
            self.sources[0],
            self._identity.part_of,
            self._partials(),
            has_combiner=self.combiner is not None,
            keeps_buckets=self.expires is None,  # With `expires`, the combiner may read the clock.
        )

    def build_target(self) -> TotalsTarget:
        return TotalsTarget(self.target, self._partials())

    def build_shape(self) -> ReducedShape:
        return ReducedShape(
            target=as_store(self.target),
            store_process_time=self.store_process_time,
            expires=self.expires,
        )

    def unary_function(self, item: Emitted) -> Any:
        if item.has_old_buckets:  # They may hold the values of deleted documents.
            with under(None):  # This is no read by the user's code.
                self._partials().forget([item.stored_key])
        codecs = self._codecs(self.sources[0])
        item.key = codecs.key_of(item.sample)
        combine = _for_key(self.combiner, item.key)
        if combine and is_bucketed(item.checksum.count, has_combiner=True):
            keep = item.buckets.keep if item.buckets else _discard
            buckets = BucketCombiner(combine, codecs, keep)
            return self.reducer(item.key, buckets.values_for_reducer(item.pieces))
        values: list[Any] = []
        for run in cast(Iterable[PairRun], item.pieces):
            hold(values, codecs.values_of(run), combine)
        return self.reducer(item.key, values)


def _discard(bucket: Bucket) -> None:
    """Stand in for `StoredBuckets.keep`, where buckets are not stored."""
