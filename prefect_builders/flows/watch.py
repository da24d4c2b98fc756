"""A watch as a Prefect flow. It has no tasks, and reports once a minute."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled

from prefect_builders import errors
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.flows import server
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.flows.markdown import block
from prefect_builders.flows.watch_reports import REPLACED, WatchReporter
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.tasks.logs import forwarding
from prefect_builders.watch.bulletins import PERIOD_SECONDS
from prefect_builders.watch.progress import WatchSnapshot
from prefect_builders.watch.watcher import POLL_SECONDS, Watcher, watchable
from prefect_builders.workers import explain

DISPLAY_SECONDS = 0.5

display: ContextVar[Callable[[list[WatchSnapshot]], None] | None] = ContextVar(
    "display", default=None
)
"""Set it to be shown each builder's lag and rate."""


def watch_flow(flow: Flow[..., Any], poll: float = POLL_SECONDS) -> Flow[[], None]:
    """Return a flow that keeps current what one of our flows builds.

    It has that flow's name and options.
    """
    runnable = runnable_of(flow)
    dataflow = watchable(runnable)
    options: Options = vars(flow.fn)["options"]

    def work(setting: Setting) -> tuple[None, str]:
        watcher = Watcher(dataflow, options, poll)
        return None, _watch(watcher, WatchReporter(watcher, dataflow, options))

    def watch() -> Any:
        return run_to_end(work, repeatable=True)

    made = DeployableFlow(watch, name=flow.name, description=flow.description, persist_result=False)
    vars(made.fn).update({"dataflow" if is_graph(runnable) else "builder": runnable})
    return made


class Replaced(errors.Cancelled):
    """Raised when a newer run of the deployment has taken over the watch.

    A cancelled run's final state is named after the error's class. So this name must be the one
    that the newer run gave the state, `REPLACED`.
    """


def _watch(watcher: Watcher, reporter: WatchReporter) -> str:
    """Run the watcher and its reports until it is stopped. Return the final state's message."""
    show = display.get()
    details: list[str] = []
    try:
        with ExitStack() as stack:
            if server.this_run().deployment_id:
                take_over = partial(server.save, "the end of older watches", _replace_older_runs)
                take_over()
                stack.enter_context(server.repeating(take_over, lambda: PERIOD_SECONDS))
            for definition in watcher.definitions.values():
                stack.enter_context(forwarding(definition.logger.name))
            reporter.started()
            stack.enter_context(watcher)
            stack.enter_context(server.repeating(reporter.report, lambda: 1))
            stack.enter_context(
                server.repeating(reporter.stop_if_run_has_ended, lambda: server.POLL_SECONDS)
            )
            while True:
                watcher.wait(DISPLAY_SECONDS)
                if show:
                    show(watcher.snapshots())
    except (KeyboardInterrupt, TerminationSignal) as signal:
        if isinstance(signal, TerminationSignal) and server.this_run().deployment_id:
            raise  # Prefect knows whether that is a Cancel or a crash
        return f"Stopped, with {sum(each.built for each in watcher.snapshots()):,} built."
    except Exception as error:
        details = [block(str(explain(error)))]
        if reporter.replaced:
            raise Replaced(str(error)) from None
        raise
    finally:
        reporter.ended(details)


def _replace_older_runs(client: SyncPrefectClient) -> None:
    """Cancel the deployment's unfinished runs that are older than this one.

    Of a deployment's watches only the newest stays, which has loaded the newest code.

    A concurrency limit cannot do this: its leases do not outlast a restart of the server.
    """
    this = server.this_run()
    unfinished: dict[str, Any] = {
        "deployment_id": {"any_": [this.deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}},
    }
    for run in client.read_flow_runs(flow_run_filter=FlowRunFilter(**unfinished)):
        if (run.created, run.id) < (this.created, this.id):
            why = f"The run {this.name} watches instead."
            client.set_flow_run_state(run.id, Cancelled(name=REPLACED, message=why), force=True)
