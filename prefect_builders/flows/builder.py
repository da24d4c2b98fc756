"""A builder as a Prefect flow."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.states import Cancelled as CancelledState
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_builders.builders import Options, Report
from prefect_builders.engine.options import split_options
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.report import BuildFailed
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.engine.validation import check
from prefect_builders.errors import Cancelled
from prefect_builders.flows.cluster import fitted
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.form import Form
from prefect_builders.flows.monitor import Monitor
from prefect_builders.flows.publishing import publish
from prefect_builders.tasks.build import Tasks
from prefect_builders.tasks.logs import forwarding
from prefect_builders.tasks.mapping import map_chunks
from prefect_builders.workers import explained


def build(builder: Any, options: Options, setting: Setting) -> Report:
    """One run of a builder, as tasks of the flow run in progress."""
    report = in_stages(builder, options, partial(_build_stage, setting=setting))
    publish(report)
    if not report.ok:
        raise BuildFailed(report)
    return report


def _build_stage(builder: Any, options: Options, setting: Setting) -> Report:
    tasks, setting = Tasks(options), fitted(builder, options, setting)
    with start(builder, options, setting) as run, forwarding(run.logger.name):
        with explained():
            run.connect()
        tasks.prechunk(run)
        with Monitor(run):
            for chunk, outcome in map_chunks(tasks.process_item, run):
                run.record(chunk, outcome)
        return tasks.finalize(run)


def builder_flow(builder: Any, **settings: Any) -> Flow[..., Report]:
    """Make a Prefect flow that runs a builder, ours or maggma's.

    The flow returns a `Report`, or raises `BuildFailed`, which has one. Its parameters are the
    options of one run, such as `full` and `query`, and the builder's own simple constructor
    parameters.

    Parameters
    ----------
    builder : Builder
    **settings
        The `Options` that hold for every run, such as `workers`, `retries` and `max_failures`.
        `retries` applies to the tasks, not to the flow. Other keywords are passed on to
        `prefect.Flow`: `name`, `description`, `task_runner` and so on.
    """
    check(builder)
    given, flow_settings = split_options(settings)
    defaults = Options(**given)
    form = Form(defaults, builder)

    def run_builder(**answers: Any) -> Any:
        try:
            return build(form.builder(answers), form.options(answers), current_setting())
        except Cancelled as error:
            return CancelledState(message=str(error))

    doc = (type(builder).__doc__ or "").strip().partition("\n")[0]
    ours: dict[str, Any] = {
        "name": flow_name(name_of(builder)),
        "description": doc,
        "persist_result": False,
    }
    flow = DeployableFlow(form.attach_to(run_builder), **ours | flow_settings)
    vars(flow.fn).update(builder=builder, options=defaults)
    return flow


def flow_name(name: str) -> str:
    """The name without the characters that Prefect refuses."""
    return re.sub(r"[/%&><]", "-", name)


def current_setting() -> Setting:
    context = FlowRunContext.get()
    assert context and context.flow_run, "builds are called from a flow"  # noqa: PT018
    setting = Setting(run_id=str(context.flow_run.id), retrying=context.flow_run.run_count > 1)
    return replace(setting, remote=not isinstance(context.task_runner, ThreadPoolTaskRunner))
