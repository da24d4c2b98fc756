"""How many calls a plan takes, and chunks that are cut so that it takes no more.

Items with equal inputs go into one chunk, so no two workers ever pay for the same input.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from prefect_builders import limits
from prefect_builders.calls import cache
from prefect_builders.calls.cache import Cache, cache_store
from prefect_builders.calls.function import Function, Input
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import pages
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.values import order_key


class CostedItem(NamedTuple):
    """An item to build, and what it will cost.

    Attributes
    ----------
    has_new_input : bool
        Whether its input differs from that of the item before it, so that a chunk may begin here.
    needs_call : bool
        Whether the function has to be given its input.
    is_saved : bool
        Whether it gets its result from the cache, or from another item's call.
    """

    work: Work
    has_new_input: bool = True
    needs_call: bool = True
    is_saved: bool = False


class ItemEntry(NamedTuple):
    """An item to build, and its entry in the cache. That is empty if the item cannot be built."""

    entry: str
    work: Work


class CallPlan:
    """The plan's work, cut into about so many chunks, whose batches are as full as can be.

    Attributes
    ----------
    calls, saved : int
        The calls to make if none fails, and the items that the cache saves from needing one.
    sizes : list of int
        The number of items in each chunk.
    """

    def __init__(self, function: Function, items: Spool[CostedItem], chunks: int) -> None:
        self.calls = 0
        self.saved = 0
        self.sizes: list[int] = []
        self._items = items
        self._cut(function.batch_size or 1, math.ceil(len(items) / chunks))

    def _cut(self, batch_size: int, wanted_size: int) -> None:
        largest = max(limits.LARGEST_CALL_CHUNK, 2 * wanted_size, batch_size)
        size = 0
        in_last_batch = 0  # The inputs in the chunk's last batch, or 0 if that batch is full.
        for item in self._items:
            is_good_cut = size >= wanted_size and item.has_new_input and not in_last_batch
            if is_good_cut or size >= largest:
                self.sizes.append(size)
                size = 0
                in_last_batch = 0
            size += 1
            if item.is_saved:
                self.saved += 1
            if item.needs_call:
                if not in_last_batch:
                    self.calls += 1
                in_last_batch = (in_last_batch + 1) % batch_size
        if size:
            self.sizes.append(size)

    def chunks(self) -> Iterator[list[Work]]:
        work = (item.work for item in self._items)
        return (list(islice(work, size)) for size in self.sizes)


@contextmanager
def planned_calls(
    definition: TemplateDefinition, plan: RunPlan, chunks: int = 1
) -> Iterator[CallPlan]:
    """Work out the plan's calls. With a cache, this reads the items. Nothing is written."""
    function = definition.function
    function.check()
    if function.cache_on:
        costed = _in_order_of_input(definition, plan)
    else:
        costed = (CostedItem(work) for work in plan.findings.work)
    with closing(Spool[CostedItem]()) as items:
        for item in costed:
            items.add(item)
        yield CallPlan(function, items, max(1, chunks))


def _in_order_of_input(definition: TemplateDefinition, plan: RunPlan) -> Iterator[CostedItem]:
    _check_cached_fields(definition, plan)
    with _opened_cache(definition, plan) as known:
        entries = entries_of(definition.function, plan.records.lineage, known, plan.findings.work)
        previous = ""
        for page in pages(sort_on_disk(entries, attrgetter("entry"))):
            cached = known.present([entry for entry, _ in page])
            for entry, work in page:
                if not entry:
                    yield CostedItem(work, needs_call=False)
                    continue
                has_new_input = entry != previous
                needs_call = has_new_input and entry not in cached
                yield CostedItem(work, has_new_input, needs_call, is_saved=not needs_call)
                previous = entry


def entries_of(
    function: Function, lineage: Lineage, known: Cache, work: Iterable[Work]
) -> Iterator[ItemEntry]:
    """Read the items, and yield the entry of each, in the order of `work`."""
    for page in pages(work):
        entries = {}
        wanted = [(key, hint) for key, _, hint in page]
        for key, stamp, item, problem in lineage.read_to_build(wanted):
            if not problem:
                with suppress(InvalidDocument):
                    entry, _ = known.entry_for(Input(function.visible(item), answers_of(stamp)))
                    entries[order_key(key)] = entry
        for key, flags, hint in page:
            yield ItemEntry(entries.get(order_key(key), ""), (key, flags, hint))


@contextmanager
def _opened_cache(definition: TemplateDefinition, plan: RunPlan) -> Iterator[Cache]:
    with closing(cache_store(plan.records.target.store)) as store:
        yield Cache(store, definition, plan.tag, afresh=plan.options.full)


def _check_cached_fields(definition: TemplateDefinition, plan: RunPlan) -> None:
    """Refuse a misspelt field, with which all items would have one input and get one result."""
    if not len(plan.findings.work) or "get_items" in definition.overrides:
        return
    store = plan.records.lineage.sources[0].store
    for field in definition.function.cache_on or ():
        if store.query_one({field: {"$exists": True}}, [store.key]) is None:
            raise ConfigurationError(
                f"cache_on names {field!r}, which no document in {store.name} has. "
                "Check its spelling, or leave it out."
            )


def prepare_calls(definition: TemplateDefinition, plan: RunPlan) -> None:
    """Make sure that all the workers will share the limits and the cache."""
    if not (definition.function.needs_shared_state and len(plan.findings.work)):
        return
    target = plan.records.target.store
    with _opened_cache(definition, plan) as known:
        if not plan.records.lasting or (target.shared and not known.store.shared):
            raise ConfigurationError(
                f"{definition.name} cannot write beside {target.name}, where concurrency, "
                "rate_limit and cache_on keep their state. Use a MongoDB or SQLite target, with a "
                "login that may create collections, or leave those options out."
            )
        if definition.function.cache_on:
            known.store.prepare([cache.KEY])
            if isinstance(known.store, MemoryStore) and not isinstance(target, MemoryStore):
                message = "The cache ends with this process, as %s has no place for it."
                definition.logger.warning(message, target.name)


def prune(definition: TemplateDefinition, plan: RunPlan) -> int:
    """Remove the entries that a build from nothing would not use, and return their number."""
    lineage = plan.records.lineage
    work: Iterable[Work] = ()
    if definition.function.cache_on:
        work = ((key, 0, hint) for key, _, hint in lineage.expected_keys())
    with _opened_cache(definition, plan) as known:
        needed = entries_of(definition.function, lineage, known, work)
        return known.prune(entry for entry, _ in needed)
