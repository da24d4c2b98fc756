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
from prefect_builders.mapreduce.pairs import PAIRS_PREFIX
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
        A key's values are then never held all at once, and an edit combines only a few of them
        again.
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
        self.mappers = list(mappers)
        self.reducer = reducer
        self.combiner = combiner
        super().__init__(source, target, **kwargs)

    def build_identities(self) -> list[Identity]:
        scope = [(as_store(self.source).identity, declared_query(self.query))]
        whole = self.build_identity_over(scope)
        return [
            replace(whole, name=f"{self.name} {phase}", phase=phase) for phase in ("map", "reduce")
        ]

    def _phases(self, take_over: bool = False) -> tuple[MapPhase, ReducePhase]:
        """Make the two phases. The second reads those pairs that belong to the first."""
        if as_store(self.source).identity == as_store(self.target).identity:
            raise ConfigurationError(f"{self.name} needs a target other than its source.")
        map_identity, reduce_identity = self.build_identities()
        suffix = self._pairs_suffix(reduce_identity)
        with closing(as_store(self.target).sibling(suffix, "_id")) as pairs:
            mapping = MapPhase(self.source, pairs, self.mappers, self.combiner)
            mapping.join(self, map_identity)
            with Records(mapping.build_described(), take_over=take_over) as records:
                owner = records.target.owner
                has_run_before = records.before.name == map_identity.name
        reducing = ReducePhase(pairs, self.target, self.reducer, self.combiner)
        reducing.join(self, replace(reduce_identity, part_of=owner, pairs=suffix))
        if not has_run_before:
            # Opening the records refuses another builder's target, before anything is mapped.
            with Records(reducing.build_described(), take_over=take_over):
                pass
        return mapping, reducing

    def _pairs_suffix(self, identity: Identity) -> str:
        """Name the store of pairs after the builder. It keeps that name through a rename."""
        records = self._records_of_map_reduces()
        for record in records:
            if record.name == identity.name:
                return record.pairs
        own_suffix = PAIRS_PREFIX + digest(self.name, DIGEST_LENGTH)
        with closing(as_store(self.target).sibling(own_suffix, "_id")) as store:
            if store.query_one(properties=["_id"]):
                return own_suffix
        # This may be a renamed builder, which the map phase can tell only among the old pairs.
        listed = {each.given_name for each in self.build_listed()}
        unlisted = [record for record in records if record.given_name not in listed]
        predecessors = [each for each in unlisted if each.scope_digest == identity.scope_digest]
        if not self.shares_target:
            predecessors += unlisted
        return predecessors[0].pairs if predecessors else own_suffix

    def _records_of_map_reduces(self) -> list[manifest.Manifest]:
        """Return them from the target's manifest, or none if the login may not read that."""
        with (
            suppress(StoreConfigurationError),
            closing(as_store(self.target).sibling(manifest.SUFFIX, manifest.KEY)) as store,
        ):
            return [record for record in manifest.read_manifests(store) if record.pairs]
        return []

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
