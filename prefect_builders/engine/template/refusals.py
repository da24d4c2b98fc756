"""The reasons for which a template's run stops before it writes, or before it removes anything.

`TemplateRun` calls `refuse_unsafe_plan` once it has planned. `Ending` calls `excess_removals` again
after the last chunk, as more items may have vanished by then.
"""

from __future__ import annotations

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.overlaps import FurtherPass
from prefect_builders.engine.template.needless_rebuilds import refuse_needless_rebuild
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.policy import PEAK_MINUTES, RecentPeaks, RunPolicy
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest.record import refuse_other_version
from prefect_builders.incremental.manifest.release_note import NeedsRelease, no_longer_staged
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE, too_many_removals


class TooMuchLost(ConfigurationError):
    """The sources have lost more than the builder's `max_delete` allows."""


def refuse_unsafe_plan(definition: TemplateDefinition, plan: RunPlan, policy: RunPolicy) -> None:
    """Raise if the plan would undo a newer run, remove too much, or rebuild for no good reason."""
    records = plan.records
    _refuse_to_bypass_releases(records)
    continues_earlier_run = policy.last_version or isinstance(plan.options, FurtherPass)
    if continues_earlier_run and records.before.name:
        refuse_other_version(records.before, [records.manifest.version, policy.last_version])
    if refusal := excess_removals(plan, policy.peaks) or _shrinkage(plan, policy.peaks):
        raise TooMuchLost(f"{refusal} Nothing was changed.")
    refuse_needless_rebuild(definition, plan)


def _refuse_to_bypass_releases(records: Records) -> None:
    """Raise if the run would write what only a release may, or would undo one."""
    name = records.manifest.given_name
    store = records.target.store
    if store.live is not None and not store.exists():
        raise no_longer_staged(name)
    if records.needs_release:
        raise NeedsRelease(
            f"{name} has staged=True and a new fingerprint, so it is not built in place. Release "
            "it with `run`, or with `run --stage` and `publish`. Nothing was changed."
        )
    if barred := records.barred:
        raise barred.refusal(name)
    records.before.release.refuse_during_swap(name)


def excess_removals(plan: RunPlan, peaks: RecentPeaks, gone: int = 0) -> str:
    """Say why the run would remove more than `max_delete` allows, or return "".

    `gone` is the number of items that vanished while the run was building.
    """
    if plan.options.allow_deletes or plan.options.limit:  # A limited run removes nothing.
        return ""
    refusal = too_many_removals(plan.records, plan.findings, gone)
    return refusal or _losses_since_peak(plan, peaks.items, gone)


def _losses_since_peak(plan: RunPlan, peak: int, gone: int) -> str:
    """Say why too many items have gone over the recent rounds of a watch, or return ""."""
    definition = plan.records.definition
    if definition.archive or not (plan.findings.removals or gone):
        return ""
    lost = peak - plan.findings.items + gone
    if not peak or lost <= max(ALWAYS_REMOVABLE, definition.max_delete * peak):
        return ""
    return (
        f"{definition.name} would have lost {lost:,} of its {peak:,} items within {PEAK_MINUTES} "
        f"minutes, which is more than max_delete={definition.max_delete:g} allows. Check that the "
        "source is whole. If this is meant, do a run with --allow-deletes."
    )


def _shrinkage(plan: RunPlan, peaks: RecentPeaks) -> str:
    """Say why an input has shrunk too much since the last run or its recent peak, or return ""."""
    if plan.options.allow_deletes:
        return ""
    return plan.shrinkage() or plan.shrinkage(peaks.inputs)


def sizes_to_hold(plan: RunPlan) -> dict[str, tuple[int, int]]:
    """Return each input's planned size, and the fewest documents that it may have in the run."""
    if plan.options.allow_deletes:
        return {}
    max_delete = plan.records.definition.max_delete
    items = len(plan.findings.work)
    sizes = {}
    for role, size in plan.sizes.items():
        if fewest := input_sizes.fewest_allowed(size.documents, max_delete, items):
            sizes[role] = (size.documents, fewest)
    return sizes
