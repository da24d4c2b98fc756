"""Loading a file as a worker will, to find its mistakes before Prefect is told anything."""

from __future__ import annotations

import os
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefect import Flow

from prefect_builders.deployments.code_locations import CodeLocation
from prefect_builders.deployments.entrypoint import FOR_CHUNKS, Entrypoint, builders_of
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.engine.run import check_networked
from prefect_builders.engine.steps.plan import check_shareable
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.builder import flow_name
from prefect_builders.flows.deployable import find_variable
from prefect_builders.flows.description import collection_name, describe, parts_of
from prefect_builders.flows.status_page import links_to
from prefect_builders.loading.files import load, split_name
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.stores import as_store
from prefect_builders.watch.watcher import POLL_SECONDS

_loading = ContextVar("loading", default=False)


@dataclass(frozen=True)
class Definition:
    """A deployment whose flow is known to load. One `for_chunks` only serves another."""

    name: str
    flow: Flow[..., Any]
    entrypoint: str
    pull_step: dict[str, Any]
    for_chunks: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"

    @property
    def description(self) -> str:
        """What the user said of the flow, what it reads and writes, and where its status is."""
        runnable = runnable_of(self.flow)
        targets = [store for part in parts_of(runnable) for store in part.writes]
        texts = [self.flow.description, describe(runnable), links_to(targets)]
        return "\n\n".join(dict.fromkeys(filter(None, texts)))

    @property
    def collections(self) -> list[str]:
        """The names of its stores. As tags, they let the UI's filter find the deployment."""
        parts = parts_of(runnable_of(self.flow))
        return [collection_name(store) for part in parts for store in part.reads + part.writes]


def file_of(target: object) -> str:
    """FILE[:NAME] for a path, or for an object that a module-level variable holds."""
    if _loading.get():
        raise ConfigurationError(
            "the file serves or deploys whenever it is loaded, as every run would. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    if not (found := find_variable(lambda value: value is target)):
        raise ConfigurationError(
            f"a worker could not find this {type(target).__name__}. "
            "Assign it to a variable at the top level of a Python file."
        )
    return f"{os.path.relpath(found.file)}:{found.name}"


def define(
    file: str, location: CodeLocation, options: DeploymentOptions, settings: dict[str, Any]
) -> list[Definition]:
    pull_step, definitions = location.pull_step, []
    if options.watch and settings.get("max_jobs"):
        raise ConfigurationError("give watch or fan_out, but not both.")
    if options.watch:
        settings = settings | {"watch": POLL_SECONDS if options.poll is None else options.poll}
    with location.visit(file) as passing_folder:
        loaded = _load(file)
        for select in _selections(loaded, options):
            entrypoint = Entrypoint(file, select, options.dask, options.reach | settings)
            flow = entrypoint.flow(loaded, connect=False)  # only workers may be able to reach Dask
            _check_after(options.after, runnable_of(flow), loaded)
            for builder in builders_of(flow).values() if options.dask else ():
                check_networked(builder)
            if passing_folder:
                _check_lasting(runnable_of(flow), passing_folder)
            name = _name(file, flow, select, options)
            if settings.get("max_jobs"):
                definitions.append(_for_chunks(name, entrypoint, loaded, pull_step))
            definitions.append(Definition(name, flow, entrypoint.path, pull_step))
    return definitions


def _for_chunks(name: str, parent: Entrypoint, loaded: Any, step: dict[str, Any]) -> Definition:
    if not (builders := builders_of(parent.flow(loaded, connect=False))):
        raise ConfigurationError("fan_out is for the chunks of builders, and there are none.")
    for builder in builders.values():
        check_shareable(builder)
    entrypoint = replace(parent, settings={**parent.settings, FOR_CHUNKS: True})
    return Definition(name, entrypoint.flow(loaded, connect=False), entrypoint.path, step, True)


def _load(file: str) -> Any:
    token = _loading.set(True)
    try:
        return load(file)
    finally:
        _loading.reset(token)


def _selections(loaded: Any, options: DeploymentOptions) -> list[str | None]:
    if not options.each or is_builder(loaded):
        return [options.select]
    if not isinstance(loaded, list | tuple):
        raise ConfigurationError(f"each needs a list of builders, not a {type(loaded).__name__}.")
    return list(builders_of(loaded))


def _check_after(after: list[str], runnable: Any, loaded: Any) -> None:
    """Events carry a builder's own name, and not the one that selects it in a pipeline."""
    own = [name_of(builder) for builder in builders_of(runnable).values()]
    own += [runnable.id] if is_graph(runnable) else []
    for name in after:
        if name in own:
            raise ConfigurationError(
                f"{name} is part of this deployment, which would run after itself. "
                "To follow another builder of that name, set a different `name` on it."
            )
        if (builder := builders_of(loaded).get(name)) and name_of(builder) != name:
            raise ConfigurationError(
                f"the runs of {name} go by {name_of(builder)}, so nothing would follow them. "
                "Set `name` on that builder, and give that name."
            )


def _check_lasting(runnable: Any, clone: Path) -> None:
    if is_graph(runnable):
        nodes = (runnable.nodes[name] for name in runnable.graph().order())
        targets = [store for node in nodes for store in node._writes()]
    else:
        targets = runnable.targets if is_builder(runnable) else []
    for store in map(as_store, targets):
        if not store.networked and f"{clone}/" in store.identity:
            raise ConfigurationError(
                f"{store.name} is inside the clone, which is thrown away after each run. "
                "Give it an absolute path on the worker, or use MongoDB."
            )


def _name(file: str, flow: Flow[..., Any], select: str | None, options: DeploymentOptions) -> str:
    """By default it follows the file's name and the selection, to keep deployments apart."""
    place, variable = split_name(file)
    stem = Path(place).stem if Path(place).is_file() else place
    part = select if select and flow_name(select) != flow.name else None
    if options.name:
        parts = [options.name, part if options.each else None]
    else:
        parts = [stem, variable, part, *options.reach, "watch" * options.watch]
    return flow_name("-".join(filter(None, parts)))
