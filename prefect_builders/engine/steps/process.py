"""The second step: build one chunk on this machine's cores, and leave its outcome in the ledger."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from itertools import pairwise

from prefect_builders.calls.function import Function
from prefect_builders.engine.checks import Checks, hold_back, owner_by_name
from prefect_builders.engine.chunk import ChunkSpec, LoadedBuilder, Outcome
from prefect_builders.engine.definition import TemplateDefinition, require_template
from prefect_builders.engine.dispatch import loaded_for
from prefect_builders.engine.door import define
from prefect_builders.engine.handwritten.chunks import LoadedWithLedger, PrechunkSpec
from prefect_builders.engine.local import build_chunk, run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import CHUNKS_PER_WORKER, Setting
from prefect_builders.engine.steps.plan import StepLedger, StoredPlan, planned_stage, resumed
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.engine.template.trials import TRIAL_ITEMS, ChunkQueue, trial_size
from prefect_builders.errors import Cancelled, ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.planner.findings import WorkFlag
from prefect_builders.incremental.records import whole_fingerprint
from prefect_builders.pages import pages
from prefect_builders.workers import Budget, cores
from prefect_builders.workers.stopper import Stopper


def process(
    builder: object,
    run: str,
    chunk: int,
    workers: int | None = None,
    stopper: Stopper | None = None,
) -> Report:
    """Do what is left of a chunk. The report is not `ok` if the chunk would fail the run."""
    started = time.monotonic()
    definition = define(builder)
    with resumed(definition, run) as (plan, values):
        if not 1 <= chunk <= plan.chunks:
            numbers = f"chunks 1 to {plan.chunks:,}" if plan.chunks else "no chunks"
            raise ConfigurationError(f"run {run} has {numbers}, and no chunk {chunk}.")
        label = f"{chunk}/{plan.chunks}"
        empty_report = Report(builder=f"{definition.name}, chunk {label}")
        if values.read("report"):  # the run has ended well, and its chunks are forgotten
            return empty_report
        outcome = values.outcome(chunk)
        built_before = outcome.counts.built if outcome else 0
        if not outcome or outcome.problem:
            stage, options = planned_stage(definition, plan)
            options = replace(options, workers=workers or options.workers or cores())
            outcome = _attempt(stage, options, plan, chunk, values, stopper or Stopper())
            values.save(f"outcome/{chunk}", outcome)
        # The outcome covers the whole chunk, but the report is of this attempt.
        built_before = min(built_before, outcome.counts.built)
        report = empty_report + outcome.counts + Counts(built=-built_before, unchanged=built_before)
        return replace(report, ok=plan.accepts(outcome.counts), seconds=time.monotonic() - started)


def _attempt(
    stage: Definition,
    options: Options,
    plan: StoredPlan,
    chunk: int,
    values: StepLedger,
    stopper: Stopper,
) -> Outcome:
    """Make one attempt at the chunk, which an earlier one may have begun."""
    again = bool(values.read(f"started/{chunk}"))
    values.save(f"started/{chunk}", True)
    retrying = again or plan.retrying
    if plan.whole:
        setting = Setting(
            run_id=plan.run_id, retrying=retrying, on_start=lambda run: stopper.add(run.cancel)
        )
        report = run_locally(stage, replace(options, chunks=None), setting)
        return Outcome(counts=report, problem="" if report.ok else report.summary())
    specs = values.read(f"chunk/{chunk}")
    if isinstance(specs[0], TemplateSpec):
        specs = [_with_present_fingerprint(require_template(stage), specs[0])]
    _begin(stage, specs[0])
    with loaded_for(stage, specs[0], Budget(options.workers or 1), retrying) as loaded:
        stopper.add(loaded.pool.close)
        if isinstance(loaded, LoadedWithLedger):
            outcomes = _build_hand_written(loaded, specs)
        else:
            template = require_template(stage)
            spec = specs[0]
            if again or _overtaken(template, spec):
                spec = _repeated(spec)
            outcomes = _build_template(loaded, spec, template.function, plan)
    if stopper.stopped:
        raise Cancelled("the run was cancelled")
    return _together(outcomes, f"{chunk}/{plan.chunks}")


def _begin(stage: Definition, spec: ChunkSpec) -> None:
    """Do what a run does before it writes. Much may have happened since this one was planned."""
    hold_back(stage.name, stage.sources, stage.targets)
    owner = spec.tag.owner if isinstance(spec, TemplateSpec) else owner_by_name(stage)
    Checks(stage, owner).begin(will_write=True)


def _with_present_fingerprint(stage: TemplateDefinition, spec: TemplateSpec) -> TemplateSpec:
    """Return the spec with the present fingerprint, which covers the stores that the code reads.

    Those stores may have changed since the plan was made. Marks and cached results must say what
    the code really read, as `finalize` may never come.
    """
    now = whole_fingerprint(stage, spec.options.take_over)
    hold_back(stage.name, [read.store for read in now.reads])
    tag = spec.tag._replace(fingerprint=now.digest)
    return replace(spec, tag=tag, permit=now.permit, generation=now.generation)


def _build_hand_written(loaded: LoadedWithLedger, specs: list[PrechunkSpec]) -> list[Outcome]:
    """Build those of a hand-written builder's chunks that the ledger does not have as done."""
    if loaded.ledger.is_complete():  # another run has resumed it, and forgotten its chunks
        return []
    built_before = 0
    left = []
    for spec in specs:
        built = loaded.ledger.built_by(spec.entry)
        if built is None:
            left.append(spec)
        else:
            built_before += built
    return [Outcome(counts=Counts(built=built_before)), *_build(loaded, left)]


