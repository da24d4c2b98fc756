"""The last step: add up the chunks' outcomes, and end the run as if it had been in one process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain

from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import caught_up
from prefect_builders.engine.queries import notes_on_query
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.start import in_stages
from prefect_builders.engine.steps.plan import StepLedger, StoredPlan, planned_stage, resumed
from prefect_builders.engine.steps.state import restore_state
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.failures import as_failure
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.flat import OVERWRITTEN
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import order_key


def finalize(builder: object, run: str) -> Report:
    """End a run. Any stage that has not been planned yet runs here, on this machine's cores."""
    definition = define(builder)
    with resumed(definition, run) as (plan, values):
        report: Report | None = values.read("result")
        if report:
            return report
        reports = [*plan.earlier, finalize_stage(definition, plan, values)]

        def run_stage(stage: Definition, options: Options) -> Report:
            return reports.pop(0) if reports else _run_here(stage, options, plan)

        report = in_stages(definition, plan.options, run_stage)
        for ignored in reports:  # the builder would not start this stage now, but it has run
            report = replace(report + ignored, ok=report.ok and ignored.ok)
        if report.ok:
            values.save("result", report)
        return report


def notes_on(builder: object, run: str, report: Report) -> list[str]:
    """Why a run built nothing, if its query matches nothing."""
    with resumed(define(builder), run) as (plan, _):
        return notes_on_query(builder, plan.options.query, report)


def finalize_stage(definition: Definition, plan: StoredPlan, values: StepLedger) -> Report:
    """It can be called again after a failure. After a success, it only repeats the report."""
    report: Report | None = values.read("report")
    stage, options = planned_stage(definition, plan, has_run=bool(report or values.outcome(1)))
    if report:
        return report
    if not plan.whole:
        report = _settle(stage, options, plan, values)
        report = caught_up(report, options, lambda again: _run_here(stage, again, plan))
    elif not plan.chunks:
        report = _run_here(stage, options, plan)
    else:
        counts = _outcome(1, plan, values).counts
        report = Report(builder=stage.name, ok=plan.accepts(counts)) + counts
    report = replace(report, seconds=(datetime.now(UTC) - plan.began).total_seconds())
    if report.ok:
        values.save("report", report)
        values.entries.close()
    return report


def _run_here(stage: Definition, options: Options, plan: StoredPlan) -> Report:
    setting = Setting(run_id=plan.run_id, retrying=plan.retrying)
    return run_locally(stage, replace(options, chunks=None), setting)


def _outcome(chunk: int, plan: StoredPlan, values: StepLedger) -> Outcome:
    error = f"chunk {chunk}/{plan.chunks} is not done"
    missing = Outcome(counts=Counts(chunks=1, failed_chunks=1, errors=(error,)), problem=error)
    return values.outcome(chunk) or missing


def _settle(stage: Definition, options: Options, plan: StoredPlan, values: StepLedger) -> Report:
    setting = Setting(run_id=plan.run_id, retrying=plan.retrying, in_process=True)
    run: Run
    if stage.is_incremental:
        run = _ResumedTemplateRun(stage, options, setting, values)
    else:
        run = _ResumedHandWrittenRun(stage, options, setting)
    with run:
        run.connect()
        run.prechunk()
        for chunk in range(1, plan.chunks + 1):
            run.take_in(_outcome(chunk, plan, values))
        return run.finalize()


class _ResumedTemplateRun(TemplateRun):
    def __init__(
        self, definition: Definition, options: Options, setting: Setting, values: StepLedger
    ):
        super().__init__(definition, options, setting)
        self._values = values

    def _plan(self) -> None:
        fingerprint = self._load_builder()
        # A dropped source must not pass for deleted documents.
        self.definition.new_lineage().check()
        records = Records(self.definition, fingerprint, self.options.take_over)
        restore_state(self, self._cleanup.enter_context(records), self._values, self._cleanup)
        records.lineage.sources[0].read_as_of(self._moment)
        self._writing = ExitStack()
        self.definition.builder.total = len(self.plan.findings.work)

    def _settle(self) -> None:
        if self._values.read("finalizing"):
            self.counts += self._failures_found_before()
        self._values.save("finalizing", True)
        super()._settle()

    def _failures_found_before(self) -> Counts:
        """Items that overwrote each other are in no chunk's outcome, and are found only once."""
        log = self.plan.records.failure_log
        planned = (key for key, _, _ in self.plan.findings.work)
        failed = {
            order_key(entry["key"]): as_failure(entry)
            for keys in chain(pages(planned), pages(log.keys_with(OVERWRITTEN)))
            for entry in log.entries_for(keys)
            if entry.get("read") or entry["error"] != OVERWRITTEN
        }
        overwritten = [each for each in failed.values() if each.error == OVERWRITTEN]
        count = min(len(overwritten), max(0, len(failed) - self.counts.failed))
        return Counts(failed=count, failures=tuple(overwritten[:count]))


class _ResumedHandWrittenRun(HandWrittenRun):
    def _chunks_to_do(self) -> Iterator[ChunkSpec]:
        return iter(())
