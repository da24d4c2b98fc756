"""Whatever a file holds, as a flow."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

from prefect import Flow

from prefect_builders.engine.options import Scope, options_in
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.builder import builder_flow
from prefect_builders.flows.description import describe
from prefect_builders.loading.runnables import Selection, is_chain, is_graph, runnable_of

_OURS = options_in(Scope.FLOW).keys()
_PREFECTS = inspect.signature(Flow).parameters.keys() - {"fn", *_OURS}


def as_flow(
    obj: Any,
    *,
    select: Selection = None,
    upstream: bool = False,
    downstream: bool = False,
    **settings: Any,
) -> Flow[..., Any]:
    """The flow for a builder, a list of builders, a `DataFlow`, a `ChainReducer` or a flow.

    Parameters
    ----------
    obj
        A list of one builder gives that builder's own flow.
    select : str or list of str, optional
        Run only these builders or nodes of a pipeline or a dataflow.
    upstream, downstream : bool
        Also run all that they wait for, or all that waits for them.
    **settings
        The keywords of `builder_flow`. For a flow, they override those that it was made with.
    """
    runnable = runnable_of(obj, select, upstream, downstream)
    factory = None if isinstance(runnable, Flow) else _factory(runnable)
    accepted = _keywords(factory) if factory else set()
    accepted |= _OURS if factory and not is_chain(runnable) else set()
    if unknown := sorted(settings.keys() - accepted - _PREFECTS):
        raise ConfigurationError(f"{unknown[0]} does not apply to a {type(runnable).__name__}.")
    if factory and not isinstance(obj, Flow):
        return factory(runnable, **settings)
    flow: Flow[..., Any] = obj if isinstance(obj, Flow) else runnable
    if not (settings or select):
        return flow
    flow = copy.copy(flow)
    if factory:
        ours = {name: settings.pop(name) for name in accepted & settings.keys()}
        remade = factory(runnable, **_made_with(flow, accepted) | ours)
        if flow.description == describe(runnable_of(flow)):  # and not the user's own
            flow.description = remade.description
        flow.fn = remade.fn
    return flow.with_options(**settings)


def _factory(runnable: Any) -> Callable[..., Flow[..., Any]]:
    """Each is imported only now, so that a builder's run loads nothing that it does not use."""
    if is_chain(runnable):
        from prefect_builders.flows.chain import chain_flow

        return chain_flow
    if is_graph(runnable):
        from prefect_builders.flows.dataflow import dataflow_flow

        return dataflow_flow
    return builder_flow


def _keywords(factory: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(factory).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _made_with(flow: Flow[..., Any], keywords: set[str]) -> dict[str, Any]:
    """The settings that a factory left on the flow's function."""
    kept = vars(flow.fn)
    known = (vars(kept["options"]) if "options" in kept else {}) | kept
    return {name: known[name] for name in keywords & known.keys()}
