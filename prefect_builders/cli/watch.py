"""`prefect-builders watch`."""

from __future__ import annotations

import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.engine.options import Options, check_number
from prefect_builders.engine.report import show_rate
from prefect_builders.errors import Cancelled
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_flow, runnable_of
from prefect_builders.watch.bulletins import Bulletins
from prefect_builders.watch.progress import WatchSnapshot
from prefect_builders.watch.watcher import POLL_SECONDS, Watcher, watchable

Show = Callable[[list[WatchSnapshot]], None]
DISPLAY_SECONDS = 0.5


def watch(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    poll: float = POLL_SECONDS,
    local: bool = False,
    verbose: Annotated[int, Parameter(alias="-v", count=True)] = 0,
    **flags: Unpack[arguments.FlowFlags],
) -> None:
    """Catch up, and then build each change as it happens, until stopped.

    Parameters
    ----------
    poll
        Seconds between two looks at a store that has no change feed.
    local
        Watch without Prefect.
    verbose
        Show the logs, and with -vv the debugging logs too.
    """
    Options(**flags)  # refuse bad values before anything starts
    check_number("poll", poll, least=0, most=10**6, whole=False)
    loaded = load(file)
    runnable = runnable_of(loaded, select, upstream, downstream)
    watchable(runnable)
    made_with = vars(loaded.fn).get("options") if is_flow(loaded) else None
    options = replace(made_with or Options(), **flags)
    with _live_table() as draw:
        show = _with_bulletins(draw, options, verbose, local)
        if local:
            _watch_here(Watcher(runnable, options, poll), show, verbose)
        else:
            selection = {"select": select, "upstream": upstream, "downstream": downstream}
            _watch_as_flow(loaded, {**flags, **selection}, poll, show, verbose)


def _watch_here(watcher: Watcher, show: Show, verbose: int) -> None:
    level = terminal.print_logs(verbose)
    for definition in watcher.definitions.values():
        definition.logger.setLevel(level)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), watcher:
        while True:
            watcher.wait(DISPLAY_SECONDS)
            show(watcher.snapshots())


def _watch_as_flow(
    loaded: object, settings: dict[str, Any], poll: float, show: Show, verbose: int
) -> None:
    from prefect.exceptions import CancelledRun

    from prefect_builders.cli.session import call_flow, prefect_session
    from prefect_builders.flows.as_flow import as_flow
    from prefect_builders.flows.watch import display, watch_flow

    flow = watch_flow(as_flow(loaded, **settings), poll)
    with prefect_session(verbose):
        display.set(show)
        try:
            call_flow(flow, {})
        except CancelledRun:
            raise Cancelled("the run was cancelled") from None


def _with_bulletins(draw: Show | None, options: Options, verbose: int, local: bool) -> Show:
    """Wrap `show`, so that it also prints the bulletins that the flow's logs will not show."""
    bulletins = Bulletins(options)

    def show(snapshots: list[WatchSnapshot]) -> None:
        for bulletin in bulletins.due(snapshots):
            logged = not local and (verbose or bulletin.level >= logging.WARNING)
            if bulletin.has_news and not logged:
                terminal.note(str(bulletin))
        if draw:
            draw(snapshots)

    return show


@contextmanager
def _live_table() -> Iterator[Show | None]:
    """Yield a function that draws a row for each builder, or None if this is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.table import Column, Table
    from rich.text import Text

    with Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as live:

        def draw(snapshots: list[WatchSnapshot]) -> None:
            numbers = (Column(title, justify="right") for title in ("lag", "rate", "built"))
            table = Table("builder", *numbers, "state", box=None)
            for each in snapshots:
                figures = f"{each.lag:.1f} s", f"{show_rate(each.rate)}/s", f"{each.built:,}"
                table.add_row(Text(terminal.harmless(each.name)), *figures, each.state)
            live.update(table, refresh=True)

        yield draw
