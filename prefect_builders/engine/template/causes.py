"""Why the items of a template's plan are to be built, in the form that its report keeps."""

from __future__ import annotations

from prefect_builders.engine.report import Cause
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.incremental.manifest.shown_values import changes_in_words
from prefect_builders.incremental.plan import Reason, first_few

_NOT_BUILT = (Reason.KEPT, Reason.ORPHAN, Reason.SUPERSEDED)


def causes_of(plan: RunPlan) -> tuple[Cause, ...]:
    """Count the stale items by reason. Those beyond a run's limit are among them."""
    findings = plan.findings
    counts = {
        reason: count for reason, count in findings.counts.items() if reason not in _NOT_BUILT
    }
    # The planner also counts the failures that it does not try again.
    counts[Reason.FAILED] = min(counts[Reason.FAILED], len(findings.work) - findings.fresh)
    return tuple(
        Cause(reason, count, _detail(plan, reason)) for reason, count in counts.items() if count
    )


def _detail(plan: RunPlan, reason: Reason) -> str:
    """Name the look-ups or the parts of the builder that have changed."""
    records = plan.records
    if reason is Reason.LOOKUP_CHANGED:
        return ", ".join(sorted(plan.findings.lookups))
    if reason is not Reason.BUILDER_CHANGED:
        return ""
    parts = changes_in_words(records.definition.builder, records.fingerprint, records.before)
    return first_few(parts)
