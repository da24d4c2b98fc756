"""Stopping a run, before it writes, whose rebuild is probably not what the user wants.

There are two such rebuilds. One is caused by a value that differs each time the file is loaded, so
that every run would rebuild everything. The other is an edit of the code that would repeat many
cached or rate-limited calls, which may cost money. `refusals.py` asks here.
"""

from __future__ import annotations

import math

from prefect_builders.calls.helpers.entries import HelperEntries
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.module_state import differs_between_loads
from prefect_builders.engine.template.cache_upkeep import changed_helpers
from prefect_builders.engine.template.call_plan import opened_cache, planned_calls
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.second_load import unrepeatable_parts
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.plan import Reason, first_few

CALLS_WITHOUT_ASKING = 1_000
"""The most cached or rate-limited calls that an edit of the code, or an upgrade, may repeat."""
_INPUTS = ("parameter ", "setting ", "environment variable ", "file ")
"""The labels of the parts that are given to the code, and are no part of it."""


def refuse_needless_rebuild(definition: TemplateDefinition, plan: RunPlan) -> None:
    """Raise `ConfigurationError` unless the user has chosen `full` or `keep_results`."""
    stale = plan.findings.counts[Reason.BUILDER_CHANGED]
    if not stale or plan.options.full or plan.options.keep_results:
        return
    before = plan.records.before
    fingerprint = plan.records.fingerprint
    changed = before.changed_parts(fingerprint)
    if unrepeatable := unrepeatable_parts(definition.builder, fingerprint, changed):
        raise differs_between_loads(definition.name, unrepeatable[0])
    if _only_code_has_changed(plan, changed):
        _refuse_many_calls(definition, plan, stale, changed)


def _only_code_has_changed(plan: RunPlan, changed: list[str]) -> bool:
    """Say whether the fingerprint differs only in code, and not in an input or the version.

    `changed` is empty if no run has got as far as to record the parts.
    """
    fingerprint = plan.records.fingerprint
    if fingerprint.reads_changed(plan.records.before.parts):
        return False
    if "version" in fingerprint.parts and ("version" in changed or not changed):
        return False
    # An input that has come or gone did so because the code has changed.
    in_both_versions = fingerprint.parts.keys() & {name for name, _ in plan.records.before.parts}
    return not any(part.startswith(_INPUTS) and part in in_both_versions for part in changed)


def _refuse_many_calls(
    definition: TemplateDefinition, plan: RunPlan, stale: int, changed: list[str]
) -> None:
    """Raise if the rebuild would repeat more than `CALLS_WITHOUT_ASKING` calls."""
    calls = "calls"
    other_way = ""
    if plan.records.fingerprint.permit.helpers:
        repeated = _repeated_helper_calls(definition, plan)
        calls = f"calls of {', '.join(changed_helpers(plan))}"
        other_way = (
            "That repeats the calls of every cached helper. To repeat only those of one, give it "
            "a new version, as in @cached(version=2). "
        )
    else:
        repeated = _repeated_function_calls(definition, plan, stale)
    if repeated <= CALLS_WITHOUT_ASKING:
        return
    named = first_few(changed) or "its code"
    raise ConfigurationError(
        f"{definition.name} would repeat {repeated:,} {calls}, only because this has changed: "
        f"{named}. If the results still hold, run it once with --keep-results (keep_results=True). "
        f"To make the calls, run it with --full (full=True). {other_way}Nothing was changed."
    )


def _repeated_function_calls(definition: TemplateDefinition, plan: RunPlan, stale: int) -> int:
    """Count the repeated calls of a cached or rate-limited function. Few are counted roughly."""
    function = definition.function
    if not (function.cache_on or function.rate_limit):
        return 0
    function.check()
    repeated = math.ceil(stale / (function.batch_size or 1))
    if repeated <= CALLS_WITHOUT_ASKING:
        return repeated
    with planned_calls(definition, plan) as calls:  # the cache, or a limit, may save some
        return min(repeated, calls.calls)


def _repeated_helper_calls(definition: TemplateDefinition, plan: RunPlan) -> int:
    """Count the results that changed helpers had, less those that their new versions have."""
    repeated = 0
    with opened_cache(definition, plan) as result_cache:
        entries = HelperEntries(result_cache.store, plan.tag.owner)
        for name, old in changed_helpers(plan).items():
            new = plan.records.fingerprint.permit.helpers[name]
            if not new.is_declared:
                repeated += max(0, entries.count(name, old) - entries.count(name, new.digest))
    if plan.options.limit:
        return min(repeated, plan.options.limit)
    return repeated
