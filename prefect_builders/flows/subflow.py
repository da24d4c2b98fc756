"""One builder of a pipeline or a dataflow, as a subflow."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any

from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.states import Cancelled as CancelledState

from prefect_builders.builders import Options
from prefect_builders.dataflow import BuilderNode
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled, TerminalError
from prefect_builders.flows.builder import build, flow_name
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.monitor import display
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.tasks.stopper import Stopper
from prefect_builders.workers import explained


def run_subflow(
    node: BuilderNode,
    options: Options,
    setting: Setting,
    timeout: float | None,
    stopper: Stopper,
    after: list[State[Any]],
) -> State[Any]:
    """Build, and leave the report on the node. Raises what the build raised."""
    own = Stopper()
    stopper.add(own.stop)
    setting = replace(setting, on_start=lambda run: own.add(run.cancel))
    if show := display.get():
        display.set(lambda _, done, total: show(node.node_id, done, total))

    def run_builder() -> Any:
        timer = threading.Timer(timeout or 0, own.stop)
        try:
            if timeout:
                timer.start()
            with explained():
                node.report = build(node.builder, options, setting)
        except Cancelled as error:
            if own.stopped and not stopper.stopped:
                raise TerminalError(f"timed out after {timeout:g} s") from None
            return CancelledState(message=str(error))
        finally:
            timer.cancel()
        return node.report

    # A retry finds a subflow's earlier run by this name, whatever order the threads start in.
    run_builder.__qualname__ = f"run_builder_{digest(node.node_id)}"
    parent = FlowRunContext.get()
    assert parent and parent.flow, "subflows are called from a flow"  # noqa: PT018
    subflow: Any = DeployableFlow(
        run_builder,
        name=flow_name(node.node_id),
        task_runner=parent.flow.task_runner,
        persist_result=False,
        retries=0,
    )
    state: State[Any] = subflow(return_state=True, wait_for=after)
    if not state.is_completed():
        failure = state.result(raise_on_failure=False) if state.is_failed() else None
        raise failure if isinstance(failure, Exception) else Cancelled(state.message or state.name)
    return state
