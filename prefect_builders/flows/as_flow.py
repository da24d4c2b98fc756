"""Making a flow of whatever a file holds."""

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
from prefect_builders.loading.runnables import (
    Runnable,
    SelectedNames,
    is_chain,
    is_graph,
    runnable_of,
)

_OUR_KEYWORDS = options_in(Scope.FLOW).keys()
_PREFECTS_KEYWORDS = inspect.signature(Flow).parameters.keys() - {"fn", *_OUR_KEYWORDS}


def as_flow(
    obj: object,
    *,
    select: SelectedNames = None,
    upstream: bool = False,
    downstream: bool = False,
    **settings: Any,
) -> Flow[..., Any]:
    """Return the flow for a builder, a list of builders, a `DataFlow`, a `ChainReducer` or a flow.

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
    if isinstance(runnable, Flow):  # the user's own
        _refuse_unknown(settings, set(), runnable)
        return runnable.with_options(**settings) if settings else runnable
    factory = _factory(runnable)
    accepted = _keywords(factory)
    if not is_chain(runnable):
        accepted |= _OUR_KEYWORDS
    _refuse_unknown(settings, accepted, runnable)
    if not isinstance(obj, Flow):
        return factory(runnable, **settings)
    if not (settings or select):
        return obj
    # It is one of our flows already. Its function is made again, and Prefect's settings are kept.
    flow = copy.copy(obj)
    ours = {name: settings.pop(name) for name in accepted & settings.keys()}
    remade = factory(runnable, **_made_with(flow, accepted) | ours)
    if flow.description == describe(runnable_of(flow)):  # and not the user's own
        flow.description = remade.description
    flow.fn = remade.fn
    return flow.with_options(**settings)


def _refuse_unknown(settings: dict[str, Any], accepted: set[str], runnable: Runnable) -> None:
    """Raise if a setting is neither among the `accepted` ones nor a keyword of Prefect's `Flow`."""
    if unknown := sorted(settings.keys() - accepted - _PREFECTS_KEYWORDS):
        raise ConfigurationError(f"{unknown[0]} does not apply to a {type(runnable).__name__}.")


def _factory(runnable: Runnable) -> Callable[..., Flow[..., Any]]:
    """Return the function that makes the flow for this kind of object.

    It is imported only now, so that a builder's run loads nothing that it does not use.
    """
    if is_chain(runnable):
        from prefect_builders.flows.chain import chain_flow

        return chain_flow
    if is_graph(runnable):
        from prefect_builders.flows.dataflow import dataflow_flow

        return dataflow_flow
    return builder_flow


def _keywords(factory: Callable[..., Any]) -> set[str]:
    """Return the names of a factory's keyword-only parameters."""
    parameters = inspect.signature(factory).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _made_with(flow: Flow[..., Any], keywords: set[str]) -> dict[str, Any]:
    """Return the settings that a factory left on the flow's function."""
    kept = vars(flow.fn)
    known = (vars(kept["options"]) if "options" in kept else {}) | kept
    return {name: known[name] for name in keywords & known.keys()}
