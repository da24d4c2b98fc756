"""A builder as a Prefect flow.

`builder_flow` makes the flow. Its run calls `build`, which posts the verdicts and publishes the
report. `_build_stage` has the tasks: `prechunk`, `process_item` for each chunk, and `finalize`.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import Flow

from prefect_builders.builders import Options, Report
from prefect_builders.engine.door import define
from prefect_builders.engine.options import split_options
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.queries import notes_on_query
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.errors import Cancelled
from prefect_builders.flows import assets
from prefect_builders.flows.cluster import fitted
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.description import describe
from prefect_builders.flows.fan_out import FanOut
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.flows.form import PLAN_ONLY, Form
from prefect_builders.flows.monitor import monitoring
from prefect_builders.flows.plan_only import FlowBuilder, plan_only
from prefect_builders.flows.publishing import publish, show
from prefect_builders.flows.releasing import release_step
from prefect_builders.flows.summary import Inputs
from prefect_builders.flows.verdicts import VerdictReporter
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases.automatic import run_or_release, selection_of
from prefect_builders.releases.twins import is_twin
from prefect_builders.tasks.build import BuildTasks
from prefect_builders.tasks.logs import forwarding
from prefect_builders.tasks.mapping import map_chunks
from prefect_builders.workers import explained


def build(
    builder: UserBuilder, reporter: VerdictReporter, inputs: Inputs, setting: Setting
) -> tuple[Report, str]:
    """Run a builder once, as tasks of the flow run in progress.

    It returns the report with a message for the run's state, or raises `BuildFailed`.
    """
    if is_twin(builder):  # It builds a staged release, which no reader sees yet.
        return show(_run(builder, inputs.options, setting), inputs)
    try:
        reporter.run_started()
        report = run_or_release(builder, inputs.options, partial(_run, setting=setting))
    except BaseException as error:
        reporter.run_raised(error)
        if isinstance(error, Exception) and not isinstance(error, Cancelled):
            assets.emit_for_builder(builder, None, reporter.status)
        raise
    reporter.run_ended(report, inputs)
    assets.emit_for_builder(builder, report, reporter.status)
    notes = notes_on_query(builder, inputs.options.query, report)
    return publish(report, [reporter.status], inputs, setting.retrying, notes)


def _run(builder: UserBuilder, options: Options, setting: Setting) -> Report:
    """Run each stage of the builder: as tasks of this flow run, or fanned out to a work pool."""
    # A job would load the builder from its file, and so write the live target.
    if setting.fan_out and not is_twin(builder):
        return setting.fan_out(builder, options, setting)
    return in_stages(define(builder), options, partial(_build_stage, setting=setting))


def _build_stage(definition: Definition, options: Options, setting: Setting) -> Report:
    """Plan, build and finalize one stage of a builder, as Prefect tasks."""
    tasks = BuildTasks(options)
    setting = fitted(definition, options, setting)
    with start(definition, options, setting) as run, forwarding(run.logger.name):
        with explained():
            run.connect()
        tasks.prechunk(run)
        with monitoring(run):
            for chunk, outcome in map_chunks(tasks.process_item, run):
                run.record(chunk, outcome)
        return tasks.finalize(run)


def builder_flow(builder: object, *, max_jobs: int = 0, **settings: Any) -> Flow[..., Report]:
    """Make a Prefect flow that runs a builder, ours or maggma's.

    The flow returns a `Report`, or raises `BuildFailed`, which has one. Its parameters are the
    options of one run, such as `full` and `query`, and the builder's own simple constructor
    parameters.

    Parameters
    ----------
    builder : Builder
    max_jobs : int
        `deploy(fan_out=True)` sets it: how many chunks are flow runs in the pool at once.
    **settings
        The `Options` that hold for every run, such as `workers`, `retries` and `max_failures`.
        `retries` applies to the tasks, not to the flow. Other keywords are passed on to
        `prefect.Flow`: `name`, `description`, `task_runner` and so on.
    """
    return _flow_of(define(builder).builder, max_jobs, settings)


def _flow_of(builder: UserBuilder, max_jobs: int, settings: dict[str, Any]) -> Flow[..., Report]:
    """Make the flow. A run takes a step of a release, only plans, or builds, as its form says."""
    given, flow_settings = split_options(settings)
    defaults = Options(**given)
    form = Form(defaults, builder)
    name = name_of(builder)

    def run_builder(**answers: Any) -> Any:
        def work(setting: Setting) -> tuple[Any, str]:
            chosen = form.builder(answers)
            inputs = form.inputs(answers)
            builders = {name: FlowBuilder(builder, chosen, name)}
            if action := form.release_action(answers):
                selection = selection_of(chosen, partial(_run, setting=setting))
                return release_step(action, selection, builders, inputs)
            if answers.get(PLAN_ONLY):
                plans, message = plan_only(name, builders, inputs)
                return plans.get(name), message
            if max_jobs:
                changed = {each: answers[each] for each in inputs.changed}
                setting = replace(setting, fan_out=FanOut(max_jobs, {name: chosen}, changed))
            return build(chosen, VerdictReporter(builder, name), inputs, setting)

        return run_to_end(work, repeatable=getattr(builder, "idempotent", True))

    ours: dict[str, Any] = {
        "name": flow_name(name),
        "description": describe(builder),
        "persist_result": False,
    }
    flow = DeployableFlow(form.attach_to(run_builder), **ours | flow_settings)
    # `runnable_of` and `as_flow` read these back from the flow.
    vars(flow.fn).update(builder=builder, options=defaults)
    return flow


def flow_name(name: str) -> str:
    """Return the name without the characters that Prefect refuses."""
    return re.sub(r"[/%&><]", "-", name)
