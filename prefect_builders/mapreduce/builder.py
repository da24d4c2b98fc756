"""Map-reduce over stores, kept up to date one document at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from prefect_builders.builders import Failure, Options, Plan, Report
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.start import Staged
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.ownership import find_owner, name_digest
from prefect_builders.mapreduce.pairs import Mapper, MapPhase, ReducePhase, Reducer
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.maggma.adapter import as_store


class MapReduceBuilder(Staged):
    """Maps source documents to `(key, value)` pairs, and reduces each key's values to a document.

    Parameters
    ----------
    source, target : Store
        The target gets one document for each key. The pairs live in a store beside it.
    mappers : list of callable
        The first takes a document and each later one a pair. All yield any number of pairs.
    reducer : callable
        `reducer(key, values)` returns the fields of the key's document. The values come in the
        order of the source's keys.
    combiner : callable, optional
        `combiner(key, values)` returns one value that can stand in for those, such as their sum.
        A key's values are then never held all at once.
    name : str, optional
    version, query, projection, timeout, store_process_time, retry_failed, compare_content
        As for every `Template`.
    """

    version: Any = None

    def __init__(
        self,
        source: Store,
        target: Store,
        mappers: Sequence[Mapper],
        reducer: Reducer,
        combiner: Reducer | None = None,
        *,
        name: str | None = None,
        version: Any = None,
        query: Document | None = None,
        projection: list[str] | None = None,
        store_process_time: bool = True,
        retry_failed: bool = False,
        compare_content: bool = False,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(mappers, Sequence) and mappers and all(map(callable, mappers))):
            raise ConfigurationError("mappers must be a list of one or more functions.")
        if not callable(reducer) or not (combiner is None or callable(combiner)):
            raise ConfigurationError("the reducer and the combiner must be functions.")
        source_code.remember_behind(*mappers, reducer, combiner)
        self.source, self.target = source, target
        self.mappers, self.reducer, self.combiner = list(mappers), reducer, combiner
        self.name = name or getattr(self, "name", type(self).__name__)
        self.version = self.version if version is None else version
        self.query, self.projection, self.compare_content = query, projection, compare_content
        self.store_process_time, self.retry_failed = store_process_time, retry_failed
        super().__init__(source, target, **kwargs)

    def _phases(self) -> tuple[Template, Template]:
        if as_store(self.source).identity == as_store(self.target).identity:
            raise ConfigurationError(f"{self.name} needs a target other than its source.")
        pairs = as_store(self.target).sibling(f"_pairs_{name_digest(self.name)}", "pair")
        shared: Document = {"timeout": self.timeout, "chunk_size": self.chunk_size}
        shared |= {"retry_failed": self.retry_failed, "store_process_time": self.store_process_time}
        reads: Document = {"query": self.query, "projection": self.projection}
        reads |= {"compare_content": self.compare_content}
        mapping = MapPhase(self.source, pairs, self.mappers, self.combiner, **shared, **reads)
        reducing = ReducePhase(pairs, self.target, self.reducer, self.combiner, **shared)
        for phase, word in ((mapping, "map"), (reducing, "reduce")):
            phase.whole = self
            phase.name, phase.version, phase.logger = (
                f"{self.name} {word}",
                self.version,
                self.logger,
            )
        # Another builder of this name may keep its pairs there too.
        owner = find_owner(mapping.name, mapping.build_fingerprint(), mapping.build_lineage())
        reducing.query = {marks.TAG: {"$regex": f"^{marks.FORMAT}:{owner}:"}}
        pairs.close()
        return mapping, reducing

    def run_stages(self, options: Options, run: Callable[[Any, Options], Report]) -> Report:
        """Each phase plans from the stores, so a kill between the two loses nothing."""
        mapping, reducing = self._phases()
        mapped = run(mapping, options)
        report = replace(
            mapped,
            builder=self.name,
            mapped=mapped.built,
            built=0,
            unchanged=0,
            deleted=0,
            orphans=0,
        )
        if mapped.errors:  # reducing now would publish totals of half the data
            return report
        reduced = run(reducing, replace(options, query=None))
        report = replace(report + reduced, seconds=mapped.seconds + reduced.seconds)
        ok = mapped.ok and reduced.ok and report.failed <= options.max_failures
        if ok and not options.limit:
            self.finalize()
        return replace(report, ok=ok)

    def plan(self, **options: Any) -> Plan:
        """The documents to map or, if there are none, the keys to reduce."""
        mapping, reducing = self._phases()
        plan = mapping.plan(**options)
        return (
            plan if plan.to_build or plan.to_delete else reducing.plan(**options | {"query": None})
        )

    def failures(self) -> Iterator[Failure]:
        """Source keys that could not be mapped, and then emitted keys that could not be reduced."""
        return chain.from_iterable(phase.failures() for phase in self._phases())

    def get_items(self) -> Iterator[Any]:
        """Not used: each of the two phases has its own items."""
        raise ConfigurationError(f"{self.name} has two phases. Use run() or builder_flow().")

    def update_targets(self, items: list[Any]) -> None:
        self.target.update(items)
