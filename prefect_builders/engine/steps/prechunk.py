"""The first step: plan a stage, and leave its chunks in the ledger."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from prefect_builders.engine import retries
from prefect_builders.engine.chunk import ChunkSpec
from prefect_builders.engine.definition import require_template
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.handwritten.run import HandWrittenRun
from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.modes import Mode, decide
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.engine.run import CHUNKS_PER_WORKER, Run, Setting
from prefect_builders.engine.stages import count_unmapped, stages_of
from prefect_builders.engine.steps.basis import Basis, query_of
from prefect_builders.engine.steps.finalize import finalize_stage
from prefect_builders.engine.steps.plan import (
    StepLedger,
    StoredPlan,
    resumed,
    step_ledger,
)
from prefect_builders.engine.steps.state import save_run_plan
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import discounting_changes
from prefect_builders.incremental.records import Records
from prefect_builders.workers import Budget, cores

USUAL_JOBS = 4


def prechunk(
    builder: object, options: Options, setting: Setting | None = None, jobs: int = USUAL_JOBS
) -> StoredPlan:
    """Plan the builder's first stage, in `options.chunks` chunks or else in enough for `jobs`."""
    return _plan_stage(define(builder), options, setting or Setting(), jobs)


def prechunk_next(builder: object, after: str) -> StoredPlan:
    """Finalize a stage, and plan the next. Raises `BuildFailed` if a chunk is still to be done.

    After a stage that a limit or a query cut short, it gives the same run, with no more chunks.
    """
    definition = define(builder)
    with resumed(definition, after) as (plan, values):
        if plan.stage == plan.stages:
            raise ConfigurationError(f"{definition.name} has no phase after that of run {after}.")
        report = finalize_stage(definition, plan, values)
        if report.errors:
            raise BuildFailed(report)
        if count_unmapped(definition, plan.options, report):
            return replace(plan, stage=plan.stages, chunks=0)
        setting = Setting(run_id=plan.run_id, retrying=plan.retrying)
        earlier = (*plan.earlier, report)
        return _plan_stage(definition, plan.options, setting, plan.jobs, earlier, plan.bases)


def _plan_stage(
    definition: Definition,
    options: Options,
    setting: Setting,
    jobs: int,
    earlier: tuple[Report, ...] = (),
    bases: tuple[Basis | None, ...] = (),
) -> StoredPlan:
    run = secrets.token_hex(8)
    with step_ledger(definition, run) as values:
        stages = stages_of(definition, options)
        stage, its_options = stages[len(earlier)]
        plan = StoredPlan(
            run=run,
            run_id=setting.run_id,
            retrying=setting.retrying,
            options=options,
            began=datetime.now(UTC),
            stage=len(earlier) + 1,
            stages=len(stages),
            earlier=earlier,
            jobs=jobs,
            query=query_of(definition.builder),
            bases=bases,
        )
        # The workers of this machine do no chunks, and say nothing of how many there should be.
        budget = Budget(math.ceil(jobs / CHUNKS_PER_WORKER))
        setting = replace(setting, in_process=True, remote=False, budget=budget)
        if reason := _why_whole(stage, its_options):
            stage.logger.info("%s is one chunk, because %s.", stage.name, reason)
            plan = _keep_whole(stage, its_options, plan)
            values.entries.open(resume_last=False)
        elif stage.is_incremental:
            plan = _split_template(stage, its_options, setting, plan, values)
        else:
            plan = _split_hand_written(stage, its_options, setting, plan, values)
        values.save("plan", plan)  # last, so that half a plan is never taken for the whole
        return plan


def _keep_whole(stage: Definition, options: Options, plan: StoredPlan) -> StoredPlan:
    """Make the stage one chunk, or none if it has nothing to build."""
    is_idle = stage.is_incremental and not plan_of(stage, options).to_build
    basis = _basis_of_phase(stage, options) if plan.stages > 1 else None
    return replace(plan, whole=True, chunks=0 if is_idle else 1, bases=(*plan.bases, basis))


def _basis_of_phase(stage: Definition, options: Options) -> Basis:
    """Return the `Basis` of one phase of a map-reduce, with its records.

    The phases run in different steps, even if none of them can be split.
    """
    basis = Basis.of(stage)
    with Records(require_template(stage), take_over=options.take_over) as records:
        return basis.with_records(records)


def _why_whole(stage: Definition, options: Options) -> str:
    """Say why the stage cannot be split into jobs, or return an empty string if it can."""
    decision = decide(stage, options)
    if decision.mode is not Mode.CHUNKS:
        return decision.reason
    set_by_prechunk = attribute_use.changed(stage.builder, "prechunk")
    shared = set_by_prechunk & attribute_use.mentioned(stage.builder, "finalize")
    return f"finalize uses {min(shared)}, which prechunk sets" if shared else ""


def _plan(run: Run, values: StepLedger) -> Iterator[ChunkSpec]:
    """Plan the run, open its ledger, and return its chunks."""
    run.connect()
    retries.retried(run.prechunk, run.options, retries.plan_may_heal, lambda: run.cancelled)
    values.entries.open(resume_last=False)
    return iter(run.next_chunk, None)


def _split_template(
    stage: Definition, options: Options, setting: Setting, plan: StoredPlan, values: StepLedger
) -> StoredPlan:
    """Plan a template's run, save its chunks and its `RunPlan`, and return the completed plan."""
    basis = Basis.of(stage)
    with TemplateRun(require_template(stage), options, setting) as run:
        count = 0
        for count, spec in enumerate(_plan(run, values), 1):
            values.save(f"chunk/{count}", [spec])
        run.logger.info("The plan for %s: %s.", run.name, run.outline())
        save_run_plan(run.plan, values)
        allowed = run.plan.failures_allowed
        bases = (*plan.bases, basis.with_records(run.plan.records))
        return replace(plan, chunks=count, failures_allowed=allowed, bases=bases)


class _SplittingRun(HandWrittenRun):
    """A run that calls `prechunk`, and reads no items even if that turns out to be of no use."""

    splittable = True

    def _chunks_to_do(self) -> Iterator[ChunkSpec]:
        chunks = [] if self.ledger.complete else self._split()
        self.splittable = chunks is not None
        return self._planned_chunks(chunks or [])


def _split_hand_written(
    stage: Definition, options: Options, setting: Setting, plan: StoredPlan, values: StepLedger
) -> StoredPlan:
    """Plan a hand-written builder's run, and share its chunks among the jobs.

    One of `prechunk`'s chunks keeps one core busy, so each job gets several of them.
    """
    jobs = options.chunks or plan.jobs
    basis = Basis.of(stage)
    setting = replace(setting, budget=Budget(jobs * (options.workers or cores())))
    run = _SplittingRun(stage, replace(options, chunks=None), setting)
    # A fan-out finalizes with this very builder, on which `prechunk` may have set attributes.
    with discounting_changes(stage.builder), run:
        specs = list(_plan(run, values))
        plan = replace(plan, run_id=run.ledger.run_id)  # which may be a run that it resumes
        if not run.splittable:
            return replace(plan, whole=True, chunks=1, bases=(None,))
    jobs = min(jobs, len(specs))
    for job in range(jobs):
        values.save(f"chunk/{job + 1}", specs[job::jobs])
    return replace(plan, chunks=jobs, bases=(basis,))
