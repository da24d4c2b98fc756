"""Telling what a loaded object runs: a builder, a dataflow, a chain or the user's own flow.

Nothing here imports Prefect, so a command can check its file without waiting for that import.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

from prefect_builders.engine.door import define
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.user_builder import UserBuilder

if TYPE_CHECKING:
    from prefect_builders.dataflow import DataFlow
    from prefect_builders.mapreduce.chain import ChainReducer

SelectedNames = str | Sequence[str] | None


class PrefectFlow(Protocol):
    """The members of Prefect's `Flow` that are used before Prefect is imported."""

    name: str
    fn: Callable[..., Any]


Runnable: TypeAlias = "UserBuilder | DataFlow | ChainReducer | PrefectFlow"


def is_flow(obj: object) -> TypeGuard[PrefectFlow]:
    return _derives_from(obj, "prefect", "Flow")


def is_graph(obj: object) -> TypeGuard[DataFlow]:
    """Say whether an object is a dataflow or a pipeline."""
    return _derives_from(obj, "prefect_builders", "DataFlow")


def is_chain(obj: object) -> TypeGuard[ChainReducer]:
    return _derives_from(obj, "prefect_builders", "ChainReducer")


def _derives_from(obj: object, package: str, name: str) -> bool:
    """Do what `isinstance` does, without an import that a run of one builder would pay for."""
    for base in type(obj).__mro__:
        if base.__name__ == name and base.__module__.partition(".")[0] == package:
            return True
    return False


def builders_among(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the builders among a file's variables, and those in its lists, graphs and flows."""
    for value in values:
        for member in _members(value):
            if type(member).__module__ != "builtins":  # a file may hold millions of plain values
                yield from _builders_in(member)


def _members(value: Any) -> Iterable[Any]:
    """Return a plain dict's values or a list's or tuple's members, or else the value alone."""
    if type(value) is dict:
        return value.values()
    members: Iterable[Any] = value if type(value) in (list, tuple) else [value]
    return members


def _builders_in(obj: Any) -> list[Any]:
    """Return the builders of a flow or a graph, or the object itself if it is our builder."""
    if is_flow(obj):
        obj = _behind_flow(obj)
    if is_graph(obj):
        return list(obj.listed_builders)
    return [obj] if _derives_from(obj, "prefect_builders", "Builder") else []


def _behind_flow(flow: PrefectFlow) -> Any:
    """Return what one of our flows runs. Any other flow is returned as it is."""
    made_of = vars(flow.fn)
    for kind in ("builder", "dataflow", "chain"):
        if kind in made_of:
            return made_of[kind]
    return flow


def runnable_of(
    obj: object, select: SelectedNames = None, upstream: bool = False, downstream: bool = False
) -> Runnable:
    """Return the builder, pipeline, dataflow or chain behind `obj`, checked for mistakes.

    A flow that is not one of ours is returned as it is.
    """
    if (upstream or downstream) and not select:
        raise ConfigurationError("upstream and downstream need a name: add --select NAME.")
    if is_flow(obj):
        obj = _behind_flow(obj)
    elif isinstance(obj, list | tuple) and len(obj) == 1:
        obj = obj[0]
    if isinstance(obj, list | tuple):
        obj = _pipeline_of(obj)
    if is_graph(obj):
        obj.graph()  # refuses a cycle
        return obj.select(select, upstream=upstream, downstream=downstream) if select else obj
    if is_flow(obj) or is_chain(obj):
        if select:
            raise ConfigurationError(f"a {type(obj).__name__} has no parts to select.")
        return obj
    builder = define(obj).builder
    if select:
        _pipeline_of([builder]).select(select)  # refuses any name but the builder's own
    return builder


def _pipeline_of(builders: Iterable[object]) -> DataFlow:
    from prefect_builders.dataflow import Pipeline

    return Pipeline(builders)
