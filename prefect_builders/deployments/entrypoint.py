"""The entrypoint of our deployments, which spells out the file to load and how to run it.

    prefect_builders.deployments.entrypoint.file=shop%2Epy&retries=5

Prefect imports this module and asks it for the part after the last dot. Whoever starts a run may
set its parameters and its job variables, but not its entrypoint, so they cannot choose the code.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun

from prefect_builders.deployments.dask import task_runner_for
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.flows.as_flow import as_flow
from prefect_builders.flows.chunk_flow import chunk_flow
from prefect_builders.flows.outdated_form import flow_for_answers
from prefect_builders.flows.verdicts import report_failure_to_load
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_graph, runnable_of

FOR_CHUNKS = "for_chunks"
"""The setting that asks for the flow of a fanned-out deployment's chunks."""
WATCH = "watch"
"""The setting that asks for a watch. Its value is the number of seconds between polls."""


@dataclass(frozen=True)
class Entrypoint:
    """The recipe for a deployment's flow.

    `settings` are numbers and flags: `FOR_CHUNKS`, `WATCH`, and the keywords of `as_flow`.
    """

    file: str
    select: str | None = None
    dask: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        """The entrypoint as Prefect stores it."""
        texts = {"file": self.file, "select": self.select, "dask": self.dask}
        values = {name: json.dumps(value) for name, value in self.settings.items()}
        pairs = {name: text for name, text in texts.items() if text} | values
        attribute = urlencode(pairs).replace(".", "%2E")
        return f"{__name__}.{attribute}"

    @classmethod
    def parse(cls, attribute: str) -> Self:
        """Read the part of a `path` that follows this module's name."""
        pairs = dict(parse_qsl(attribute))
        file = pairs.pop("file")
        select = pairs.pop("select", None)
        dask = pairs.pop("dask", None)
        settings = {name: json.loads(value) for name, value in pairs.items()}
        return cls(file, select, dask, settings)

    def flow(self, loaded: object, *, connect: bool) -> Flow[..., Any]:
        """Make the flow from the file's contents. With `connect`, a Dask scheduler must answer."""
        settings = dict(self.settings)
        select = self.select
        if settings.pop(FOR_CHUNKS, False):
            parent = replace(self, settings=settings).flow(loaded, connect=False)
            return chunk_flow(parent.name, builders_of(parent))
        poll = settings.pop(WATCH, None)
        if self.dask:
            settings["task_runner"] = task_runner_for(self.dask, connect=connect)
        if isinstance(loaded, list | tuple) and len(loaded) > 1:
            if select and not settings.keys() & {"upstream", "downstream"}:
                # A builder alone has its own form, which a pipeline of one would not show.
                [loaded] = builders_of(runnable_of(loaded, select)).values()
                select = None
            else:
                # The usual name changes with the list, and a new name would be a second deployment.
                settings["name"] = "pipeline"
        flow = as_flow(loaded, select=select, **settings)
        if poll is None:
            return flow
        from prefect_builders.flows.watch import watch_flow

        return watch_flow(flow, poll)


def file_in(path: str) -> str:
    """Return the file that an entrypoint loads, whether it is one of ours or `FILE:FLOW`."""
    module, _, attribute = path.rpartition(".")
    return Entrypoint.parse(attribute).file if module == __name__ else path


def builders_of(obj: Any) -> dict[str, Any]:
    """Return the builders that a loaded object or its flow runs, by the names that select them."""
    runnable = runnable_of(obj)
    if is_graph(runnable):
        return dict(runnable.builders())
    return {name_of(runnable): runnable} if is_builder(runnable) else {}


def __getattr__(attribute: str) -> Flow[..., Any]:
    """Return the flow that the attribute's name spells out. Prefect calls this to start a run."""
    if not attribute.startswith("file="):
        raise AttributeError(f"module {__name__!r} has no attribute {attribute!r}")
    entrypoint = Entrypoint.parse(attribute)
    run = _run_being_started()
    try:
        flow = entrypoint.flow(load(entrypoint.file), connect=True)
    except (Exception, SystemExit) as error:
        if run:
            report_failure_to_load(run, error)
        raise
    return flow_for_answers(flow, run.parameters) if run else flow


def _run_being_started() -> FlowRun | None:
    """Return the deployment's run that this process was started for, if there is one."""
    run_id = os.environ.get("PREFECT__FLOW_RUN_ID")
    if not run_id:
        return None
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(run_id))
    return run if run.deployment_id else None
