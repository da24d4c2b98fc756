"""How many calls a plan takes, and chunks that are cut so that it takes no more.

Items with equal inputs go into one chunk, so no two workers ever pay for the same input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from prefect_builders import limits
from prefect_builders.calls import cache
from prefect_builders.calls.cache import Cache
from prefect_builders.calls.function import Function, Input
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.protocol import TemplateBuilder
from prefect_builders.engine.template.planning import Planned
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import pages
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.values import order_key


class Step(NamedTuple):
    """An item to build. It is `paid` if it is the first with its input, which the cache lacks."""

    work: Work
    is_first: bool = True
    paid: bool = True
    saved: bool = False


class CallPlan:
    """The plan's work, in the order in which it is cut into chunks.

    Attributes
    ----------
    calls, saved : int
        The calls to make if none fails, and the items that the cache saves from needing one.
    sizes : list of int
        The number of items in each chunk.
    """

    def __init__(self, function: Function, steps: Spool[Step], chunks: int) -> None:
        self._steps = steps
        self.calls = self.saved = 0
        self.sizes: list[int] = []
        batch, size = function.batch_size or 1, math.ceil(len(steps) / chunks)
        largest, paid = max(limits.LARGEST_CALL_CHUNK, 2 * size, batch), 0
        for step in steps:
            full = self.sizes and self.sizes[-1] >= size and step.is_first and not paid % batch
            if full or not self.sizes or self.sizes[-1] >= largest:
                self.sizes.append(paid := 0)
            self.sizes[-1] += 1
            self.calls += step.paid and not paid % batch
            self.saved += step.saved
            paid += step.paid

    def chunks(self) -> Iterator[list[Work]]:
        work = (step.work for step in self._steps)
        return (list(islice(work, size)) for size in self.sizes)


@contextmanager
def planned_calls(builder: TemplateBuilder, plan: Planned, chunks: int = 1) -> Iterator[CallPlan]:
    """With a cache, this reads the items to build. Nothing is written."""
    function = builder.build_function()
    function.check()
    with closing(Spool[Step]()) as steps:
        work = plan.findings.work
        for step in _by_input(builder, plan) if function.cache_on else map(Step, work):
            steps.add(step)
        yield CallPlan(function, steps, max(1, chunks))


def _by_input(builder: TemplateBuilder, plan: Planned) -> Iterator[Step]:
    _check_cached_fields(builder, plan)
    with opened_cache(plan) as known:
        found = entries_of(
            builder.build_function(), plan.records.lineage, known, plan.findings.work
        )
        last = ""
        for page in pages(sort_on_disk(found, itemgetter(0))):
            present = known.present([entry for entry, _ in page])
            for entry, work in page:
                is_first, last = entry != last or not entry, entry
                paid = bool(entry) and is_first and entry not in present
                yield Step(work, is_first, paid, saved=bool(entry) and not paid)


def entries_of(
    function: Function, lineage: Lineage, known: Cache, work: Iterable[Work]
) -> Iterator[tuple[str, Work]]:
    """Each item's entry in the cache. It is empty for an item that cannot be built."""
    for page in pages(work):
        entries = {}
        for key, stamp, item, problem in lineage.read_to_build([each[::2] for each in page]):
            with suppress(InvalidDocument):
                if not problem:
                    given = Input(function.visible(item), answers_of(stamp))
                    entries[order_key(key)] = known.entry_for(given)[0]
        yield from ((entries.get(order_key(each[0]), ""), each) for each in page)


@contextmanager
def opened_cache(plan: Planned) -> Iterator[Cache]:
    with closing(plan.records.target.store.sibling(cache.SUFFIX, cache.KEY)) as store:
        codecs = cache.InputCodecs.of(plan.records.builder)
        yield Cache(store, plan.tag, afresh=plan.options.full, codecs=codecs)


def _check_cached_fields(builder: TemplateBuilder, plan: Planned) -> None:
    """With a misspelt field, all items would have one input, and so get one result."""
    if not len(plan.findings.work) or attribute_use.overrides(builder, "get_items"):
        return
    store = plan.records.lineage.sources[0].store
    fields: Sequence[str] = builder.build_function().cache_on or ()
    for field in fields:
        if store.query_one({field: {"$exists": True}}, [store.key]) is None:
            raise ConfigurationError(
                f"cache_on names {field!r}, which no document in {store.name} has. "
                "Check its spelling, or leave it out."
            )


def prepare_calls(builder: TemplateBuilder, plan: Planned) -> None:
    """See to it that all the workers will share the limits and the cache."""
    function, target = builder.build_function(), plan.records.target.store
    if not (function.needs_shared_state and len(plan.findings.work)):
        return
    with opened_cache(plan) as known:
        if not plan.records.lasting or (target.shared and not known.store.shared):
            raise ConfigurationError(
                f"{builder.name} cannot write beside {target.name}, where concurrency, rate_limit "
                "and cache_on keep their state. Use a MongoDB or SQLite target, with a login that "
                "may create collections, or leave those options out."
            )
        if function.cache_on:
            known.store.prepare([cache.KEY])
            if isinstance(known.store, MemoryStore) and not isinstance(target, MemoryStore):
                message = "The cache ends with this process, as %s has no place for it."
                builder.logger.warning(message, target.name)


def prune(builder: TemplateBuilder, plan: Planned) -> int:
    """Remove the entries that a build from nothing would not use."""
    function, lineage = builder.build_function(), plan.records.lineage
    with opened_cache(plan) as known:
        work = ((key, 0, hint) for key, _, hint in lineage.expected_keys() if function.cache_on)
        return known.prune(entry for entry, _ in entries_of(function, lineage, known, work))
