"""Map-reduce over stores, kept up to date one document at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from prefect_builders.builders import Failure, Options, Plan, Report
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental.fingerprint import digest, source_code
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.identity import DIGEST_LENGTH, Identity
from prefect_builders.incremental.moving_query import declared_query
from prefect_builders.incremental.records import Records
from prefect_builders.mapreduce.phases import Mapper, MapPhase, ReducePhase, Reducer
from prefect_builders.stores import Store, as_store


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
        source: Store,
        target: Store,
        mappers: Sequence[Mapper],
        reducer: Reducer,
        combiner: Reducer | None = None,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(mappers, Sequence) and mappers and all(map(callable, mappers))):
            raise ConfigurationError("mappers must be a list of one or more functions.")
        if not callable(reducer) or not (combiner is None or callable(combiner)):
            raise ConfigurationError("the reducer and the combiner must be functions.")
        source_code.remember_behind(*mappers, reducer, combiner)
        self.source = source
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
            with Records(mapping, take_over=take_over) as records:
                owner = records.target.owner
                is_known = records.before.name == maps.name
        reducing = ReducePhase(pairs, self.target, self.reducer, self.combiner)
        reducing.join(self, replace(reduces, part_of=owner, pairs=suffix))
        if not is_known:
            with Records(reducing, take_over=take_over):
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

    def build_stages(self, options: Options) -> list[tuple[Any, Options]]:
        """The two phases, each with its options."""
        mapping, reducing = self._phases(options.take_over)
        return [(mapping, options), (reducing, replace(options, query=None))]

    def build_unreached(self, options: Options, mapped: Report) -> int:
        """The stale documents that mapping left. Reducing now would publish totals without them."""
        if mapped.errors or not options.query:
            return mapped.unfinished
        mapping, _ = self._phases(options.take_over)
        whole = mapping.plan(retry_failed=False, take_over=options.take_over)
        return max(mapped.unfinished, whole.to_build or 0)

    def run_stages(self, options: Options, run: Callable[[Any, Options], Report]) -> Report:
        """Each phase plans from the stores, so a kill between the two loses nothing."""
        mapping, reducing = self.build_stages(options)
        mapped = run(*mapping)
        not_the_targets = dict.fromkeys(["built", "unchanged", "kept", "deleted", "orphans"], 0)
        report = replace(mapped, builder=self.name, mapped=mapped.built, **not_the_targets)  # type: ignore[arg-type]
        report = replace(report, unfinished=self.build_unreached(options, mapped))
        if report.errors or report.unfinished:
            return report
        reduced = run(*reducing)
        report = replace(report + reduced, seconds=mapped.seconds + reduced.seconds)
        failed = report.failed + report.failed_earlier
        items = failed + sum(each.built + each.unchanged for each in (mapped, reduced))
        ok = mapped.ok and reduced.ok and failed <= options.failures_allowed(items)
        if ok and not options.limit:
            self.finalize()
        return replace(report, ok=ok)

    def plan(self, **options: Any) -> Plan:
        """The documents to map or, if there are none, the keys to reduce."""
        mapping, reducing = self._phases(options.get("take_over", False))
        plan = mapping.plan(**options)
        if plan.to_build or plan.to_delete:
            return plan
        return reducing.plan(**options | {"query": None})

    def failures(self) -> Iterator[Failure]:
        """Source keys that could not be mapped, and then emitted keys that could not be reduced."""
        return chain.from_iterable(phase.failures() for phase in self._phases())

    def get_items(self) -> Iterator[Any]:
        """Not used: each of the two phases has its own items."""
        raise ConfigurationError(f"{self.name} has two phases. Use run() or builder_flow().")

    def update_targets(self, items: list[Any]) -> None:
        self.target.update(items)
