"""What a loaded object runs. Nothing here imports Prefect, so commands can look before it loads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefect_builders.engine.door import define
from prefect_builders.engine.protocol import is_builder
from prefect_builders.errors import ConfigurationError

Selection = str | Sequence[str] | None


def is_flow(obj: Any) -> bool:
    return _derives_from(obj, "prefect", "Flow")


def is_graph(obj: Any) -> bool:
    """Whether it is a dataflow or a pipeline."""
    return _derives_from(obj, "prefect_builders", "DataFlow")


def is_chain(obj: Any) -> bool:
    return _derives_from(obj, "prefect_builders", "ChainReducer")


def _derives_from(obj: Any, package: str, name: str) -> bool:
    """`isinstance` without the import, which a run of one builder should not pay for."""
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
    if type(value) is dict:
        return value.values()
    members: Iterable[Any] = value if type(value) in (list, tuple) else [value]
    return members


def _builders_in(obj: Any) -> list[Any]:
    if is_flow(obj):
        obj = _behind_flow(obj)
    if is_graph(obj):
        return list(obj.listed_builders)
    return [obj] if _derives_from(obj, "prefect_builders", "Builder") else []


def _behind_flow(flow: Any) -> Any:
    """Return what one of our flows runs. Any other flow is returned as it is."""
    made_of = vars(flow.fn)
    return next((made_of[k] for k in ("builder", "dataflow", "chain") if k in made_of), flow)


def runnable_of(
    obj: Any, select: Selection = None, upstream: bool = False, downstream: bool = False
) -> Any:
    """The builder, pipeline, dataflow or chain behind `obj`, or a flow that is not one of ours."""
    if (upstream or downstream) and not select:
        raise ConfigurationError("upstream and downstream need a name: add --select NAME.")
    if is_flow(obj):
        obj = _behind_flow(obj)
    elif isinstance(obj, list | tuple) and len(obj) == 1:
        obj = obj[0]
    if isinstance(obj, list | tuple) or (select and is_builder(obj)):
        from prefect_builders.dataflow import Pipeline

        whole = Pipeline([obj] if is_builder(obj) else obj)
        part = whole.select(select, upstream=upstream, downstream=downstream) if select else whole
        return obj if is_builder(obj) else part
    if is_graph(obj):
        obj.graph()
        return obj.select(select, upstream=upstream, downstream=downstream) if select else obj
    if not (is_flow(obj) or is_chain(obj)):
        define(obj)
    elif select:
        raise ConfigurationError(f"a {type(obj).__name__} has no parts to select.")
    return obj
