"""One builder of a pipeline or a dataflow, as a subflow."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from httpx import HTTPError
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.states import Cancelled as CancelledState

from prefect_builders.builders import Options
from prefect_builders.dataflow import BuilderNode
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled, TerminalError
from prefect_builders.flows import server
from prefect_builders.flows.builder import build, flow_name
from prefect_builders.flows.cards import set_aside_earlier_attempts
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.flow_run import completed
from prefect_builders.flows.form import Form
from prefect_builders.flows.monitor import display
from prefect_builders.flows.verdicts import VerdictReporter
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.workers import explained
from prefect_builders.workers.stopper import Stopper


class Subflow:
    """A builder's run inside a larger one. If the server is lost, it runs without a subflow."""

    def __init__(
        self,
        node: BuilderNode,
        reporter: VerdictReporter,
        options: Options,
        setting: Setting,
        timeout: float | None,
        stopper: Stopper,
    ) -> None:
        self._node = node
        self._reporter = reporter
        self._options = options
        self._timeout = timeout
        self._stopper = stopper
        self._own = Stopper()  # stops this builder alone, as its timeout does
        stopper.add(self._own.stop)
        self._setting = replace(setting, on_start=lambda run: self._own.add(run.cancel))
        self._turn = threading.Lock()  # taken once, by the subflow or by `run` in its place
        self._built = Future[None]()

    def run(self, after: list[State[Any]]) -> State[Any] | None:
        """Build, and leave the report on the node. Raises what the build raised.

        The subflow is started in a thread. Whichever takes `_turn` first does the build: the
        subflow, or this method if the server is lost before the subflow begins. The result is the
        subflow's state if the server recorded it as completed, and otherwise None.
        """
        if show := display.get():
            display.set(lambda _, done, total: show(self._node.node_id, done, total))
        heard = threading.Event()  # the server has started the subflow, or has refused it
        recorded = threading.Event()  # the server has the subflow's final state
        flow = self._flow(heard)
        call = server.in_background(lambda: flow(return_state=True, wait_for=after), recorded)
        call.add_done_callback(lambda _: heard.set())
        answered = server.wait_unless_lost(heard)
        if self._turn.acquire(blocking=False):
            if answered and not isinstance(call.exception(), HTTPError):
                raise Cancelled(call.result().message or call.result().name)
            self._build()
            return None
        self._built.exception()  # Wait for the build to end, without raising its error yet.
        server.wait_unless_lost(recorded)
        self._built.result()  # Raise the build's error, if it had one.
        if not call.done() or call.exception():
            return None
        state: State[Any] = call.result()
        return state if state.is_completed() else None

    def _flow(self, began: threading.Event) -> Any:
        """Make the subflow, which sets `began` once it has taken the turn to build."""

        def run_builder() -> Any:
            if not self._turn.acquire(blocking=False):
                return CancelledState(message="It was built while the server was away.")
            began.set()
            try:
                set_aside_earlier_attempts()
                message = self._build()
            except BaseException as error:
                self._built.set_exception(error)
                if isinstance(error, Cancelled):
                    return CancelledState(message=str(error))
                raise
            self._built.set_result(None)
            return completed(self._node.report, message)

        # A retry finds a subflow's earlier run by this name, whatever order the threads start in.
        run_builder.__qualname__ = f"run_builder_{digest(self._node.node_id)}"
        parent = FlowRunContext.get()
        assert parent and parent.flow, "subflows are called from a flow"  # noqa: PT018
        return DeployableFlow(
            run_builder,
            name=flow_name(self._node.node_id),
            task_runner=parent.flow.task_runner,
            persist_result=False,
            retries=0,
        )

    def _build(self) -> str:
        """Run the builder under its timeout, and return the message for its final state."""
        builder = self._node.builder
        timer = threading.Timer(self._timeout or 0, self._own.stop)
        try:
            if self._timeout:
                timer.start()
            with explained():
                inputs = Form(self._options, builder).inputs({})
                self._node.report, message = build(builder, self._reporter, inputs, self._setting)
        except Cancelled:
            if self._own.stopped and not self._stopper.stopped:
                raise TerminalError(f"timed out after {self._timeout:g} s") from None
            raise
        finally:
            timer.cancel()
        return message
