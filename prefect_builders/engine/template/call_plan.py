"""Counting the calls of a batched or cached function, and cutting chunks that waste none.

Items with equal inputs go into one chunk, so no two workers ever pay for the same input. Chunks end
where a batch is full. `chunks.py` takes its chunks from `planned_calls`, and `plan` shows the
counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.calls import usage
from prefect_builders.calls.cache import Cache, cache_store
from prefect_builders.calls.function import Function, Input
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.lookups.answers import answers_of
from prefect_builders.incremental.marks import parse_tag
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import pages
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
    """An item to build, and its entry in the cache. That is empty if the item cannot be built.

    `earlier_entry` is the entry that other code would have for it, if that code's results are kept.
    """

    entry: str
    work: Work
    earlier_entry: str = ""


EarlierVersions = Callable[[list[Any]], dict[Any, str]]
"""Takes items' keys, and returns a fingerprint for some of those items, by their `order_key`."""


class CallPlan:
    """The plan's work, cut into about so many chunks, whose batches are as full as can be.

    Attributes
    ----------
    calls, saved : int
        The calls to make if none fails, and the items that the cache saves from needing one.
    sizes : list of int
        The number of items in each chunk.
    """

    def __init__(self, batch_size: int, items: Spool[CostedItem], chunks: int) -> None:
        self.calls = 0
        self.saved = 0
        self.sizes: list[int] = []
        self._items = items
        self._cut(batch_size, math.ceil(len(items) / chunks))

    def _cut(self, batch_size: int, wanted_size: int) -> None:
        """Work out the chunks' sizes, and count the calls and the saved items on the way."""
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
        yield CallPlan(_batch_size(function, plan), items, max(1, chunks))


def _batch_size(function: Function, plan: RunPlan) -> int:
    """Return the size of a batch, which earlier runs may have found to be less than was asked."""
    if not function.batch_size:
        return 1
    if not (plan.records.lasting and len(plan.findings.work)):
        return function.batch_size
    with closing(plan.records.target.store.sibling(usage.SUFFIX, usage.KEY)) as store:
        learned = usage.SharedUsage(store, plan.tag.owner).read().batch_sizes
    return learned.best(function.batch_size)


def _in_order_of_input(definition: TemplateDefinition, plan: RunPlan) -> Iterator[CostedItem]:
    """Yield the plan's items with their costs, sorted so that equal inputs are neighbours."""
    _check_cached_fields(definition, plan)
    with opened_cache(definition, plan) as result_cache:
        lineage = plan.records.lineage
        work = plan.findings.work
        entries = entries_of(
            definition.function, lineage, result_cache, work, vouched_versions(plan)
        )
        previous = ""
        for page in pages(sort_on_disk(entries, attrgetter("entry"))):
            earlier_entries = [item.earlier_entry for item in page if item.earlier_entry]
            cached = result_cache.present([item.entry for item in page] + earlier_entries)
            cached.update(item.entry for item in page if item.earlier_entry in cached)
            for entry, item_work, _ in page:
                if not entry:
                    yield CostedItem(item_work, needs_call=False)
                    continue
                has_new_input = entry != previous
                needs_call = has_new_input and entry not in cached
                yield CostedItem(item_work, has_new_input, needs_call, is_saved=not needs_call)
                previous = entry


def vouched_versions(plan: RunPlan) -> EarlierVersions | None:
    """Return a function that finds the earlier fingerprint with which each item was built.

    Only a run with `keep_results` accepts the results of earlier code. For any other, return None.
    """
    if plan.options.full or not plan.options.keep_results:
        return None

    def versions_of(keys: list[Any]) -> dict[Any, str]:
        versions = {}
        for key, text in plan.records.target.tags(keys):
            tag = parse_tag(text) if text else plan.tag
            if tag.owner == plan.tag.owner and tag.fingerprint != plan.tag.fingerprint:
                versions[order_key(key)] = tag.fingerprint
        return versions

    return versions_of


def entries_of(
    function: Function,
    lineage: Lineage,
    known: Cache,
    work: Iterable[Work],
    earlier_versions: EarlierVersions | None = None,
) -> Iterator[ItemEntry]:
    """Read the items, and yield the entry of each, in the order of `work`."""
    for page in pages(work):
        entries = {}
        earlier_entries = {}
        versions = earlier_versions([key for key, _, _ in page]) if earlier_versions else {}
        wanted = [(key, hint) for key, _, hint in page]
        for key, stamp, item, problem in lineage.read_to_build(wanted):
            if not problem:
                with suppress(InvalidDocument):
                    given = Input(function.visible(item), answers_of(stamp))
                    entries[order_key(key)], _ = known.entry_for(given)
                    if version := versions.get(order_key(key)):
                        earlier_entries[order_key(key)], _ = known.entry_for(given, version)
        for key, flags, hint in page:
            entry = entries.get(order_key(key), "")
            yield ItemEntry(entry, (key, flags, hint), earlier_entries.get(order_key(key), ""))


@contextmanager
def opened_cache(definition: TemplateDefinition, plan: RunPlan) -> Iterator[Cache]:
    """Open the builder's cache for the length of the block."""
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
