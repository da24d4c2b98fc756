"""`run --local` and `run --pdb`, which never import Prefect."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prefect_builders.cli import terminal
from prefect_builders.engine.local import Display, run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import is_builder, name_of
from prefect_builders.engine.queries import notes_on_query, read_query
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Setting
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.runnables import Runnable, is_chain, is_flow, is_graph
from prefect_builders.releases.actions import Action, carry_out
from prefect_builders.releases.automatic import run_or_release, selection_of
from prefect_builders.releases.survey import Selection
from prefect_builders.workers import explained

if TYPE_CHECKING:
    from prefect_builders.dataflow import DataFlow


def run_here(
    loaded: object,
    runnable: Runnable,
    given: dict[str, Any],
    node_timeout: float | None,
    verbose: int,
    debug: bool,
    action: Action | None = None,
) -> Any:
    """Run, or take a step of a release. Return the report, or a chain's result.

    If the file holds one of our flows, its settings apply.
    """
    if is_flow(runnable):
        raise ConfigurationError(f"{runnable.name} is a Prefect flow, so it cannot run without.")
    if node_timeout is not None and not is_graph(runnable):
        raise ConfigurationError(f"--node-timeout does not apply to {name_of(runnable)}.")
    made_with = vars(loaded.fn) if is_flow(loaded) else {}
    given = given | {"query": read_query(given.get("query"))}
    options = replace(made_with.get("options", Options()), **given)
    options = replace(options, retries=0, workers=1) if debug else options
    level = terminal.print_logs(verbose)
    setting = Setting(serial=debug, in_process=debug, on_start=lambda r: r.logger.setLevel(level))
    with ExitStack() as stack:
        if debug:
            from prefect_builders.workers.debugger import debugging

            stack.enter_context(debugging())
        show = None if debug else stack.enter_context(terminal.progress_bars())
        stack.enter_context(explained())
        timeout = made_with.get("node_timeout") if node_timeout is None else node_timeout
        if action:
            return carry_out(action, selection_here(runnable, setting, show, timeout), options)
        if is_chain(runnable):
            return runnable.run()
        if is_builder(runnable):
            report = run_or_release(
                runnable, options, partial(run_locally, setting=setting, show=show)
            )
            for note in notes_on_query(runnable, options.query, report):
                terminal.note(note)
            return report
        from prefect_builders.dataflow.local_run import LocalGraphRun

        assert is_graph(runnable)
        return LocalGraphRun(runnable, options, setting, show, timeout).run()


def selection_here(
    runnable: Runnable,
    setting: Setting,
    show: Display | None = None,
    node_timeout: float | None = None,
) -> Selection:
    """Return a builder or a pipeline for a release whose runs take place on this machine."""
    if is_builder(runnable):
        return selection_of(runnable, partial(run_locally, setting=setting, show=show))
    if not is_graph(runnable):
        raise ConfigurationError(f"releases are for builders, not a {type(runnable).__name__}.")
    from prefect_builders.dataflow.local_run import LocalGraphRun
    from prefect_builders.dataflow.releasing import selection_of_graph

    def run_graph(dataflow: DataFlow, options: Options) -> Report:
        return LocalGraphRun(dataflow, options, setting, show, node_timeout).run()

    return selection_of_graph(runnable, run_graph)
