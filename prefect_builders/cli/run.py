"""`prefect-builders run`."""

from __future__ import annotations

import json
from typing import Annotated, Any

from cyclopts import Parameter

from prefect_builders.builders import Options, Report
from prefect_builders.builders.checks import is_builder, stores_of
from prefect_builders.cli import arguments, terminal
from prefect_builders.deployments.dask import task_runner_for
from prefect_builders.engine.options import check_number
from prefect_builders.errors import BuildFailed, Cancelled, ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.loading.subjects import is_graph, subject_of
from prefect_builders.stores.documents.conversion import storable
from prefect_builders.stores.documents.encoding import jsonable
from prefect_builders.stores.maggma.adapter import as_store
from prefect_builders.workers import explained


def run(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    workers: Annotated[int | None, Parameter(alias=["-n", "--num-processes"])] = None,
    chunks: int | None = None,
    retries: int | None = None,
    chunk_timeout: float | None = None,
    node_timeout: float | None = None,
    max_failures: int | None = None,
    dask: str | None = None,
    full: arguments.Full = False,
    retry_failed: arguments.RetryFailed = False,
    query: arguments.Query = None,
    limit: arguments.Limit = None,
    as_json: arguments.AsJson = False,
    verbose: Annotated[int, Parameter(alias="-v", count=True)] = 0,
) -> int:
    """Build what is stale, as a Prefect flow.

    Parameters
    ----------
    workers
        Worker processes. By default, one for each core.
    chunks
        The number of chunks. By default it follows the work.
    retries
        Further attempts at a failed chunk or write. The default is 2.
    chunk_timeout
        Seconds after which an attempt at a chunk is killed.
    node_timeout
        Seconds after which an attempt at a dataflow's node is killed.
    max_failures
        Failed items that a successful run may have. The default is 0.
    dask
        The address of a Dask scheduler, whose cluster then builds the chunks.
    verbose
        Show the logs, and with -vv the debugging logs too.
    """
    settings = _given(workers=workers, chunks=chunks, retries=retries)
    settings |= _given(chunk_timeout=chunk_timeout, max_failures=max_failures)
    answers = _given(full=full, retry_failed=retry_failed, limit=limit)
    answers |= _given(query=arguments.parse_query(query))
    Options(**settings, **answers)  # refuse bad values before anything starts
    check_number("node_timeout", node_timeout, least=0, whole=False)
    settings |= _given(node_timeout=node_timeout)
    selection = _given(select=select, upstream=upstream, downstream=downstream)
    with terminal.output_to_stderr(as_json):
        loaded = load(file)
        # A wrong address should not wait for Prefect to start.
        for store in _stores_to_check(subject_of(loaded, **selection)):
            as_store(store).connect()
        if dask:
            settings["task_runner"] = task_runner_for(dask)
        result = _run_flow(loaded, settings | selection, answers, verbose)
    if not isinstance(result, Report):  # a chain's, or that of a flow that is not ours
        print(json.dumps(jsonable(storable(result, fallback=repr)), indent=2))
        return 0
    if as_json:
        terminal.say_json(result)
    else:
        terminal.say(result.summary())
    return 0 if result.ok else 1


def _given(**values: Any) -> dict[str, Any]:
    return {name: v for name, v in values.items() if v is not None and v is not False}


def _stores_to_check(subject: Any) -> list[Any]:
    if is_graph(subject):
        return list(subject.outer_stores())
    return stores_of(subject) if is_builder(subject) else []


def _run_flow(loaded: Any, settings: dict[str, Any], answers: dict[str, Any], verbose: int) -> Any:
    from prefect.exceptions import CancelledRun

    from prefect_builders.cli.session import prefect_session
    from prefect_builders.flows.entry import as_flow
    from prefect_builders.flows.monitor import display

    flow = as_flow(loaded, **settings)
    for name in (name for name in answers if name not in flow.parameters.properties):
        raise ConfigurationError(f"--{name.replace('_', '-')} does not apply to {flow.name}.")
    with prefect_session(verbose), terminal.progress_bars() as show, explained():
        display.set(show)
        try:
            return flow(**answers)
        except BuildFailed as failed:
            return failed.report
        except CancelledRun:
            raise Cancelled("the run was cancelled") from None