def _overtaken(stage: TemplateDefinition, spec: TemplateSpec) -> bool:
    """Say whether another run has built an item that was new when the chunk was planned."""
    new = (key for key, flags, _ in spec.work if flags & WorkFlag.NEW.value)
    with closing(stage.new_target()) as target:
        target.owner = spec.tag.owner
        return any(any(target.tags(keys)) for keys in pages(new))


def _repeated(spec: TemplateSpec) -> TemplateSpec:
    """Return a chunk's spec for another attempt.

    By now any of its items may have a document, or an entry in the failure log.
    """
    new = WorkFlag.NEW.value
    logged = WorkFlag.LOGGED.value
    work = [(key, (flags & ~new) | logged, hint) for key, flags, hint in spec.work]
    return replace(spec, work=work, may_be_repeated=True)


def _build_template(
    loaded: LoadedBuilder, spec: TemplateSpec, function: Function, plan: StoredPlan
) -> list[Outcome]:
    """Build a template's chunk in parts. As in one run, they stop early if nothing succeeds."""
    parts = _parts(spec, function, loaded.pool.budget.size)
    # The other chunks may be fine, so this one stops only if it would fail the run by itself.
    is_worth_a_trial = len(spec.work) > max(2 * TRIAL_ITEMS, plan.failures_allowed or 0)
    has_trials = spec.trial and is_worth_a_trial
    queue = ChunkQueue(parts, trial_size(len(parts)) if has_trials else 0)

    outcomes: list[Outcome] = []
    has_built = False
    while ready := list(iter(partial(queue.next, has_built), None)):
        for outcome in _build(loaded, ready):
            if outcome.stopped:
                queue.set_aside(outcome)
            else:
                outcomes.append(outcome)
                has_built |= bool(outcome.counts.built)
    given_up = queue.give_up(len(spec.work))
    if given_up.errors:
        outcomes.append(Outcome(counts=given_up, problem=given_up.errors[0]))
    return outcomes


def _parts(spec: TemplateSpec, function: Function, workers: int) -> list[TemplateSpec]:
    """Cut a chunk into parts for this machine's workers.

    A cut never falls inside a batch. With `cache_on` there is only one part, so that equal inputs
    stay together.
    """
    most = CHUNKS_PER_WORKER * workers
    if function.cache_on:
        most = 1
    elif function.concurrency:
        most = min(most, function.concurrency)
    batch_size = function.batch_size or 1
    batches = math.ceil(len(spec.work) / batch_size)
    count = min(most, batches)
    cuts = [batches * number // count * batch_size for number in range(count + 1)]
    return [
        replace(spec, label=f"{spec.label} part {number}", work=spec.work[start:end], trial=0)
        for number, (start, end) in enumerate(pairwise(cuts), 1)
    ]


def _build(loaded: LoadedBuilder, specs: Sequence[ChunkSpec]) -> list[Outcome]:
    """Build the chunks side by side, with retries, and return their outcomes in order."""
    with ThreadPoolExecutor(2 * loaded.pool.budget.size) as threads:
        try:
            futures = [
                threads.submit(copy_context().run, build_chunk, loaded, spec) for spec in specs
            ]
            return [future.result() for future in futures]
        except BaseException:
            loaded.pool.close()  # Otherwise leaving the block would wait for every chunk.
            raise


def _together(outcomes: list[Outcome], label: str) -> Outcome:
    """Add up the outcomes of a chunk's parts."""
    counts = sum((each.counts for each in outcomes), Counts())
    failures = tuple(replace(each, chunk=label) for each in counts.failures)
    return Outcome(
        counts=replace(counts, chunks=1, failed_chunks=int(bool(counts.errors)), failures=failures),
        problem=next((each.problem for each in outcomes if each.problem), ""),
        vanished=tuple(key for each in outcomes for key in each.vanished),
        witnesses=tuple(key for each in outcomes for key in each.witnesses),
    )
