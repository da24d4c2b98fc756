"""Telling Prefect how a watch is doing: its logs, its events and its targets' status pages."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from prefect.events import emit_event
from prefect.logging import get_run_logger

from prefect_builders.dataflow import DataFlow
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report, show_rate
from prefect_builders.flows import assets, server, status_page
from prefect_builders.flows.events import emit_finished, resource_id
from prefect_builders.flows.graph_run import labels_of
from prefect_builders.flows.markdown import table
from prefect_builders.flows.status_page import Notice
from prefect_builders.flows.summary import problems_of
from prefect_builders.stores.secrets import redact
from prefect_builders.watch.bulletins import Bulletin, Bulletins, Occasion
from prefect_builders.watch.progress import WatchSnapshot
from prefect_builders.watch.verdict import status_in
from prefect_builders.watch.watcher import Watcher

EVENTS = {
    Occasion.BEHIND: "prefect-builders.watch.behind",
    Occasion.FAILING: "prefect-builders.watch.failing",
    Occasion.RECOVERED: "prefect-builders.watch.recovered",
}
STARTED = "its watch has started, and is catching up"
ENDED = "its watch has ended"
REPLACED = "Replaced"


class WatchReporter:
    """Turns bulletins into logs, events and status pages, without delaying a round.

    A bulletin is the state of one builder, at a moment when the user should hear of it.

    Attributes
    ----------
    replaced : bool
        Whether a newer run of the deployment has ended this one.
    """

    def __init__(self, watcher: Watcher, dataflow: DataFlow, options: Options) -> None:
        self._watcher = watcher
        self._graph = dataflow.graph()
        self._labels = labels_of(dataflow)
        # Listing the sources reads a builder's attributes, so it is done before any round starts.
        self._sources = {name: list(node._reads()) for name, node in dataflow.nodes.items()}
        self._bulletins = Bulletins(options)
        self._posted: dict[str, Status] = {}
        self._reporting = threading.Lock()
        self._has_ended = False
        self.replaced = False

    def stop_if_run_has_ended(self) -> None:
        """Stop the watch if its run was cancelled, replaced, or marked as crashed by Prefect."""
        state = server.run_client().read_flow_run(server.this_run().id).state
        if state and (state.is_cancelling() or state.is_final()):
            self.replaced = state.name == REPLACED
            self._watcher.cancel(state.message or "the run was cancelled")

    def started(self) -> None:
        """Post on every status page that the watch has started."""
        for name in self._watcher.definitions:
            self._post(name, Notice.not_known(STARTED))

    def ended(self, details: Sequence[str]) -> None:
        """Post on every status page that the watch has ended. No report is posted after this."""
        self._has_ended = True
        if self.replaced:  # The newer run owns the status pages now.
            return
        with self._reporting:
            snapshots = {snapshot.name: snapshot for snapshot in self._watcher.snapshots()}
            for name in self._watcher.definitions:
                figures = _details_of(snapshots[name]) if name in snapshots else []
                self._post(name, Notice.not_known(ENDED, [*details, *figures]))

    def report(self) -> None:
        """Report the bulletins that are due, and update each page whose upstream has changed."""
        with self._reporting:
            snapshots = self._watcher.snapshots()
            due = {each.snapshot.name: each for each in self._bulletins.due(snapshots)}
            for snapshot in snapshots:
                if not self._has_ended:
                    self._report_on(snapshot, due.get(snapshot.name))

    def _report_on(self, snapshot: WatchSnapshot, bulletin: Bulletin | None) -> None:
        """Update one builder's page, if a bulletin is due or it waits on other builders now."""
        name = snapshot.name
        earlier = self._graph.upstream(self._graph.needs[name])
        waiting_on = [
            other for other, status in self._posted.items() if other in earlier and not status.fresh
        ]
        posted = self._posted.get(name)
        upstream_changed = posted and posted.waiting_on != waiting_on
        if not (bulletin or upstream_changed):
            return
        status = status_in(snapshot, self._watcher.definitions[name], waiting_on)
        self._posted[name] = status
        if bulletin and bulletin.has_news:
            self._announce(bulletin, status)
        self._post(name, Notice.of(status, _details_of(snapshot)))

    def _announce(self, bulletin: Bulletin, status: Status) -> None:
        """Log a bulletin, and emit the events that it calls for."""
        snapshot = bulletin.snapshot
        report = bulletin.report
        words = redact(str(bulletin))
        get_run_logger().log(bulletin.level, "%s", words)
        if report:  # A round in progress has no report, as its writes are not yet checked.
            emit_finished(report, [status], resumed=True)
            targets = self._watcher.definitions[snapshot.name].builder.targets
            metadata = assets.metadata_of(report, status)
            assets.emit(self._sources[snapshot.name], targets, report.ok, metadata)
        if event := EVENTS.get(bulletin.occasion):
            name = status.builder
            resource = {"prefect.resource.id": resource_id(name), "prefect.resource.name": name}
            counts = (report or Report(builder=name)).numbers()
            if snapshot.round and not snapshot.round.ok:
                counts |= {"failed": snapshot.failed, "failed_earlier": 0}
            news = {"message": words, "verdict": status.verdict, "lag_seconds": snapshot.lag}
            emit_event(event, resource, payload=news | counts)

    def _post(self, name: str, notice: Notice) -> None:
        targets = self._watcher.definitions[name].builder.targets
        status_page.post(self._labels[name], targets, notice, server.this_run())


def _details_of(snapshot: WatchSnapshot) -> list[str]:
    """Return the paragraphs for a status page: the watch's figures, and its failures."""
    figures = {
        "seconds behind": f"{snapshot.lag:,.1f}",
        "round in progress": snapshot.round.progress if snapshot.round else "none",
        "built since the watch began": f"{snapshot.built:,}",
        "failed": f"{snapshot.failed:,}",
        "items a second": show_rate(snapshot.rate),
    }
    problems = snapshot.report or Report(builder=snapshot.name)
    if snapshot.round and snapshot.round.counts.failed:
        problems = Report(builder=snapshot.name) + snapshot.round.counts
    return [table(list(figures), [list(figures.values())]), *problems_of(problems)]
