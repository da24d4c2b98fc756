"""Working out what a run has to do: find the candidates, and compare them. It writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes import candidates as changes
from prefect_builders.incremental.changes.content_comparison import ContentComparison
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.plan import Plan, Reason
from prefect_builders.incremental.planner.comparison import Comparison
from prefect_builders.incremental.planner.findings import Findings, WorkFlag
from prefect_builders.incremental.planner.foreign import ForeignDocuments
from prefect_builders.incremental.protocol import PlanOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.leftovers import Fate, sort_leftovers, too_many_removals
from prefect_builders.incremental.target.orphans import OrphanPolicy, no_place_for_orphans
from prefect_builders.pages import pages

PARTS_NAMED = 5


def find_work(
    records: Records,
    options: PlanOptions,
    tag: Tag,
    reading: FeedReading,
    on_work: Callable[[int], None] = lambda count: None,
    is_due: Callable[[Any], bool] = lambda key: True,
) -> Findings:
    """Compare the target with the sources, for a run that would write `tag`."""
    builder, lineage = records.builder, records.lineage
    retry_failed = builder.retry_failed if options.retry_failed is None else options.retry_failed
    retries = is_due if retry_failed else lambda key: False
    with ExitStack() as on_error:
        findings = on_error.enter_context(closing(Findings(options.limit, on_work)))
        with closing(ForeignDocuments(records, options, findings)) as foreign:
            comparison = Comparison(lineage, tag, options, findings, foreign, retries)
            if _has_other_keys(records, options):
                findings.start_over = True
                for wants in lineage.expected_keys():
                    comparison.build(wants, Reason.BUILDER_CHANGED, int(WorkFlag.NEW))
            else:
                if reading.scan_because:
                    candidates = changes.scan(records, options.query, reading.by_content)
                else:
                    candidates = changes.from_feeds(records, reading, findings)
                candidates = changes.with_expired(candidates, records)
                by_content = ContentComparison(records, reading, tag, options, findings)
                comparison.compare(by_content.at(candidates))
            foreign.settle(comparison.build)
        _count_leftovers(records, findings)
        findings.advice += records.fingerprint.advice()
        if reading.scan_because and len(findings.work):
            findings.advice += lineage.advice()
        findings.notes += _notes(records, findings)
        on_error.pop_all()
    return findings


def _has_other_keys(records: Records, options: PlanOptions) -> bool:
    """Whether the builder's documents were made with another key field, so that none will do."""
    before, now, target = records.before, records.manifest, records.target
    changed = before.keys != now.keys if before.name else target.has_unreachable()
    replaced = (each for each in records.ownership.manifests if each.owner in target.replaced)
    changed = changed or any(each.keys != now.keys for each in replaced)
    if not (changed and any(tag.owner in target.owners for tag in target.all_tags())):
        return False
    if not options.take_over or options.query or options.limit:
        raise ConfigurationError(
            f"{now.given_name} built its documents in {target.name} with another key field, or as "
            "another kind of builder. Put key= back, or run all of it with --take-over "
            "(take_over=True), which deletes them and builds afresh. Nothing was changed."
        )
    return True


def _count_leftovers(records: Records, findings: Findings) -> None:
    for page in pages(findings.leftovers):
        for key, reason, fate in sort_leftovers(records, page, findings.replaced_owners):
            if fate is Fate.MOVE and not records.lasting:
                raise no_place_for_orphans(records.target)
            findings.count(reason, key)
            findings.removals += fate in (Fate.DELETE, Fate.MOVE, Fate.MARK)
            if fate is not Fate.LEAVE:
                findings.unsettled.add(key)


def _notes(records: Records, findings: Findings) -> Iterator[str]:
    before, fingerprint = records.before, records.fingerprint
    if parts := before.changed_parts(fingerprint):
        more = f" and {len(parts) - PARTS_NAMED} more" if len(parts) > PARTS_NAMED else ""
        yield f"changed in the builder: {', '.join(parts[:PARTS_NAMED])}{more}"
    yield from findings.advice
    for name, count in sorted(findings.lookups.items()):
        yield f"the look-up {name!r} has another answer for {count:,} item{'s' * (count != 1)}"
    if records.by_content:
        yield "the source is not the one that the target was built from, so content was compared"
    if refusal := too_many_removals(records, findings):
        yield refusal


def as_plan(records: Records, findings: Findings, reading: FeedReading) -> Plan:
    builder, counts = records.builder, findings.counts
    deleted = counts[Reason.SUPERSEDED]
    if OrphanPolicy.of(builder).removes:
        deleted += counts[Reason.ORPHAN]
    work, samples, notes = len(findings.work), dict(findings.samples), tuple(findings.notes)
    unchanged = findings.unchanged
    return Plan(
        builder.name, work, deleted, unchanged, counts, samples, notes, method=reading.method
    )
