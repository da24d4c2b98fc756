"""Working out what a run has to do: find the candidates, and compare them. It writes nothing.

`find_work` is the planner's entry point, and `as_plan` turns its findings into a `Plan`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes import candidates as changes
from prefect_builders.incremental.changes.content_comparison import ContentComparison
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.plan import Plan, Reason, first_few
from prefect_builders.incremental.planner.comparison import Comparison
from prefect_builders.incremental.planner.findings import Findings, WorkFlag
from prefect_builders.incremental.planner.foreign import ForeignDocuments
from prefect_builders.incremental.protocol import PlannerOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.leftovers import Fate, sort_leftovers, too_many_removals
from prefect_builders.incremental.target.orphans import no_place_for_orphans
from prefect_builders.pages import pages


def find_work(
    records: Records,
    options: PlannerOptions,
    tag: Tag,
    reading: FeedReading,
    on_work: Callable[[int], None] = lambda count: None,
    is_due: Callable[[Any], bool] = lambda key: True,
) -> Findings:
    """Compare the target with the sources, for a run that would write `tag`.

    `is_due` says whether a failed item has waited long enough to be tried again. The caller must
    close the findings.
    """
    lineage = records.lineage
    retry_failed = options.retry_failed
    if retry_failed is None:
        retry_failed = records.definition.retry_failed

    def should_retry(key: Any) -> bool:
        return retry_failed and is_due(key)

    with ExitStack() as on_error:
        findings = on_error.enter_context(closing(Findings(options.limit, on_work)))
        with closing(ForeignDocuments(records, options, findings)) as foreign:
            comparison = Comparison(lineage, tag, options, findings, foreign, should_retry)
            if _has_other_keys(records, options):
                findings.start_over = True
                for expected in lineage.expected_keys():
                    comparison.build(expected, Reason.BUILDER_CHANGED, WorkFlag.NEW.value)
            else:
                comparison.compare(_candidates(records, options, tag, reading, findings))
            foreign.settle(comparison.build)
        _count_leftovers(records, findings)
        findings.advice += records.fingerprint.advice()
        if reading.scan_because and len(findings.work):
            findings.advice += lineage.advice()
        findings.notes += _notes(records, findings)
        on_error.pop_all()
    return findings


def _candidates(
    records: Records, options: PlannerOptions, tag: Tag, reading: FeedReading, findings: Findings
) -> changes.Candidates:
    """Return the keys that may be stale, each with what is expected and what is stored."""
    if reading.scan_because:
        candidates = changes.scan(records, tag, options.query, reading.by_content)
    else:
        candidates = changes.from_feeds(records, reading, findings)
    candidates = changes.with_expired(candidates, records, reading)
    return ContentComparison(records, reading, tag, options, findings).corrected(candidates)


def _has_other_keys(records: Records, options: PlannerOptions) -> bool:
    """Return whether the builder's documents have another key field, so that none can be kept."""
    target = records.target
    keys = records.manifest.keys
    # A record without a name was never stored, so then only the documents can tell.
    changed = records.before.keys != keys if records.before.name else target.has_unreachable()
    for record in records.ownership.manifests:
        if record.owner in target.replaced and record.keys != keys:
            changed = True
    if not changed or not any(tag.owner in target.owners for tag in target.all_tags()):
        return False
    if not options.take_over or options.query or options.limit:
        raise ConfigurationError(
            f"{records.manifest.given_name} built its documents in {target.name} with another key "
            "field, or as another kind of builder. Put key= back, or run all of it with "
            "--take-over (take_over=True), which deletes them and builds afresh. Nothing was "
            "changed."
        )
    return True


def _count_leftovers(records: Records, findings: Findings) -> None:
    """Count the leftovers by reason, and list those that the run has to mark or remove."""
    for page in pages(findings.leftovers):
        for key, reason, fate in sort_leftovers(records, page, findings.replaced_owners):
            if fate is Fate.MOVE and not records.lasting:
                raise no_place_for_orphans(records.target)
            findings.count(reason, key)
            if fate in (Fate.DELETE, Fate.MOVE, Fate.MARK):
                findings.removals += 1
            if fate is not Fate.LEAVE:
                findings.unsettled.add(key)


def _notes(records: Records, findings: Findings) -> Iterator[str]:
    """Yield the remarks that a plan shows beside its counts."""
    if parts := records.before.changed_parts(records.fingerprint):
        yield f"changed in the builder: {first_few(parts)}"
    yield from findings.advice
    for name, count in sorted(findings.lookups.items()):
        items = "item" if count == 1 else "items"
        yield f"the look-up {name!r} has another answer for {count:,} {items}"
    if records.by_content:
        yield "the source is not the one that the target was built from, so content was compared"
    if refusal := too_many_removals(records, findings):
        yield refusal


def as_plan(records: Records, findings: Findings, reading: FeedReading) -> Plan:
    """Return the findings in the form that users see."""
    to_delete = findings.counts[Reason.SUPERSEDED]
    if records.definition.orphan_policy.removes:
        to_delete += findings.counts[Reason.ORPHAN]
    return Plan(
        builder=records.definition.name,
        to_build=len(findings.work),
        to_delete=to_delete,
        unchanged=findings.unchanged,
        counts=findings.counts,
        samples=dict(findings.samples),
        notes=tuple(findings.notes),
        method=reading.method,
    )
