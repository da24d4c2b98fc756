"""A dataflow's node as a task. It has no arguments and no result, so Prefect sees no data."""

from __future__ import annotations

from typing import Any

from prefect.client.schemas.objects import State

from prefect_builders.builders import Options
from prefect_builders.dataflow import DataFlow, Node
from prefect_builders.dataflow.node_process import execute_node
from prefect_builders.engine.retries import node_may_heal
from prefect_builders.tasks.logs import forwarding
from prefect_builders.tasks.policy import as_task
from prefect_builders.workers import explain
from prefect_builders.workers.stopper import Stopper


def run_node(
    dataflow: DataFlow,
    node: Node,
    options: Options,
    timeout: float | None,
    stopper: Stopper,
    after: list[State[Any]],
) -> State[Any]:
    """Execute a node, with fresh inputs for each attempt. Raise the last attempt's error."""

    def execute() -> None:
        try:
            with forwarding(node.logger.name), dataflow.attempt(node):
                return execute_node(node, timeout, stopper)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            failure = explain(error)
        # Raised outside `except`, it has no link to the original, which may hold a password.
        raise failure

    name = node.node_id
    task: Any = as_task(execute, options, node_may_heal, name=name, task_run_name=lambda: name)
    state: State[Any] = task(return_state=True, wait_for=after)
    state.result()  # raises if the task failed
    return state
