"""Map-reduce over stores, kept up to date one document at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Unpack, cast

from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.builders.settings import MapReduceSettings
from prefect_builders.engine.definition import MapReduceDefinition, TemplateDefinition
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import digest, source_code
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.identity import DIGEST_LENGTH, Identity
from prefect_builders.incremental.moving_query import declared_query
from prefect_builders.incremental.records import Records
from prefect_builders.mapreduce.phases import Mapper, MapPhase, ReducePhase, Reducer
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.seams import BaseSink, Source


class MapReduceBuilder(IncrementalBuilder):
    """Maps source documents to `(key, value)` pairs, and reduces each key's values to a document.

    Parameters
    ----------
    source, target : Store
        The target gets one document for each key. The pairs live in a store beside it.
    mappers : list of callable
        The first takes a document and each later one a pair. All yield any number of pairs.
        The first also gets the answers of `lookups`, as keywords.
    reducer : callable
        `reducer(key, values)` returns the fields of the key's document. The values come in the
        order of the source's keys.
    combiner : callable, optional
        `combiner(key, values)` returns one value that can stand in for those, such as their sum.
        A key's values are then never held all at once.
    **kwargs
        As for every `IncrementalBuilder`.
    """

    def __init__(
        self,
        source: Source,
        target: BaseSink,
        mappers: Sequence[Mapper],
        reducer: Reducer,
        combiner: Reducer | None = None,
        **kwargs: Unpack[MapReduceSettings],
    ) -> None:
        if not (isinstance(mappers, Sequence) and mappers and all(map(callable, mappers))):
            raise ConfigurationError("mappers must be a list of one or more functions.")
        if not callable(reducer) or not (combiner is None or callable(combiner)):
            raise ConfigurationError("the reducer and the combiner must be functions.")
        source_code.remember_behind(*mappers, reducer, combiner)
        self.source = cast(Store, source)
        self.mappers, self.reducer, self.combiner = list(mappers), reducer, combiner
        super().__init__(source, target, **kwargs)

    def build_identities(self) -> list[Identity]:
        scope = [(as_store(self.source).identity, declared_query(self.query))]
        whole = self.build_identity_over(scope)
        return [replace(whole, name=f"{self.name} {at}", phase=at) for at in ("map", "reduce")]

    def _phases(self, take_over: bool = False) -> tuple[MapPhase, ReducePhase]:
        if as_store(self.source).identity == as_store(self.target).identity:
            raise ConfigurationError(f"{self.name} needs a target other than its source.")
        maps, reduces = self.build_identities()
        suffix = self._pairs_suffix(reduces)
        with closing(as_store(self.target).sibling(suffix, "_id")) as pairs:
            mapping = MapPhase(self.source, pairs, self.mappers, self.combiner)
            mapping.join(self, maps)
            with Records(mapping.build_described(), take_over=take_over) as records:
                owner = records.target.owner
                is_known = records.before.name == maps.name
        reducing = ReducePhase(pairs, self.target, self.reducer, self.combiner)
        reducing.join(self, replace(reduces, part_of=owner, pairs=suffix))
        if not is_known:
            with Records(reducing.build_described(), take_over=take_over):
                pass  # so that a target with another builder is refused before any mapping
        return mapping, reducing

    def _pairs_suffix(self, identity: Identity) -> str:
        """The store of pairs is named after the builder, and keeps that name through a rename."""
        target, own = as_store(self.target), f"_pairs_{digest(self.name, DIGEST_LENGTH)}"
        records = []
        with (
            suppress(StoreConfigurationError),
            closing(target.sibling(manifest.SUFFIX, manifest.KEY)) as store,
        ):
            records = [record for record in manifest.read_manifests(store) if record.pairs]
        if namesakes := [record.pairs for record in records if record.name == identity.name]:
            return namesakes[0]
        with closing(target.sibling(own, "_id")) as store:
            if store.query_one(properties=["_id"]):
                return own
        # The map phase can tell a rename from a second builder only among that one's pairs.
        listed = {each.given_name for each in self.build_listed()}
        unlisted = [record for record in records if record.given_name not in listed]
        predecessors = [each for each in unlisted if each.scope_digest == identity.scope_digest]
        if not self.shares_target:
            predecessors += unlisted
        return predecessors[0].pairs if predecessors else own

    def build_definition(self, common: Definition) -> MapReduceDefinition:
        """Add a map-reduce's facts to those that every builder has."""
        return MapReduceDefinition(
            **vars(replace(common, find_inputs=self.build_inputs)),
            retry_failed=self.retry_failed,
            archive=self.archive,
            find_phases=self.build_phases,
        )

    def build_phases(self, take_over: bool) -> tuple[TemplateDefinition, TemplateDefinition]:
        mapping, reducing = self._phases(take_over)
        return mapping.build_described(), reducing.build_described()

    def get_items(self) -> Iterator[Any]:
        """Not used: each of the two phases has its own items."""
        raise ConfigurationError(f"{self.name} has two phases. Use run() or builder_flow().")

    def update_targets(self, items: list[Any]) -> None:
        self.target.update(items)
