"""`prefect-builders run`."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

from prefect_builders.builders import Options, Report
from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.local import run_here, selection_here
from prefect_builders.engine.options import Scope, check_number, options_in
from prefect_builders.engine.protocol import is_builder, stores_of
from prefect_builders.engine.report import BuildFailed
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled, ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import Runnable, is_graph, runnable_of
from prefect_builders.releases.actions import Action
from prefect_builders.releases.survey import refuse_hand_written
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.conversion import storable
from prefect_builders.stores.documents.encoding import jsonable
from prefect_builders.workers import explained
from prefect_builders.workers.spare import spare_ready
from prefect_builders.workers.tuning import importing_for_good


def run(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    stage: bool = False,
    node_timeout: float | None = None,
    dask: str | None = None,
    local: bool = False,
    pdb: bool = False,
    as_json: arguments.AsJson = False,
    verbose: Annotated[int, Parameter(alias="-v", count=True)] = 0,
    **flags: Unpack[arguments.RunFlags],
) -> int:
    """Build what is stale, as a Prefect flow.

    Parameters
    ----------
    stage
        Build beside the live targets, for `diff` and `publish`.
    node_timeout
        Seconds after which an attempt at a dataflow's node is killed.
    dask
        The address of a Dask scheduler, whose cluster then builds the chunks.
    local
        Run on this machine's cores without Prefect, which starts much sooner.
    pdb
        Run in this process without Prefect, retries or timeouts, and stop in the debugger at a
        failing item or a breakpoint().
    verbose
        Show the logs, and with -vv the debugging logs too.
    """
    options = arguments.options_from(flags)
    Options(**options)  # refuse bad values before anything starts
    settings = {name: options[name] for name in options if name in options_in(Scope.FLOW)}
    answers = {name: options[name] for name in options if name not in settings}
    check_number("node_timeout", node_timeout, least=0, whole=False)
    if dask and (local or pdb):
        raise ConfigurationError("--dask needs Prefect, so it cannot go with --local or --pdb.")
    settings |= _given(node_timeout=node_timeout)
    selection = _given(select=select, upstream=upstream, downstream=downstream)
    with terminal.output_to_stderr(as_json):
        loaded = load(file)
        runnable = runnable_of(loaded, **selection)
        if local or pdb:
            action: Action | None = "stage" if stage else None
            result = run_here(loaded, runnable, options, node_timeout, verbose, pdb, action)
        else:
            if stage:
                answers |= _stage_answer(runnable)
            # Importing Prefect takes one core for a second, in which a worker can start on another.
            with nullcontext() if dask else spare_ready():
                result = _run_flow(loaded, runnable, settings | selection, answers, verbose, dask)
    if not isinstance(result, Report):  # a chain's, or that of a flow that is not ours
        terminal.write(json.dumps(jsonable(storable(result, fallback=repr)), indent=2))
        return 0
    if as_json:
        terminal.say_json(result)
    else:
        terminal.say(result.summary())
    if result.ok:
        return 0
    return 2 if getattr(result, "refused", False) else 1


def _given(**values: Any) -> dict[str, Any]:
    return {name: v for name, v in values.items() if v is not None and v is not False}


def _stage_answer(runnable: Runnable) -> dict[str, Any]:
    """Return `--stage` as an answer on the form. Refuse it before a server is started for it."""
    refuse_hand_written(selection_here(runnable, Setting()))
    return {"release_action": "stage"}


def _stores_to_check(runnable: Runnable) -> list[Any]:
    if is_graph(runnable):
        return list(runnable.outer_stores())
    return stores_of(runnable) if is_builder(runnable) else []


def _run_flow(
    loaded: object,
    runnable: Runnable,
    settings: dict[str, Any],
    answers: dict[str, Any],
    verbose: int,
    dask: str | None,
) -> Any:
    with importing_for_good():
        from prefect.exceptions import CancelledRun

        from prefect_builders.cli.session import call_flow, has_server, prefect_session
        from prefect_builders.deployments.dask import task_runner_for
        from prefect_builders.flows.as_flow import as_flow
        from prefect_builders.flows.monitor import display

    if dask:
        settings = settings | {"task_runner": task_runner_for(dask)}
    flow = as_flow(loaded, **settings)
    for name in answers:
        if name not in flow.parameters.properties:
            raise ConfigurationError(f"--{name.replace('_', '-')} does not apply to {flow.name}.")
    # A wrong address fails here, before a temporary server is started. With a configured server,
    # it fails inside the flow, so that the server records the failure.
    if not has_server():
        for store in _stores_to_check(runnable):
            as_store(store).connect_without_creating()
    with prefect_session(verbose), terminal.progress_bars() as show, explained():
        display.set(show)
        try:
            return call_flow(flow, answers)
        except BuildFailed as failed:
            return failed.report
        except CancelledRun:
            raise Cancelled("the run was cancelled") from None
