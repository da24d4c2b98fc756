"""A template's plan, for a run or for a look at what a run would do.

`planned` opens the builder's records, reads the change feeds and compares. A run uses it, and so do
`plan`, `status`, `explain` and `prune`.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from prefect_builders.engine.options import Options
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.changes.own_writes import RemovableIds
from prefect_builders.incremental.changes.read_feeds import changed_while_planning, read_feeds
from prefect_builders.incremental.changes.unsaved import UnsavedProgress
from prefect_builders.incremental.definition import IncrementalDefinition
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.full_run import FullRun
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.planner.input_sizes import InputSize
from prefect_builders.incremental.planner.work import find_work
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.records import Records

SLOW_COMPARISON_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All that a template's run has found out before its first chunk, and needs after its last.

    A run in steps stores it, so each field is a value that `engine/steps/state.py` can store.

    Attributes
    ----------
    options : Options
        The run's options, with `full` set if it goes on with an unfinished full rebuild.
    tag : Tag
        What the run writes in its marks.
    sizes : dict
        The size of each input that items can outlive, by its role.
    writer : str
        The id by which runs that overlap this one learn of it. Empty if they need not.
    removable_ids : RemovableIds
        The target's documents that the run may delete.
    witnesses : tuple
        Some keys that have documents already, by which the run notices a dropped target.

    The last three are set when a run begins to write.
    """

    records: Records
    findings: Findings
    options: Options
    tag: Tag
    reading: FeedReading
    sizes: dict[str, InputSize]
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    writer: str = ""
    removable_ids: RemovableIds = field(default_factory=RemovableIds)
    witnesses: tuple[Any, ...] = ()

    @property
    def full_run(self) -> FullRun:
        return FullRun(self.records.target, self.options.query, self.records.definition.logger)

    @property
    def failures_allowed(self) -> int:
        return self.options.failures_allowed(self.findings.items)

    def shrinkage(self, before: Mapping[str, InputSize] | None = None) -> str:
        """Say why the inputs have lost too much since the last run or `before`, if they have."""
        before = before or input_sizes.recorded_sizes(self.records.before.sizes)
        return input_sizes.shrinkage(self.records, before, self.sizes, len(self.findings.work))


@contextmanager
def planned(
    definition: IncrementalDefinition,
    options: Options,
    *,
    fingerprint: TemplateFingerprint | None = None,
    run_id: str = "",
    sources_may_be_missing: bool = False,
    on_work: Callable[[int], None] = lambda count: None,
    is_due: Callable[[Any], bool] = lambda key: True,
    at_one_moment: bool = False,
    unsaved: UnsavedProgress | None = None,
) -> Iterator[RunPlan]:
    """Work out what is stale. Nothing is written, and the result lasts as long as the block.

    With `at_one_moment`, every document of a grouped source is planned for exactly one group.
    """
    if not sources_may_be_missing:
        definition.new_lineage().check()
    with Records(definition, fingerprint, options.take_over) as records:
        if unsaved:
            records.take_up(unsaved)
        run = digest(run_id or secrets.token_hex(), 8)
        full_run = FullRun(records.target, options.query, definition.logger)
        if options.retry_failed and not options.full and (unfinished := full_run.unfinished()):
            run = unfinished
            options = replace(options, full=True)
        if records.fingerprint.reads_changed(records.before.parts):
            options = replace(options, keep_results=False)  # which vouches only for the code
        tag = Tag(records.target.owner, records.fingerprint.digest, run, secrets.token_hex(4))
        with records.target.renewals.looked_for_once():
            reading = read_feeds(records, options, at_one_moment)
            started = time.monotonic()
            findings = find_work(records, options, tag, reading, on_work, is_due)
        with ExitStack() as cleanup:
            cleanup.callback(findings.close)
            if at_one_moment and changed_while_planning(records, reading):
                reading.scan("the source changed while the run was planning")
                findings = find_work(records, options, tag, reading, on_work, is_due)
                cleanup.callback(findings.close)
            _warn_if_slow(definition, reading, time.monotonic() - started)
            sizes = input_sizes.measure(records, reading)
            plan = RunPlan(
                records=records,
                findings=findings,
                options=options,
                tag=tag,
                reading=reading,
                sizes=sizes,
            )
            if refusal := plan.shrinkage():
                findings.notes.append(refusal)
            yield plan


def _warn_if_slow(definition: IncrementalDefinition, reading: FeedReading, seconds: float) -> None:
    """Warn if planning took long because, with no change feed, all content had to be read."""
    by_default = reading.feedless and definition.compare_content is None
    if by_default and reading.by_content and seconds > SLOW_COMPARISON_SECONDS:
        definition.logger.warning(
            "%s is slow to plan: it reads all of its source in every run, because %s. Run MongoDB "
            "as a replica set or, if every edit moves last_updated, give compare_content=False.",
            definition.name,
            reading.scan_because,
        )
