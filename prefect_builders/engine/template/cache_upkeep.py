"""What a run does to a builder's cache before its first chunk, and what `prune` does to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain

from prefect_builders.calls import cache
from prefect_builders.calls.cache import Cache, copy_entries
from prefect_builders.calls.helpers import uses
from prefect_builders.calls.helpers.entries import HelperEntries
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.encrypted_fields import refuse_if_decrypting
from prefect_builders.engine.template.call_plan import entries_of, opened_cache, vouched_versions
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.gone_items import forget_gone_items
from prefect_builders.incremental.reads.helper_versions import HELPER_PART
from prefect_builders.incremental.spool import Spool
from prefect_builders.stores import MemoryStore


def prepare_calls(definition: TemplateDefinition, plan: RunPlan) -> None:
    """Prepare the stores in which the workers share their limits and their cache.

    Raises `ConfigurationError` if there is no place for them. With `keep_results`, this also
    carries the cached results over to the new code.
    """
    has_helpers = bool(plan.records.fingerprint.permit.helpers)
    if not (definition.function.needs_shared_state or has_helpers):
        return
    if not (len(plan.findings.work) or plan.options.keep_results):
        return
    if has_helpers:
        refuse_if_decrypting(definition, "its cache", "Take @cached off its helpers.")
    target = plan.records.target.store
    with opened_cache(definition, plan) as result_cache:
        if not plan.records.lasting or (target.shared and not result_cache.store.shared):
            raise ConfigurationError(
                f"{definition.name} cannot write beside {target.name}, where concurrency, "
                "rate_limit, cache_on and @cached keep their state. Use a MongoDB or SQLite "
                "target, with a login that may create collections, or leave those options out."
            )
        if not (definition.function.cache_on or has_helpers):
            return
        result_cache.store.prepare([cache.KEY])
        if has_helpers:
            with closing(uses.uses_store(target)) as store:
                store.prepare([uses.KEY])
        if isinstance(result_cache.store, MemoryStore) and not target.in_memory:
            message = "The cache ends with this process, as %s has no place for it."
            definition.logger.warning(message, target.name)
        if plan.options.keep_results and not plan.options.full:
            _carry_over(definition, plan, result_cache)


def changed_helpers(plan: RunPlan) -> dict[str, str]:
    """Return the digest that each helper had at the last whole run, if it has another one now."""
    recorded = {pair[0]: pair[1] for pair in plan.records.before.parts}
    changed = {}
    for name, version in plan.records.fingerprint.permit.helpers.items():
        earlier = recorded.get(HELPER_PART + name, version.digest)
        if earlier != version.digest:
            changed[name] = earlier
    return changed


def _carry_over(definition: TemplateDefinition, plan: RunPlan, result_cache: Cache) -> None:
    """Copy the results that `keep_results` vouches for, so that they count as the new code's.

    This comes before the documents get new marks, as the old marks say which results those are.
    """
    helpers = HelperEntries(result_cache.store, plan.tag.owner)
    for name, old in changed_helpers(plan).items():
        new = plan.records.fingerprint.permit.helpers[name].digest
        copy_entries(result_cache.store, helpers.keys_to_carry(name, old, new), {"version": new})
    if definition.function.cache_on:
        kept = ((key, 0, hint) for key, _, hint in plan.findings.kept)
        work = chain(kept, plan.findings.work)
        lineage = plan.records.lineage
        items = entries_of(definition.function, lineage, result_cache, work, vouched_versions(plan))
        keys = ((item.earlier_entry, item.entry) for item in items if item.earlier_entry)
        copy_entries(result_cache.store, keys, {})


def prune(definition: TemplateDefinition, plan: RunPlan, before: datetime | None = None) -> int:
    """Remove the entries that a build from nothing would not use, and return their number.

    Those that were made from the time `before` on are kept.
    """
    with opened_cache(definition, plan) as result_cache:
        return result_cache.prune(_needed_entries(definition, plan, result_cache), before)


def _needed_entries(
    definition: TemplateDefinition, plan: RunPlan, result_cache: Cache
) -> Iterator[str]:
    """Yield the key of each cached result, of the function or a helper, that an item uses now."""
    lineage = plan.records.lineage
    versions = plan.records.fingerprint.permit.helpers
    helpers = HelperEntries(result_cache.store, plan.tag.owner)
    with (
        closing(uses.uses_store(plan.records.target.store)) as store,
        closing(Spool[str]()) as results,
    ):
        if definition.function.cache_on:
            work = ((key, 0, hint) for key, _, hint in lineage.expected_keys())
            for item in entries_of(definition.function, lineage, result_cache, work):
                results.add(item.entry)
        yield from results
        forget_gone_items(plan.records, store, {"owner": plan.tag.owner}, "key")
        if versions:
            of_items = uses.UseLog(store, plan.tag.owner).calls_in_use()
            for call in chain(of_items, uses.calls_behind(result_cache.store, results)):
                if call.helper in versions:
                    yield helpers.key_of(call, versions[call.helper].digest)
