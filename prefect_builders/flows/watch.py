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
from prefect.events import emit_event
from prefect.exceptions import TerminationSignal
from prefect.logging import get_run_logger
from prefect.states import Cancelled

from prefect_builders import errors
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting, logger_of
from prefect_builders.flows import server, status_page
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.events import emit_finished, resource_id
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.flows.status_page import Status
from prefect_builders.flows.summary import Inputs
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.stores.secrets import redact
from prefect_builders.tasks.logs import forwarding
from prefect_builders.watch.bulletins import PERIOD_SECONDS, Bulletin, Bulletins, Occasion
from prefect_builders.watch.progress import Snapshot
from prefect_builders.watch.watcher import POLL_SECONDS, Watcher, watchable

EVENTS = {
    Occasion.FAILING: "prefect-builders.watch.failing",
    Occasion.RECOVERED: "prefect-builders.watch.recovered",
}
STOPPED = "Not known: its watch has ended"
REPLACED = "Replaced"
DISPLAY_SECONDS = 0.5

display: ContextVar[Callable[[list[Snapshot]], None] | None] = ContextVar("display", default=None)
"""Set it to be shown each builder's lag and rate."""


def watch_flow(flow: Flow[..., Any], poll: float = POLL_SECONDS) -> Flow[[], None]:
    """A flow that keeps current what one of our flows builds, with that flow's name and options."""
    runnable = runnable_of(flow)
    watchable(runnable)
    options: Options = vars(flow.fn)["options"]

    def work(setting: Setting) -> tuple[None, str]:
        return None, _watch(Watcher(runnable, options, poll), options)

    def watch() -> Any:
        return run_to_end(work, repeatable=True)

    made = DeployableFlow(watch, name=flow.name, description=flow.description, persist_result=False)
    vars(made.fn).update({"dataflow" if is_graph(runnable) else "builder": runnable})
    return made


class Replaced(errors.Cancelled):
    """The run's last state takes this name, and so keeps the one that the newer run gave it."""


def _watch(watcher: Watcher, options: Options) -> str:
    show, reporter = display.get(), _Reporter(watcher, options)
    ending = Status(STOPPED)
    try:
        with ExitStack() as stack:
            if server.this_run().deployment_id:
                take_over = partial(server.save, "the end of older watches", _replace_older_runs)
                take_over()
                stack.enter_context(server.repeating(take_over, lambda: PERIOD_SECONDS))
            for builder in watcher.builders.values():
                stack.enter_context(forwarding(logger_of(builder).name))
            reporter.post_for_all(Status(status_page.BUILDING))
            stack.enter_context(watcher)
            stack.enter_context(server.repeating(reporter.report, lambda: 1))
            stack.enter_context(server.repeating(reporter.end_if_told, lambda: server.POLL_SECONDS))
            while True:
                watcher.wait(DISPLAY_SECONDS)
                if show:
                    show(watcher.snapshots())
    except (KeyboardInterrupt, TerminationSignal) as signal:
        if isinstance(signal, TerminationSignal) and server.this_run().deployment_id:
            raise  # Prefect knows whether that is a Cancel or a crash
        return f"Stopped, with {sum(each.built for each in watcher.snapshots()):,} built."
    except Exception as error:
        ending = status_page.after_error(error)
        if reporter.replaced:
            raise Replaced(str(error)) from None
        raise
    finally:
        if not reporter.replaced:  # or the page is the next run's
            reporter.post_for_all(ending)


def _replace_older_runs(client: SyncPrefectClient) -> None:
    """Of a deployment's watches only the newest stays, which has loaded the newest code.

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


class _Reporter:
    """Turns bulletins into logs, events and status pages. It keeps no round waiting."""

    def __init__(self, watcher: Watcher, options: Options) -> None:
        self._watcher, self._options, self._bulletins = watcher, options, Bulletins(options)
        self.replaced = False

    def end_if_told(self) -> None:
        """That includes a run that Prefect has given up for dead, and has started another for."""
        state = server.run_client().read_flow_run(server.this_run().id).state
        if state and (state.is_cancelling() or state.is_final()):
            self.replaced = state.name == REPLACED
            self._watcher.cancel(state.message or "the run was cancelled")

    def post_for_all(self, status: Status) -> None:
        for name, builder in self._watcher.builders.items():
            status_page.post(name, builder.targets, status)

    def report(self) -> None:
        for bulletin in self._bulletins.due(self._watcher.snapshots()):
            if bulletin.has_news:
                self._announce(bulletin)
            seen = Status("", as_of=f"{bulletin.as_of:%Y-%m-%d %H:%M:%S} UTC")
            status = status_page.after_report(bulletin.report, Inputs(self._options), seen)
            status_page.post(bulletin.name, self._watcher.builders[bulletin.name].targets, status)

    def _announce(self, bulletin: Bulletin) -> None:
        report, words = bulletin.report, redact(str(bulletin))
        get_run_logger().log(bulletin.level, "%s", words)
        emit_finished(report, resumed=True)
        if event := EVENTS.get(bulletin.occasion):
            name = report.builder
            resource = {"prefect.resource.id": resource_id(name), "prefect.resource.name": name}
            emit_event(event, resource, payload={"message": words, **report.numbers()})
