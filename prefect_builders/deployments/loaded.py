"""Loading a file as a worker will, to find its mistakes before Prefect is told anything."""

from __future__ import annotations

import os
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefect import Flow

from prefect_builders.deployments.code_locations import CodeLocation
from prefect_builders.deployments.entrypoint import FOR_CHUNKS, WATCH, Entrypoint, builders_of
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.engine.door import define
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.engine.run import check_networked
from prefect_builders.engine.steps.plan import check_shareable
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.builder import flow_name
from prefect_builders.flows.deployable import find_variable
from prefect_builders.flows.description import collection_name, describe, parts_of
from prefect_builders.flows.status_page import links_to
from prefect_builders.loading.files import load, split_name
from prefect_builders.loading.runnables import Runnable, is_graph, runnable_of
from prefect_builders.stores import as_store
from prefect_builders.watch.watcher import POLL_SECONDS

_loading = ContextVar("loading", default=False)


@dataclass(frozen=True)
class LoadedDeployment:
    """A deployment whose flow is known to load, and that has yet to be registered.

    `for_chunks` marks the helper deployment that runs the chunks of a fanned-out one.
    """

    name: str
    flow: Flow[..., Any]
    entrypoint: str
    pull_step: dict[str, Any]
    for_chunks: bool = False

    @property
    def full_name(self) -> str:
        """The name `FLOW/DEPLOYMENT`, by which Prefect finds the deployment."""
        return f"{self.flow.name}/{self.name}"

    @property
    def description(self) -> str:
        """What the user said of the flow, what it reads and writes, and where its status is."""
        runnable = runnable_of(self.flow)
        targets = [store for part in parts_of(runnable) for store in part.writes]
        texts = [self.flow.description, describe(runnable), links_to(targets)]
        distinct = dict.fromkeys(text for text in texts if text)
        return "\n\n".join(distinct)

    @property
    def collections(self) -> list[str]:
        """The names of its stores. As tags, they let the UI's filter find the deployment."""
        parts = parts_of(runnable_of(self.flow))
        return [collection_name(store) for part in parts for store in part.reads + part.writes]


def file_of(target: object) -> str:
    """Return `FILE[:NAME]` for a path, or for an object that a module-level variable holds."""
    if _loading.get():
        raise ConfigurationError(
            "the file serves or deploys whenever it is loaded, as every run would. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    found = find_variable(lambda value: value is target)
    if not found:
        raise ConfigurationError(
            f"a worker could not find this {type(target).__name__}. "
            "Assign it to a variable at the top level of a Python file."
        )
    return f"{os.path.relpath(found.file)}:{found.name}"


def load_deployments(
    file: str, location: CodeLocation, options: DeploymentOptions, settings: dict[str, Any]
) -> list[LoadedDeployment]:
    """Load and check the file where a worker would find it, and return its deployments."""
    pull_step = location.pull_step
    fans_out = bool(settings.get("max_jobs"))
    if options.watch and fans_out:
        raise ConfigurationError("give watch or fan_out, but not both.")
    if options.watch:
        poll_seconds = POLL_SECONDS if options.poll is None else options.poll
        settings = settings | {WATCH: poll_seconds}
    deployments = []
    with location.visit(file) as clone:
        loaded = _load(file)
        for select in _selections(loaded, options):
            entrypoint = Entrypoint(file, select, options.dask, options.directions | settings)
            flow = entrypoint.flow(loaded, connect=False)  # only workers may be able to reach Dask
            _check_after(options.after, runnable_of(flow), loaded)
            if options.dask:
                for builder in builders_of(flow).values():
                    check_networked(define(builder))
            if clone:
                _check_targets_outside(clone, runnable_of(flow))
            name = _name(file, flow, select, options)
            if fans_out:
                deployments.append(_for_chunks(name, entrypoint, loaded, pull_step))
            deployments.append(LoadedDeployment(name, flow, entrypoint.path, pull_step))
    return deployments


def _for_chunks(
    name: str, parent: Entrypoint, loaded: object, pull_step: dict[str, Any]
) -> LoadedDeployment:
    """Return the deployment that runs the chunks of a fanned-out deployment."""
    builders = builders_of(parent.flow(loaded, connect=False))
    if not builders:
        raise ConfigurationError("fan_out is for the chunks of builders, and there are none.")
    for builder in builders.values():
        check_shareable(define(builder))
    entrypoint = replace(parent, settings={**parent.settings, FOR_CHUNKS: True})
    flow = entrypoint.flow(loaded, connect=False)
    return LoadedDeployment(name, flow, entrypoint.path, pull_step, for_chunks=True)


def _load(file: str) -> object:
    """Load the file. Meanwhile `file_of` refuses a `serve` or `deploy` that the file calls."""
    token = _loading.set(True)
    try:
        return load(file)
    finally:
        _loading.reset(token)


def _selections(loaded: object, options: DeploymentOptions) -> list[str | None]:
    """Return the name that each deployment selects. None selects the whole file."""
    if not options.each or is_builder(loaded):
        return [options.select]
    if not isinstance(loaded, list | tuple):
        raise ConfigurationError(f"each needs a list of builders, not a {type(loaded).__name__}.")
    return list(builders_of(loaded))


def _check_after(after: list[str], runnable: Runnable, loaded: object) -> None:
    """Refuse a name in `after` that would start runs in a circle, or would never start one.

    Events carry a builder's own name, and not the one that selects it in a pipeline.
    """
    own = [name_of(builder) for builder in builders_of(runnable).values()]
    if is_graph(runnable):
        own.append(runnable.id)
    for name in after:
        if name in own:
            raise ConfigurationError(
                f"{name} is part of this deployment, which would run after itself. "
                "To follow another builder of that name, set a different `name` on it."
            )
        builder = builders_of(loaded).get(name)
        if builder and name_of(builder) != name:
            raise ConfigurationError(
                f"the runs of {name} go by {name_of(builder)}, so nothing would follow them. "
                "Set `name` on that builder, and give that name."
            )


def _check_targets_outside(clone: Path, runnable: Runnable) -> None:
    """Refuse a target that is a file in the temporary clone, since every run would lose it."""
    for part in parts_of(runnable):
        for store in map(as_store, part.writes):
            if not store.networked and f"{clone}/" in store.identity:
                raise ConfigurationError(
                    f"{store.name} is inside the clone, which is thrown away after each run. "
                    "Give it an absolute path on the worker, or use MongoDB."
                )


def _name(file: str, flow: Flow[..., Any], select: str | None, options: DeploymentOptions) -> str:
    """Return a deployment's name. By default it is made of the file's name and the selection."""
    if select and flow_name(select) == flow.name:
        select = None  # the flow's name already says it
    if options.name:
        parts = [options.name, select if options.each else None]
    else:
        location, variable = split_name(file)
        stem = Path(location).stem if Path(location).is_file() else location
        parts = [stem, variable, select, *options.directions]
        if options.watch:
            parts.append("watch")
    return flow_name("-".join(part for part in parts if part))
