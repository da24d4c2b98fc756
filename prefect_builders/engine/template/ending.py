"""The end of a template's run: its checks, its removals and its record in the manifest.

`TemplateRun` makes an `Ending` once every chunk's outcome is in. The writes themselves are in
`bookkeeping.py`, and this file decides which are made, and in what order.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any

from prefect_builders.engine.checks import Checks
from prefect_builders.engine.overlaps import Disturbance, end_writes
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template import bookkeeping
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.policy import RecentPeaks
from prefect_builders.engine.template.refusals import excess_removals
from prefect_builders.incremental.changes.own_writes import OwnWrites
from prefect_builders.incremental.changes.unsaved import UnsavedProgress, has_only_advanced
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.manifest.shown_values import shown_values
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.incremental.reads.tracking import versions_after
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.target.live_view import view_for_checks
from prefect_builders.stores.documents.timestamps import to_datetime, utc_now


def is_ok(plan: RunPlan, counts: Counts) -> bool:
    """Say whether a run of this plan, with these counts, is green."""
    if counts.errors or counts.failed_checks:
        return False
    return counts.failed + counts.failed_earlier <= plan.failures_allowed


class Ending:
    """Does what has to wait for all of a run's chunks. Call `settle`, and then `record`.

    `vanished` and `witnesses` are the keys of those names from all the chunks' outcomes.

    Attributes
    ----------
    counts : Counts
        The run's counts, to which each step adds.
    disturbance : Disturbance, optional
        Why the target may be wrong although no chunk has failed.
    has_blocked_items : bool
        Whether a further pass is to write results that a unique index has refused in this one.
    refused_removals : bool
        Whether so many items vanished during the run that none was removed.
    unsaved : UnsavedProgress, optional
        The run's progress, if `record` has put off saving it.
    """

    def __init__(
        self, plan: RunPlan, counts: Counts, vanished: Spool[Any], witnesses: Spool[Any]
    ) -> None:
        self._plan = plan
        self._vanished = vanished
        self._witnesses = witnesses
        self._checks = Checks(plan.records.definition, plan.records.target.owner)
        self.counts = counts
        self.disturbance: Disturbance | None = None
        self.has_blocked_items = False
        self.refused_removals = False
        self.unsaved: UnsavedProgress | None = None

    @property
    def _is_cut_short(self) -> bool:
        """Whether stale items may be left, because of an error, an early stop or a limit."""
        return bool(self.counts.unfinished or self.counts.errors or self._plan.options.limit)

    def settle(self, peaks: RecentPeaks, has_lookout: bool) -> None:
        """Run the checks and, unless the run was cut short, remove what is left over.

        `has_lookout` says that another run follows, and notices whatever has disturbed this one.
        """
        findings = self._plan.findings
        if len(findings.work):
            self._plan.records.target.skips.look_again()
        has_changes = len(findings.work) or len(findings.leftovers)
        if has_changes and (self.counts.regrouped or not has_lookout):
            self._look_for_disturbances()
        if not self._is_cut_short:
            self._refuse_excess_removals(peaks)
        if self._is_cut_short:
            self.counts += Counts(orphans=findings.counts[Reason.ORPHAN])
            self._run_checks()
            return
        if self.counts.built:
            self.counts += bookkeeping.find_overwritten(self._plan)
        self._check_and_remove_leftovers()
        self.has_blocked_items = bookkeeping.reopen_blocked_items(self._plan, self.counts)

    def _look_for_disturbances(self) -> None:
        """Set `disturbance` if another run overlapped, groups changed, or documents were lost."""
        plan = self._plan
        overlapped, errors = end_writes(plan.records, plan.writer, plan.options)
        self.counts += Counts(errors=errors)
        if overlapped:
            self.disturbance = Disturbance.OVERLAP
        elif self.counts.regrouped:
            self.disturbance = Disturbance.REGROUPING
        elif bookkeeping.has_lost_documents(plan, self._witnesses):
            self.disturbance = Disturbance.LOSS

    def _refuse_excess_removals(self, peaks: RecentPeaks) -> None:
        if refusal := excess_removals(self._plan, peaks, self.counts.gone):
            self.counts += Counts(errors=(f"the source shrank during the run: {refusal}",))
            self.refused_removals = True

    def _check_and_remove_leftovers(self) -> None:
        """Run the checks, and remove the leftovers only if all of them pass.

        The leftovers are marked first, so that the checks see the target as it would be without
        them.
        """
        marked = self._remove_leftovers(holding=True) if self._checks.listed else Counts()
        self._run_checks()
        if self.counts.failed_checks:
            self.counts += marked + Counts(orphans=self._plan.findings.standing_orphans)
            return
        removed = self._remove_leftovers(holding=False)
        removed += bookkeeping.settle_standing_orphans(self._plan)
        if removed.regrouped:
            self.disturbance = Disturbance.REGROUPING
        newly_marked = min(marked.new_orphans, removed.orphans)
        self.counts += removed
        self.counts += Counts(
            deleted=marked.deleted, forgotten=marked.forgotten, new_orphans=newly_marked
        )

    def _remove_leftovers(self, holding: bool) -> Counts:
        keys = chain(self._plan.findings.leftovers, self._vanished)
        return bookkeeping.remove_leftovers(self._plan, keys, holding)

    def _run_checks(self) -> None:
        records = self._plan.records
        view = view_for_checks(records.target.store, records.lineage.sources[0].query)
        self.counts += Counts(checks=self._checks.run([view], self._plan.options.take_over))

    def record(self, run_id: str, may_put_off: bool) -> None:
        """Save how the run has ended in the manifest, once all its writes are in the target."""
        plan = self._plan
        bookkeeping.warn_of_changed_files(plan)
        if plan.options.full and not self._is_cut_short:
            plan.full_run.end()
        record = self._new_record()
        ended = utc_now()
        summary = {
            "run": run_id,
            "at": ended,
            "ok": is_ok(plan, self.counts),
            "seconds": (ended - to_datetime(plan.began)).total_seconds(),
        }
        has_written = self.counts.built or self.counts.deleted or self.counts.new_orphans
        taken_up = plan.records.unsaved
        built_at = taken_up.last_built if taken_up else None
        if has_written:
            built_at = ended
        if may_put_off and self._has_no_news(record):
            self._put_off(replace(record, last_built=built_at or record.last_built))
            return

        def with_this_run(latest: Manifest) -> Manifest:
            # Another version's record stays as it is, but for the news of this run.
            saved = record if latest.version == record.version else latest
            return replace(
                saved,
                writer=latest.writer,
                writing=latest.writing,
                last_built=built_at or latest.last_built,
                last_run=summary | self.counts.numbers(),
            )

        replaced = plan.records.amend(with_this_run)
        plan.records.manifest = with_this_run(replaced)
        self.counts += Counts(last_built=plan.records.manifest.last_built)

    def _has_no_news(self, record: Manifest) -> bool:
        """Say whether the stored record, and this run, show the same green state."""
        before = self._plan.records.before
        is_green = is_ok(self._plan, self.counts) and not (self.counts.failed or self.disturbance)
        return is_green and bool(before.last_run.get("ok")) and has_only_advanced(before, record)

    def _put_off(self, record: Manifest) -> None:
        records = self._plan.records
        self.unsaved = UnsavedProgress(
            over=records.unsaved.over if records.unsaved else records.before.checkpoint,
            checkpoint=record.checkpoint,
            sizes=record.sizes,
            last_built=record.last_built,
        )
        records.manifest = record
        self.counts += Counts(last_built=record.last_built)

    def _new_record(self) -> Manifest:
        """Return the builder's record for the manifest, as this run leaves it."""
        plan = self._plan
        records = plan.records
        record = records.manifest
        if not (self._is_cut_short or self.disturbance or plan.options.query):
            record = self._with_nothing_stale(record)
        attempt = plan.tag.attempt if len(plan.findings.work) else ""
        return replace(
            record,
            sizes=input_sizes.as_stored(plan.sizes),
            reads=versions_after(records.definition.builder, records.fingerprint, attempt),
        )

    def _with_nothing_stale(self, record: Manifest) -> Manifest:
        """Return the record for a run that has built or logged every stale item."""
        plan = self._plan
        records = plan.records
        if plan.reading.scan_because and (self.counts.built or self.counts.kept):
            records.target.confirmations.drop_outdated(plan.tag, was_full=plan.options.full)
        own_writes = OwnWrites(records, plan.reading, plan.findings, plan.tag, plan.removable_ids)
        return replace(
            record.up_to_date_with(records.fingerprint),
            checkpoint=bookkeeping.checkpoint(plan, own_writes, self.counts, len(self._vanished)),
            values=shown_values(records.definition.builder, records.fingerprint),
            last_right=plan.began if is_ok(plan, self.counts) else record.last_right,
        )
