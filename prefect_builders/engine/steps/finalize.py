"""The last step: add up the chunks' outcomes, and end the run as if it had been in one process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain

from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.definition import require_template
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import caught_up
from prefect_builders.engine.queries import notes_on_query
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import in_stages
from prefect_builders.engine.steps.plan import StepLedger, StoredPlan, planned_stage, resumed
from prefect_builders.engine.steps.state import restored_run_plan
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.failures import as_failure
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
            """Return the report of a stage that has run in steps, or else run the stage now."""
            return reports.pop(0) if reports else _run_here(stage, options, plan)

        report = in_stages(definition, plan.options, run_stage)
        for ignored in reports:  # the builder would not start this stage now, but it has run
            report = replace(report + ignored, ok=report.ok and ignored.ok)
        if report.ok:
            values.save("result", report)
        return report


def notes_on(builder: object, run: str, report: Report) -> list[str]:
    """Say why a run built nothing, if its query matches nothing."""
    with resumed(define(builder), run) as (plan, _):
        return notes_on_query(builder, plan.options.query, report)


def finalize_stage(definition: Definition, plan: StoredPlan, values: StepLedger) -> Report:
    """End the plan's stage, and return its report.

    After a failure this can be tried again. After a success it only returns the saved report.
    """
    report: Report | None = values.read("report")
    has_run = bool(report or values.outcome(1))
    stage, options = planned_stage(definition, plan, has_run)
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
    """Run a whole stage on this machine's cores, under the id of the planned run."""
    setting = Setting(run_id=plan.run_id, retrying=plan.retrying)
    return run_locally(stage, replace(options, chunks=None), setting)


def _outcome(chunk: int, plan: StoredPlan, values: StepLedger) -> Outcome:
    """Return a chunk's saved outcome. A chunk that has none counts as failed."""
    error = f"chunk {chunk}/{plan.chunks} is not done"
    missing = Outcome(counts=Counts(chunks=1, failed_chunks=1, errors=(error,)), problem=error)
    return values.outcome(chunk) or missing


def _settle(stage: Definition, options: Options, plan: StoredPlan, values: StepLedger) -> Report:
    """End a stage whose chunks were built by other processes."""
    setting = Setting(run_id=plan.run_id, retrying=plan.retrying, in_process=True)
    outcomes = (_outcome(chunk, plan, values) for chunk in range(1, plan.chunks + 1))
    if stage.is_incremental:
        template_run = TemplateRun(require_template(stage), options, setting)
        return _settle_template(template_run, outcomes, values)
    with _ResumedHandWrittenRun(stage, options, setting) as run:
        run.connect()
        run.prechunk()
        for outcome in outcomes:
            run.take_in(outcome)
        return run.finalize()


def _settle_template(run: TemplateRun, outcomes: Iterable[Outcome], values: StepLedger) -> Report:
    """Take up a template's stored plan, add the chunks' outcomes, and finalize the run."""
    with run:
        run.connect()
        run.resume(partial(restored_run_plan, values))
        for outcome in outcomes:
            run.take_in(outcome)
        if values.read("finalizing"):
            run.take_in(Outcome(counts=_failures_found_before(run.plan, run.counts)))
        values.save("finalizing", True)
        return run.finalize()


def _failures_found_before(plan: RunPlan, counted: Counts) -> Counts:
    """Count the items that an earlier `finalize` found to overwrite each other.

    They are in no chunk's outcome, and are found only once.
    """
    log = plan.records.failure_log
    planned = (key for key, _, _ in plan.findings.work)
    failed = {}
    for keys in chain(pages(planned), pages(log.keys_with(OVERWRITTEN))):
        for entry in log.entries_for(keys):
            if entry.get("read") or entry["error"] != OVERWRITTEN:
                failed[order_key(entry["key"])] = as_failure(entry)
    overwritten = [each for each in failed.values() if each.error == OVERWRITTEN]
    uncounted = overwritten[: max(0, len(failed) - counted.failed)]
    return Counts(failed=len(uncounted), failures=tuple(uncounted))


class _ResumedHandWrittenRun(HandWrittenRun):
    """A hand-written builder's run, whose chunks are all done."""

    def _chunks_to_do(self) -> Iterator[ChunkSpec]:
        return iter(())
