"""`prefect-builders run`."""

from __future__ import annotations

from typing import Annotated, Any

from cyclopts import Parameter

from prefect_builders.builders import Options
from prefect_builders.builders.checks import check, stores_of
from prefect_builders.cli import arguments, terminal
from prefect_builders.deployments.loading import load
from prefect_builders.errors import BuildFailed, Cancelled
from prefect_builders.stores.foreign import as_store


def run(
    file: arguments.File,
    /,
    *,
    workers: Annotated[int | None, Parameter(alias=["-n", "--num-processes"])] = None,
    chunks: int | None = None,
    retries: int | None = None,
    chunk_timeout: float | None = None,
    max_failures: int | None = None,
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
    max_failures
        Failed items that a successful run may have. The default is 0.
    verbose
        Show the logs, and with -vv the debugging logs too.
    """
    given = {"workers": workers, "chunks": chunks, "retries": retries}
    settings: dict[str, Any] = given | {
        "chunk_timeout": chunk_timeout,
        "max_failures": max_failures,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    answers: dict[str, Any] = {"full": full, "retry_failed": retry_failed, "limit": limit}
    answers["query"] = arguments.parse_query(query)
    Options(**settings, **answers)  # refuse bad values before anything starts
    with terminal.output_to_stderr(as_json):
        report = _run_flow(load(file), settings, answers, verbose)
    if as_json:
        terminal.say_json(report)
    else:
        terminal.say(report.summary())
    return 0 if report.ok else 1


def _run_flow(builder: Any, settings: dict[str, Any], answers: dict[str, Any], verbose: int) -> Any:
    check(builder)
    for store in stores_of(builder):
        as_store(store).connect()  # a wrong address should not wait for Prefect to start

    from prefect.exceptions import CancelledRun

    from prefect_builders.cli.session import prefect_session
    from prefect_builders.flows.builder import builder_flow
    from prefect_builders.flows.monitor import display

    with prefect_session(verbose), terminal.progress_bars() as show:
        display.set(show)
        try:
            return builder_flow(builder, **settings)(**answers)
        except BuildFailed as failed:
            return failed.report
        except CancelledRun:
            raise Cancelled("the run was cancelled") from None
