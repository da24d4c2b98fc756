"""`prefect-builders status`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import looking_into
from prefect_builders.engine.inspection.status import Status, status_of


def status(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    as_json: arguments.AsJson = False,
) -> int:
    """Say whether each builder's target is fresh. Exit with 1 unless all are."""
    found: dict[str, Status] = {}
    with looking_into(file, as_json, select, upstream, downstream) as builders:
        for name, builder in builders.by_name.items():
            before = builders.before(name)
            waits = [each for each in found if each in before and not found[each].fresh]
            found[name] = replace(status_of(builder, waits), builder=name)
    if as_json:
        terminal.say_json(list(found.values()))
    else:
        terminal.say("\n".join(_table(list(found.values()))))
    return int(not all(each.fresh for each in found.values()))


def _table(statuses: list[Status]) -> Iterator[str]:
    rows = [["builder", "target", "last right", "last run", "status"], *map(_row, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _row(status: Status) -> list[str]:
    ending = {True: ", ok", False: ", failed", None: ""}[status.last_run_ok]
    fresh = "fresh" if status.stale is not None else "fresh as of its last run"
    times = [_time(status.last_right), _time(status.last_run) + ending]
    return [status.builder, ", ".join(status.targets), *times, "; ".join(status.problems) or fresh]


def _time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC" if time else "-"
