"""A run of a template: its plan becomes chunks, and what is left over goes at the end."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.engine.checks import Checks, hold_back
from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.overlaps import Disturbance, Disturbed, FurtherPass, end_writes
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run
from prefect_builders.engine.template import bookkeeping
from prefect_builders.engine.template.call_plan import planned_calls, prepare_calls
from prefect_builders.engine.template.causes import causes_of
from prefect_builders.engine.template.connection import connected
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.engine.template.needless_rebuilds import refuse_needless_rebuild
from prefect_builders.engine.template.planning import planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.own_writes import OwnWrites
from prefect_builders.incremental.fingerprint import discounting_changes
from prefect_builders.incremental.manifest.record import Manifest, superseded
from prefect_builders.incremental.manifest.shown_values import shown_values
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner import input_sizes
from prefect_builders.incremental.planner.findings import Work, WorkFlag
from prefect_builders.incremental.reads.active_guard import Guard
from prefect_builders.incremental.reads.guard import guarded_by
from prefect_builders.incremental.reads.tracking import (
    TemplateFingerprint,
    drop_outdated_copies,
    versions_after,
)
from prefect_builders.incremental.records import whole_fingerprint
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.target.leftovers import too_many_removals
from prefect_builders.incremental.target.live_view import LiveView
from prefect_builders.stores.documents.timestamps import to_datetime, utc_now

CHUNKS_PER_WORKER = 4
TRIAL_FROM = 100
TRIAL_ITEMS, LEAST_TRIAL_ITEMS = 24, 3
STOPPED_TO_GIVE_UP = 8


class TemplateRun(Run):
    """One pass over a template. `overlaps.caught_up` adds further ones if it is disturbed."""

    definition: TemplateDefinition
    is_followed_by_another = False
    """Whether the next run comes at once, as in a watch, and mends what this one leaves stale."""
    _disturbance: Disturbance | None = None
    _is_superseded = False

    def _plan(self) -> None:
        definition = self.definition
        options = self.options
        self._began = datetime.now(UTC)
        fingerprint = self._load_builder()
        if self.setting.retrying:  # which asks for this run's failures, whatever the builder says
            options = replace(options, retry_failed=True)
        self.plan = self._cleanup.enter_context(
            planned(
                definition,
                options,
                fingerprint=fingerprint,
                run_id=self.setting.run_id,
                on_work=(lambda items: None) if self.setting.remote else self.pool.warm,
                is_due=self._is_due,
                at_one_moment=not self.is_followed_by_another,
            )
        )
        records, findings = self.plan.records, self.plan.findings
        self._check_plan()
        reading = self.plan.reading
        (self.logger.warning if reading.lost else self.logger.debug)(
            "%s %s", self.name, reading.method
        )
        self._own_writes = OwnWrites(records, reading, findings, self.plan.tag)
        self._split_work()
        self._writing = self._cleanup.enter_context(ExitStack())
        self._writing.enter_context(records.target.store.deferred())
        bookkeeping.prepare_stores(definition, self.plan, self._writer)
        if options.full and not options.limit:
            self.plan.full_run.begin(self.plan.tag.run)

        for advice in findings.advice if len(findings.work) else ():
            self.logger.warning("%s: %s", self.name, advice)
        definition.builder.total = len(findings.work)
        self.counts += Counts(
            unchanged=findings.unchanged,
            kept=len(findings.kept),
            failed_earlier=findings.failed_earlier,
            failures=tuple(findings.earlier_failures),
            left_out=sum(source.left_out for source in records.lineage.sources),
            unfinished=findings.beyond_limit,
            causes=causes_of(self.plan),
        )
        self._stopped: list[Outcome] = []
        self._vanished = self._cleanup.enter_context(closing(Spool[Any]()))
        self._witnesses = self._cleanup.enter_context(closing(Spool[Any]()))
        if findings.unchanged and len(findings.work):
            for key in records.target.some_items():
                self._witnesses.add(key)
        self._moment = records.lineage.sources[0].moment

    @property
    def _writer(self) -> str:
        """The id by which runs that overlap this one learn of it. Empty if they need not."""
        findings = self.plan.findings
        writes = len(findings.work) or len(findings.unsettled)
        return self.plan.tag.attempt if writes and not self.is_followed_by_another else ""

    def _is_due(self, key: Any) -> bool:
        """Whether an item that has failed before has waited long enough to be tried again."""
        return True

    def _split_work(self) -> None:
        work, function = self.plan.findings.work, self.definition.function
        wanted = CHUNKS_PER_WORKER * self.budget.size
        if function.concurrency:  # the slots are shared out as needed, so one chunk each will do
            wanted = min(function.concurrency, self.budget.size)
        count = min(
            self.options.chunks or max(wanted, work.weight // limits.CHUNK_DOCUMENTS), len(work)
        )
        chunks = work.split(count)
        if function.batch_size or function.cache_on:
            calls = self._cleanup.enter_context(planned_calls(self.definition, self.plan, count))
            count, chunks = len(calls.sizes), calls.chunks()
        prepare_calls(self.definition, self.plan)
        self._chunk_count, self._unstarted = count, enumerate(chunks, 1)

    def _load_builder(self) -> TemplateFingerprint:
        builder = self.definition.builder
        fingerprint = whole_fingerprint(self.definition, self.options.take_over)
        self.fingerprint = fingerprint
        hold_back(self.name, [read.store for read in fingerprint.reads])
        drop_outdated_copies(builder, fingerprint)
        self._open_pool()
        self._cleanup.enter_context(discounting_changes(builder))
        with guarded_by(Guard(fingerprint.permit, builder)):
            self._cleanup.enter_context(connected(self.definition))
        return fingerprint

    def _check_plan(self) -> None:
        records = self.plan.records
        is_edited = records.before.name and records.before.version != records.manifest.version
        if is_edited and isinstance(self.options, FurtherPass):  # so the edit is another run's
            raise superseded(records.before)
        if refusal := self._removes_too_much() or self._shrinkage():
            raise ConfigurationError(f"{refusal} Nothing was changed.")
        refuse_needless_rebuild(self.definition, self.plan)

    def _shrinkage(self) -> str:
        return "" if self.options.allow_deletes else self.plan.shrinkage()

    def _sizes_to_hold(self) -> dict[str, tuple[int, int]]:
        """Each input's planned size, and the fewest documents that it may have during the run."""
        if self.options.allow_deletes:
            return {}
        items = len(self.plan.findings.work)
        limits_by_role = {}
        for role, size in self.plan.sizes.items():
            if fewest := input_sizes.fewest_allowed(
                size.documents, self.definition.max_delete, items
            ):
                limits_by_role[role] = size.documents, fewest
        return limits_by_role

    def _removes_too_much(self, gone: int = 0) -> str:
        if self.options.allow_deletes or self.options.limit:  # a limited run removes nothing
            return ""
        return too_many_removals(self.plan.records, self.plan.findings, gone)

    @property
    def window(self) -> int:
        return 2 * self.pool.budget.size  # so that a worker never waits for Prefect

    def progress(self) -> tuple[int, int | None]:
        counts = [self.counts, *list(self.loaded.progress.values())]
        return sum(c.built + c.failed + c.gone for c in counts), len(self.plan.findings.work)

    def outline(self) -> str:
        findings = self.plan.findings
        reasons = [f"{count:,} {reason}" for reason, count in findings.counts.items() if count]
        found = ", ".join([*reasons, f"{findings.unchanged:,} unchanged"])
        return f"{len(findings.work):,} to build, in {self._chunk_count:,} chunks ({found})"

    @property
    def _failures_allowed(self) -> int:
        return self.options.failures_allowed(self.plan.findings.items)

    @property
    def ok(self) -> bool:
        failed = self.counts.failed + self.counts.failed_earlier
        return (
            not (self.counts.errors or self.counts.failed_checks)
            and failed <= self._failures_allowed
        )

    def _next(self) -> ChunkSpec | None:
        if self._is_superseded:
            return None
        if self._stopped and self.counts.built:  # so the builder works, and they had bad luck
            rest = self._stopped.pop().remaining
            assert isinstance(rest, TemplateSpec)
            return replace(rest, trial=0, attempt=1)
        if len(self._stopped) >= STOPPED_TO_GIVE_UP:
            return None
        number, work = next(self._unstarted, (0, []))
        return self._spec(number, work) if work else None

    def _spec(self, number: int, work: list[Work]) -> TemplateSpec:
        trial = self._trial(work)
        if trial:
            work = [work[at] for at in trial] + [w for at, w in enumerate(work) if at not in trial]
        return TemplateSpec(
            label=f"{number}/{self._chunk_count}",
            options=self.options,
            timeout=self.definition.timeout,
            idempotent=self.definition.idempotent,
            tag=self.plan.tag,
            work=work,
            trial=len(trial),
            version=self.plan.records.manifest.version,
            input_sizes=self._sizes_to_hold(),
            moment=self._moment,
            shared_target=self.plan.records.target.shared,
            lasting_records=self.plan.records.lasting,
            code=self.plan.records.fingerprint.code,
            permit=self.plan.records.fingerprint.permit,
            generation=self.plan.records.fingerprint.generation,
            now=self.plan.records.now,
            may_be_repeated=self.setting.remote,
            calls_afresh=self.plan.options.full,
        )

    def _trial(self, work: list[Work]) -> set[int]:
        """Items from all over a chunk, to try first if the builder may be broken altogether."""
        findings = self.plan.findings
        enough = max(TRIAL_FROM, findings.unchanged, self._failures_allowed + 1)
        if self.counts.built or findings.fresh < enough:
            return set()
        failed_before = WorkFlag.FAILED_BEFORE.value
        fresh = [at for at, item in enumerate(work) if not item[1] & failed_before]
        count = min(max(LEAST_TRIAL_ITEMS, TRIAL_ITEMS // self._chunk_count), len(fresh))
        return {fresh[len(fresh) * n // count] for n in range(count)}

    def take_in(self, outcome: Outcome) -> None:
        if outcome.stopped:
            self._stopped.append(outcome)
            return
        super().take_in(outcome)
        self._is_superseded |= outcome.superseded
        for key in outcome.vanished:
            self._vanished.add(key)
        for key in outcome.witnesses:
            self._witnesses.add(key)

    def _settle(self) -> None:
        if self._stopped:
            self._give_up()
        if len(self.plan.findings.work) or len(self.plan.findings.leftovers):
            self._look_for_disturbances()
        if not self._cut_short and (refusal := self._removes_too_much(self.counts.gone)):
            self.counts += Counts(errors=(f"the source shrank during the run: {refusal}",))
        if self._cut_short:
            self.counts += Counts(orphans=self.plan.findings.counts[Reason.ORPHAN])
            self._run_checks()
        else:
            if self.counts.built:
                self.counts += bookkeeping.find_overwritten(self.plan)
            self._check_and_remove_leftovers()
        self._writing.close()
        bookkeeping.warn_of_changed_files(self.plan)
        if self.plan.options.full and not self._cut_short:
            self.plan.full_run.end()
        self._record_the_run()

    def _look_for_disturbances(self) -> None:
        overlapped, errors = end_writes(self.plan.records, self._writer, self.options)
        self.counts += Counts(errors=errors)
        if overlapped:
            self._disturbance = Disturbance.OVERLAP
        elif self.counts.regrouped:
            self._disturbance = Disturbance.REGROUPING
        elif bookkeeping.has_lost_documents(self.plan, self._witnesses):
            self._disturbance = Disturbance.LOSS

    @property
    def complete(self) -> bool:
        return super().complete and not self._disturbance

    def report(self) -> Report:
        report = super().report()
        if self._disturbance and report.ok and not self.is_followed_by_another:
            return Disturbed(**vars(report), disturbance=self._disturbance)
        return report

    def _call_finalize(self) -> None:
        if "finalize" in self.definition.overrides:
            with discounting_changes(self.definition.builder, finalizing=True):
                super()._call_finalize()

    def _check_and_remove_leftovers(self) -> None:
        """Leftovers are marked first, so that the checks see the target as it would be without."""

        def settle(holding: bool) -> Counts:
            keys = chain(self.plan.findings.leftovers, self._vanished)
            return bookkeeping.remove_leftovers(self.plan, keys, holding)

        marked = settle(holding=True) if self.checks.listed else Counts()
        self._run_checks()
        if self.counts.failed_checks:
            self.counts += marked + Counts(orphans=self.plan.findings.standing_orphans)
            return
        last = settle(holding=False) + bookkeeping.settle_standing_orphans(self.plan)
        if last.regrouped:
            self._disturbance = Disturbance.REGROUPING
        newly = min(marked.new_orphans, last.orphans)
        self.counts += last + Counts(deleted=marked.deleted, new_orphans=newly)

    @property
    def checks(self) -> Checks:
        return Checks(self.definition, self.plan.records.target.owner)

    def _run_checks(self) -> None:
        view = LiveView(self.plan.records.target.store)
        self.counts += Counts(checks=self.checks.run([view], self.options.take_over))

    @property
    def _cut_short(self) -> bool:
        return bool(self.counts.unfinished or self.counts.errors or self.options.limit)

    def _give_up(self) -> None:
        self.counts += sum((outcome.counts for outcome in self._stopped), Counts())
        error = (
            f"stopped early: the {self.counts.failed:,} items tried all failed. Good documents are "
            f"as they were. To try every item, set max_failures to {self.plan.findings.items}."
        )
        unstarted = sum(len(work) for _, work in self._unstarted)
        self.counts += Counts(errors=(error,), unfinished=unstarted)

    def _record_the_run(self) -> None:
        records, record = self.plan.records, self.plan.records.manifest
        if not (self._cut_short or self._disturbance or self.options.query):
            record = record.up_to_date_with(records.fingerprint)
            vanished = len(self._vanished)
            checkpoint = bookkeeping.checkpoint(self.plan, self._own_writes, self.counts, vanished)
            values = shown_values(self.definition.builder, records.fingerprint)
            record = replace(record, checkpoint=checkpoint, values=values)
            record = replace(record, last_right=self._began) if self.ok else record
        run = self.plan.tag.attempt if len(self.plan.findings.work) else ""
        record = replace(record, sizes=input_sizes.as_stored(self.plan.sizes))
        record = replace(
            record, reads=versions_after(self.definition.builder, records.fingerprint, run)
        )
        ended = utc_now()
        seconds = (ended - to_datetime(self._began)).total_seconds()
        summary = {"run": self.setting.run_id, "at": ended, "ok": self.ok, "seconds": seconds}
        wrote = self.counts.built or self.counts.deleted or self.counts.new_orphans

        def with_this_run(latest: Manifest) -> Manifest:
            # Another version's record stays as it is, but for the news of this run.
            saved = record if latest.version == record.version else latest
            return replace(
                saved,
                writer=latest.writer,
                writing=latest.writing,
                last_built=ended if wrote else latest.last_built,
                last_run=summary | self.counts.numbers(),
            )

        replaced = records.amend(with_this_run)
        records.manifest = with_this_run(replaced)
        self.counts += Counts(last_built=records.manifest.last_built)
