"""A run of a template: its plan becomes chunks, and what is left over goes at the end."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from prefect_builders.engine.checks import Checks, hold_back
from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.indexes import ensure_indexes
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import Blocked, Disturbance, Disturbed
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.template import bookkeeping
from prefect_builders.engine.template.cache_upkeep import prepare_calls
from prefect_builders.engine.template.causes import causes_of
from prefect_builders.engine.template.chunks import cut_into_chunks, specs_for
from prefect_builders.engine.template.connection import connected
from prefect_builders.engine.template.ending import Ending, is_ok
from prefect_builders.engine.template.planning import RunPlan, planned
from prefect_builders.engine.template.policy import RunPolicy
from prefect_builders.engine.template.refusals import refuse_unsafe_plan
from prefect_builders.engine.template.sinks import SinkEnding, claim_sink
from prefect_builders.engine.template.trials import ChunkQueue, needs_trials, trial_size
from prefect_builders.incremental.changes.own_writes import removable_ids
from prefect_builders.incremental.changes.unsaved import UnsavedProgress
from prefect_builders.incremental.fingerprint import discounting_changes
from prefect_builders.incremental.reads.active_guard import Guard
from prefect_builders.incremental.reads.guard import guarded_by
from prefect_builders.incremental.reads.tracking import TemplateFingerprint, drop_outdated_copies
from prefect_builders.incremental.records import Records, whole_fingerprint
from prefect_builders.incremental.spool import Spool


class TemplateRun(Run):
    """One pass over a template. `overlaps.caught_up` adds further ones if it is disturbed.

    Attributes
    ----------
    plan : RunPlan
        What the run has to do. It is set by `prechunk`, or by `resume`.
    """

    definition: TemplateDefinition
    plan: RunPlan
    _vanished: Spool[Any]
    _witnesses: Spool[Any]

    def __init__(
        self,
        definition: TemplateDefinition,
        options: Options,
        setting: Setting,
        policy: RunPolicy | None = None,
    ) -> None:
        super().__init__(definition, options, setting)
        self.policy = policy or RunPolicy()
        self._queue = ChunkQueue([], trial_size=0)
        self._chunk_count = 0
        self._deferred_writes = ExitStack()
        self._ending: Ending | None = None
        self._is_superseded = False

    def _plan(self) -> None:
        plan = self._make_plan()
        refuse_unsafe_plan(self.definition, plan, self.policy)
        level = logging.WARNING if plan.reading.lost else logging.DEBUG
        self.logger.log(level, "%s %s", self.name, plan.reading.method)
        chunks = self._cleanup.enter_context(
            cut_into_chunks(self.definition, plan, self.budget.size, self.policy.item_seconds)
        )
        prepare_calls(self.definition, plan)
        self._follow(self._begin_writing(plan))
        ensure_indexes(self.definition)

        has_trials = needs_trials(plan.findings, plan.failures_allowed)
        specs = specs_for(self.plan, chunks, self.setting.remote)
        self._queue = ChunkQueue(specs, trial_size(chunks.total) if has_trials else 0)
        self._chunk_count = chunks.total
        if len(plan.findings.work):
            for advice in plan.findings.advice:
                self.logger.warning("%s: %s", self.name, advice)

    def _begin_checks(self) -> None:
        if self.definition.checks or not self.policy.is_prepared:
            super()._begin_checks()

    def resume(self, restore: Callable[[Records], AbstractContextManager[RunPlan]]) -> None:
        """Take up a plan that another process made, in place of `prechunk`. No chunk is handed out.

        `restore` is given the builder's records as this process has opened them.
        """
        hold_back(self.name, self.definition.sources, self.definition.targets)
        fingerprint = self._load_builder()
        self.definition.new_lineage().check()  # A dropped source must not pass for deletions.
        records = Records(self.definition, fingerprint, self.options.take_over)
        self._cleanup.enter_context(records)
        self._follow(self._cleanup.enter_context(restore(records)))
        self.checks.begin(will_write=bool(len(self.plan.findings.work)))

    def _load_builder(self) -> TemplateFingerprint:
        """Take the builder's fingerprint, give it to workers, and call its `connect`."""
        builder = self.definition.builder
        fingerprint = whole_fingerprint(self.definition, self.options.take_over)
        hold_back(self.name, [read.store for read in fingerprint.reads])
        drop_outdated_copies(builder, fingerprint)
        self._use_pool(self.policy.provide_pool(fingerprint.digest, self._new_pool))
        self._cleanup.enter_context(discounting_changes(builder))
        with guarded_by(Guard(fingerprint.permit, builder)):
            self._cleanup.enter_context(connected(self.definition))
        return fingerprint

    def _make_plan(self) -> RunPlan:
        began = datetime.now(UTC)
        fingerprint = self._load_builder()
        options = self.options
        if self.setting.retrying:  # A retry is for this run's failures, whatever the builder says.
            options = replace(options, retry_failed=True)
        planning = planned(
            self.definition,
            options,
            fingerprint=fingerprint,
            run_id=self.setting.run_id,
            on_work=self._warm_workers,
            is_due=self.policy.is_due,
            at_one_moment=not self.policy.is_followed_by_another,
            unsaved=self.policy.unsaved,
        )
        return replace(self._cleanup.enter_context(planning), began=began)

    def _warm_workers(self, items: int) -> None:
        if not self.setting.remote:
            self.pool.warm(items)

    def _begin_writing(self, plan: RunPlan) -> RunPlan:
        """Prepare the stores, and return the plan with what the run's end must know of them."""
        records = plan.records
        findings = plan.findings
        plan = replace(plan, removable_ids=removable_ids(records.target, plan.reading, findings))
        will_write = len(findings.work) or len(findings.unsettled)
        if will_write and not self.policy.is_followed_by_another:
            plan = replace(plan, writer=plan.tag.attempt)

        self._cleanup.enter_context(self._deferred_writes)
        self._deferred_writes.enter_context(records.target.store.deferred())
        claim_sink(records, self.options)
        has_indexes = self.policy.is_prepared and not plan.reading.scan_because
        bookkeeping.prepare_stores(self.definition, plan, has_indexes)
        if self.options.full and not self.options.limit:
            plan.full_run.begin(plan.tag.run)
        if findings.unchanged and len(findings.work) and not self._has_lookout(plan):
            plan = replace(plan, witnesses=tuple(records.target.some_items()))
        return plan

    def _has_lookout(self, plan: RunPlan) -> bool:
        """Say whether another run follows, which learns of any loss from the target's feed.

        That is so in a watch. This run then need not look for lost documents itself.
        """
        return self.policy.is_followed_by_another and not plan.reading.scan_because

    def _follow(self, plan: RunPlan) -> None:
        """Make the plan this run's, and count what it has settled without any chunk."""
        self.plan = plan
        findings = plan.findings
        self.definition.builder.total = len(findings.work)
        self._vanished = self._cleanup.enter_context(closing(Spool[Any]()))
        self._witnesses = self._cleanup.enter_context(closing(Spool[Any]()))
        counts = Counts(
            unchanged=findings.unchanged,
            kept=len(findings.kept),
            failed_earlier=findings.failed_earlier,
            failures=tuple(findings.earlier_failures),
            left_out=sum(source.left_out for source in plan.records.lineage.sources),
            unfinished=findings.beyond_limit,
            causes=causes_of(plan),
        )
        self.take_in(Outcome(counts=counts, witnesses=plan.witnesses))

    @property
    def window(self) -> int:
        return 2 * self.pool.budget.size  # so that a worker never waits for Prefect

    @property
    def checks(self) -> Checks:
        return Checks(self.definition, self.plan.records.target.owner)

    @property
    def ok(self) -> bool:
        return is_ok(self.plan, self.counts)

    @property
    def complete(self) -> bool:
        return super().complete and not (self._disturbance or self._has_blocked_items)

    @property
    def _has_blocked_items(self) -> bool:
        return bool(self._ending and self._ending.has_blocked_items)

    @property
    def _disturbance(self) -> Disturbance | None:
        return self._ending.disturbance if self._ending else None

    @property
    def refused_removals(self) -> bool:
        """Whether so many items vanished during the run that it removed none."""
        return bool(self._ending and self._ending.refused_removals)

    @property
    def unsaved(self) -> UnsavedProgress | None:
        """The progress that the run has left for the next one to save, if any."""
        return self._ending.unsaved if self._ending else None

    def progress(self) -> tuple[int, int | None]:
        counts = self.counts_so_far()
        return counts.built + counts.failed + counts.gone, len(self.plan.findings.work)

    def outline(self) -> str:
        findings = self.plan.findings
        reasons = [f"{count:,} {reason}" for reason, count in findings.counts.items() if count]
        found = ", ".join([*reasons, f"{findings.unchanged:,} unchanged"])
        return f"{len(findings.work):,} to build, in {self._chunk_count:,} chunks ({found})"

    def _next(self) -> ChunkSpec | None:
        if self._is_superseded:
            return None
        return self._queue.next(has_built=bool(self.counts.built))

    def take_in(self, outcome: Outcome) -> None:
        if outcome.stopped:
            self._queue.set_aside(outcome)
            return
        super().take_in(outcome)
        self._is_superseded |= outcome.superseded
        for key in outcome.vanished:
            self._vanished.add(key)
        for key in outcome.witnesses:
            self._witnesses.add(key)

    def _settle(self) -> None:
        if self._ending is None:  # A second try keeps what the first has found.
            self.counts += self._queue.give_up(self.plan.findings.items)
            self._ending = Ending(self.plan, self.counts, self._vanished, self._witnesses)
        self._ending.settle(self.policy.peaks, self._has_lookout(self.plan))
        self._settle_sink(self._ending)
        self._deferred_writes.close()
        may_put_off = self.policy.may_put_off_saving and self._has_lookout(self.plan)
        self._ending.record(self.setting.run_id, may_put_off)
        self.counts = self._ending.counts

    def _settle_sink(self, ending: Ending) -> None:
        """Do the work that a sink needs at the end of a run. See `sinks.py`."""
        if ending.counts.errors:  # The run is red anyway, and the sink may be down.
            return
        is_narrowed = self.options.limit or self.options.query
        is_partial = is_narrowed or ending.counts.unfinished or ending.disturbance
        is_whole = is_ok(self.plan, ending.counts) and not is_partial
        ending.counts += SinkEnding(self.plan.records, self.options, self.policy).settle(is_whole)

    def _call_finalize(self) -> None:
        if "finalize" in self.definition.overrides:
            with discounting_changes(self.definition.builder, finalizing=True):
                super()._call_finalize()

    def report(self) -> Report:
        report = super().report()
        if self._disturbance and report.ok and not self.policy.is_followed_by_another:
            return Disturbed.of(report, self._disturbance)
        if self._has_blocked_items:
            return Blocked.of(report)
        return report
