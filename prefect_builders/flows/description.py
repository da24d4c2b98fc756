"""A flow's description in the UI: the stores that it reads and writes, and its docstrings."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.flows import markdown
from prefect_builders.flows.builder_parameters import stores_used, users_classes
from prefect_builders.incremental.fingerprint.parameters import parameters
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.loading.runnables import Runnable, is_chain, is_graph
from prefect_builders.stores.maggma.adapter import as_store


@dataclass(frozen=True)
class FlowPart:
    """A builder, a node or a chain's stage, with the object that holds the user's code."""

    name: str
    code: Any
    reads: list[Any]
    writes: list[Any]


def parts_of(runnable: Runnable) -> list[FlowPart]:
    """Return the builders, nodes or stages of a flow, in the order of a run."""
    if is_builder(runnable):
        return [_builder_part(name_of(runnable), runnable)]
    if is_chain(runnable):
        return [FlowPart(stage.name, stage, [], []) for stage in runnable.stages()]
    if not is_graph(runnable):
        return []
    builders = runnable.builders()
    parts = []
    for name in runnable.graph().order():
        if name in builders:
            parts.append(_builder_part(name, builders[name]))
        else:
            node = runnable.nodes[name]
            parts.append(FlowPart(name, node, list(node._reads()), list(node._writes())))
    return parts


def collection_name(store: Any) -> str:
    """Return a store's short name: its collection's, or else the store's whole name."""
    return getattr(store, "collection_name", None) or as_store(store).name


def describe(runnable: Runnable) -> str:
    """Return a line for each part, followed by its docstrings. No store is connected."""
    sections = []
    for part in parts_of(runnable):
        uses = [("reads", part.reads), ("writes", part.writes)]
        does = " and ".join(f"{verb} {_names(stores)}" for verb, stores in uses if stores)
        sections.append(f"{markdown.text(part.name)} {does}".rstrip())
        distinct_docstrings = dict.fromkeys(_docstrings(part.code))
        sections += map(markdown.block, distinct_docstrings)
    return "\n\n".join(sections)


def _builder_part(name: str, builder: UserBuilder) -> FlowPart:
    """Return a builder's part. Every store that it holds is read, unless it is only a target."""
    stores = {id(store): store for store in stores_used(builder)}
    only_written = {*map(id, builder.targets)} - {*map(id, builder.sources)}
    reads = [store for key, store in stores.items() if key not in only_written]
    return FlowPart(name, builder, reads, list(builder.targets))


def _names(stores: list[Any]) -> str:
    return ", ".join(markdown.text(as_store(store).name) for store in stores)


def _docstrings(code: Any) -> Iterator[str]:
    """Yield the docstring of the user's class, and those of the functions that it was given."""
    if documented := [kind for kind in users_classes(type(code)) if kind.__doc__]:
        yield inspect.cleandoc(documented[0].__doc__ or "")
    arguments = parameters(code) if is_builder(code) else vars(code)
    for value in arguments.values():
        members = value if isinstance(value, list | tuple) else [value]
        for given in members:
            function = given.func if isinstance(given, partial) else given
            if _is_users_function(function) and function.__doc__:
                yield inspect.cleandoc(function.__doc__)


def _is_users_function(value: Any) -> bool:
    if not (callable(value) and (inspect.isroutine(value) or inspect.isclass(value))):
        return False
    package = (getattr(value, "__module__", None) or "builtins").partition(".")[0]
    return package not in {*sys.stdlib_module_names, "prefect_builders"}
