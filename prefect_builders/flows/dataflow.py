"""A dataflow as a Prefect flow. A pipeline is a dataflow that holds only builders."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from prefect import Flow
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_builders.builders import Options
from prefect_builders.dataflow import DataFlow, GraphReport
from prefect_builders.dataflow.releasing import selection_of_graph
from prefect_builders.engine.options import check_number, split_options
from prefect_builders.engine.run import Setting
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.builder import flow_name
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.description import describe
from prefect_builders.flows.fan_out import FanOut
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.flows.form import PLAN_ONLY, Form
from prefect_builders.flows.graph_run import GraphRun, labels_of
from prefect_builders.flows.plan_only import FlowBuilder, plan_only
from prefect_builders.flows.publishing import publish
from prefect_builders.flows.releasing import release_step


def dataflow_flow(
    dataflow: DataFlow,
    *,
    node_timeout: float | None = None,
    max_jobs: int = 0,
    **settings: Any,
) -> Flow[..., GraphReport]:
    """Make a Prefect flow in which each node is a task, and each builder a subflow.

    The flow returns a `GraphReport`, or raises `BuildFailed`, which has one. If the dataflow has
    builders, it takes a pipeline's parameters, which apply to them.

    Parameters
    ----------
    dataflow : DataFlow
    node_timeout : float, optional
        Seconds after which an attempt at a node is killed. `Node.with_options` overrides it.
    max_jobs, **settings
        As for `builder_flow`. `workers` is how many nodes run at once, and how many worker
        processes the builders share. `retries` and `retry_delay` apply to each node too.
    """
    if not isinstance(dataflow, DataFlow):
        raise ConfigurationError(f"dataflow_flow takes a DataFlow, not {type(dataflow).__name__}.")
    check_number("node_timeout", node_timeout, least=0, whole=False)
    given, flow_settings = split_options(settings)
    defaults = Options(**given)
    form = Form(defaults)

    def run_graph(**answers: Any) -> Any:
        def work(setting: Setting) -> tuple[Any, str]:
            inputs = form.inputs(answers)
            if action := form.release_action(answers):
                selection = selection_of_graph(dataflow, partial(run_part, setting=setting))
                return release_step(action, selection, _flow_builders(dataflow), inputs)
            if answers.get(PLAN_ONLY):
                return plan_only(dataflow.id, _flow_builders(dataflow), inputs)
            if max_jobs:
                setting = replace(setting, fan_out=FanOut(max_jobs, dataflow.builders(), {}))
            run = GraphRun(dataflow, inputs.options, node_timeout, setting)
            report = run.run()
            return publish(report, run.statuses(), inputs, setting.retrying)

        repeatable = all(getattr(builder, "idempotent", True) for builder in builders)
        return run_to_end(work, repeatable=repeatable)

    def run_part(part: DataFlow, options: Options, setting: Setting) -> GraphReport:
        return GraphRun(part, options, node_timeout, setting).run()

    def run_nodes() -> Any:
        return run_graph()

    builders = list(dataflow.builders().values())
    if not builders:
        _refuse_builder_settings(dataflow, defaults, flow_settings.get("task_runner"))
    ours: dict[str, Any] = {"name": flow_name(dataflow.id), "persist_result": False}
    ours["description"] = describe(dataflow)
    function = form.attach_to(run_graph) if builders else run_nodes
    flow = DeployableFlow(function, **ours | flow_settings)
    vars(flow.fn).update(
        dataflow=dataflow, builders=builders, options=defaults, node_timeout=node_timeout
    )
    return flow


def _flow_builders(dataflow: DataFlow) -> dict[str, FlowBuilder]:
    """Return the dataflow's builders by name, each with the builders that it waits for."""
    graph = dataflow.graph()
    builders = dataflow.builders()
    labels = labels_of(dataflow)
    by_name = {}
    for name, builder in builders.items():
        after = frozenset(graph.upstream(graph.needs[name]) & builders.keys())
        by_name[name] = FlowBuilder(builder, builder, labels[name], after)
    return by_name


def _refuse_builder_settings(dataflow: DataFlow, options: Options, task_runner: Any) -> None:
    """Raise if a dataflow without builders was given a setting that only builders use."""
    given = [name for name in ("chunks", "chunk_timeout", "max_failures") if getattr(options, name)]
    if not isinstance(task_runner, ThreadPoolTaskRunner | None):
        given.append(type(task_runner).__name__)
    if given:
        raise ConfigurationError(f"{given[0]} is for builders, and {dataflow.id} has none.")
