"""`prefect-builders step`: a run as separate jobs, for any scheduler. It never imports Prefect."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Unpack

from cyclopts import App, Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.engine.options import MAX_WORKERS, Options, check_number
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.engine.queries import read_query
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import logger_of
from prefect_builders.engine.steps.finalize import finalize as finalize_run
from prefect_builders.engine.steps.finalize import notes_on
from prefect_builders.engine.steps.prechunk import prechunk as plan_first
from prefect_builders.engine.steps.prechunk import prechunk_next
from prefect_builders.engine.steps.process import process as process_chunk
from prefect_builders.errors import BuildersError, ConfigurationError, StoreUnavailable
from prefect_builders.incremental.plan import show_key
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_flow, is_graph, runnable_of
from prefect_builders.workers import explained

Select = Annotated[str | None, Parameter(help="The builder's name, if the file has several.")]
RunId = Annotated[str, Parameter(help="The id that `step prechunk` printed.")]
Verbose = Annotated[int, Parameter(alias="-v", count=True, help="Show the logs.")]

step = App(name="step", help="Run one step of a build, as a job of any scheduler.")


@dataclass(frozen=True)
class Planned:
    """What a scheduler needs to know of a plan."""

    run: str
    chunks: int
    builder: str
    phase: int
    phases: int


@step.command
def prechunk(
    file: arguments.File,
    /,
    *,
    select: Select = None,
    after: str | None = None,
    as_json: arguments.AsJson = False,
    verbose: Verbose = 0,
    **flags: Unpack[arguments.RunFlags],
) -> None:
    """Plan a run, and print its id and its number of chunks. The options hold for all its steps.

    Parameters
    ----------
    after
        The id of a map-reduce's first phase. That phase is finalized, and the second is planned.
    """
    given = arguments.options_from(flags)
    if after is not None and given:
        raise ConfigurationError("--after takes the options of the first phase, and no others.")
    with _loaded(file, select, as_json, verbose) as (builder, usual):
        if after is None:
            options = replace(usual, **given | {"query": read_query(given.get("query"))})
            plan = plan_first(builder, options)
        else:
            plan = prechunk_next(builder, after)
    if as_json:
        terminal.say_json(Planned(plan.run, plan.chunks, name_of(builder), plan.stage, plan.stages))
    else:
        chunks = f"{plan.chunks:,} chunk{'s' * (plan.chunks != 1)}"
        terminal.say(f"{name_of(builder)}: run {plan.run} has {chunks}")


@step.command
def process(
    file: arguments.File,
    /,
    *,
    run: RunId,
    chunk: int,
    select: Select = None,
    workers: int | None = None,
    as_json: arguments.AsJson = False,
    verbose: Verbose = 0,
) -> int:
    """Build what is left of one chunk.

    Parameters
    ----------
    chunk
        Its number, from 1.
    workers
        How many processes to use. By default it is the plan's number, or one for each core.
    """
    check_number("workers", workers, least=1, most=MAX_WORKERS)
    with _loaded(file, select, as_json, verbose) as (builder, _):
        report = process_chunk(builder, run, chunk, workers)
    for failure in report.failures:
        terminal.note(f"failed: {show_key(failure.key)}: {failure.error}")
    if more := report.failed - len(report.failures) if report.failures else 0:
        terminal.note(f"{more:,} more failed. `prefect-builders failures` lists them all.")
    return _conclude(report, as_json)


@step.command
def finalize(
    file: arguments.File,
    /,
    *,
    run: RunId,
    select: Select = None,
    as_json: arguments.AsJson = False,
    verbose: Verbose = 0,
) -> int:
    """End a run whose chunks are done, and print its report."""
    with _loaded(file, select, as_json, verbose) as (builder, _):
        report = finalize_run(builder, run)
        for note in notes_on(builder, run, report):
            terminal.note(note)
    return _conclude(report, as_json)


def _conclude(report: Report, as_json: bool) -> int:
    if as_json:
        terminal.say_json(report)
    else:
        terminal.say(report.summary())
    return 0 if report.ok else 1


@contextmanager
def _outage_as_failure() -> Iterator[None]:
    """Exit with 1 for a store that is out of reach, as 2 tells a scheduler not to try again."""
    try:
        yield
    except StoreUnavailable as error:
        raise BuildersError(str(error)) from None


@contextmanager
def _loaded(
    file: str, select: str | None, as_json: bool, verbose: int
) -> Iterator[tuple[Any, Options]]:
    """Yield the builder, and the options of the flow that the file has made of it, if any."""
    with terminal.output_to_stderr(as_json), _outage_as_failure(), explained():
        loaded = load(file)
        builder = runnable_of(loaded, select)
        if is_graph(builder):
            if len(builders := builder.builders()) != 1 or len(builder.graph().needs) != 1:
                names = ", ".join(builders) or "it has none"
                raise ConfigurationError(f"a step is for one builder. Add --select NAME ({names}).")
            [builder] = builders.values()
        if not is_builder(builder):
            raise ConfigurationError(f"a step is for a builder, not a {type(builder).__name__}.")
        logger_of(builder).setLevel(terminal.print_logs(verbose))
        yield builder, (vars(loaded.fn) if is_flow(loaded) else {}).get("options", Options())
