"""`prefect-builders status`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from datetime import datetime

from rich.cells import cell_len, set_cell_size

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.exit import FAILED
from prefect_builders.cli.looking import Builders, looking_into
from prefect_builders.durations import seconds_in
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.status import statuses_of
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.errors import ConfigurationError
from prefect_builders.housekeeping.finding import builders_lacking

HEADINGS = ["builder", "target", "last built", "last run", "lag", "status"]


def status(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    max_age: str | None = None,
    as_json: arguments.AsJson = False,
) -> int:
    """Say whether each builder's target is fresh. Exit with 1 unless all are.

    Parameters
    ----------
    max_age
        For monitors: exit with 0 if nothing has failed and no builder's lag is longer than this,
        such as 90s, 15m, 6h or 1d.
    """
    allowed_lag = None if max_age is None else _seconds(max_age)
    with looking_into(file, as_json, select, upstream, downstream) as builders:
        statuses = list(statuses_of(builders.by_name, builders.before).values())
        unlisted = _unlisted_builders(builders, file)
    for line in unlisted:
        terminal.note(line)
    if as_json:
        terminal.say_json(statuses)
    else:
        terminal.say("\n".join(_table(statuses)))
    if allowed_lag is None:
        return 0 if all(each.fresh for each in statuses) else FAILED
    outside = [each.builder for each in statuses if not each.is_within(allowed_lag)]
    if outside:
        terminal.note(f"At fault, or not known to be right within {max_age}: {', '.join(outside)}")
    return FAILED if outside else 0


def _unlisted_builders(builders: Builders, file: str) -> list[str]:
    """Return a sentence about each builder that has written one of the targets, and is not here."""
    definitions = [define(builder) for builder in builders.by_name.values()]
    lines = {}
    for target, name in builders_lacking(definitions):
        lines[target, name] = (
            f"{target} is also written by {name}, which {file} does not have. If that builder is "
            f"no longer used: prefect-builders retire {shlex.quote(file)} {shlex.quote(name)}"
        )
    return list(lines.values())


def _seconds(max_age: str) -> float:
    seconds = seconds_in(max_age)
    if seconds is None:
        raise ConfigurationError(
            f"--max-age {max_age!r} is not a length of time, such as 90s, 15m, 6h or 1d."
        )
    return seconds


def _table(statuses: list[Status]) -> Iterator[str]:
    """Yield aligned lines. Widths are in terminal cells, of which a character may take two."""
    rows = [HEADINGS, *map(_row, statuses)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(set_cell_size, row, widths)).rstrip()


def _row(status: Status) -> list[str]:
    last_run = _time(status.last_run)
    if status.last_run_ok is not None:
        last_run += ", ok" if status.last_run_ok else ", failed"
    # Only a template can count its stale items without running.
    fresh = "fresh" if status.stale is not None else "fresh as of its last run"
    return [
        status.builder,
        ", ".join(status.targets),
        _time(status.last_built),
        last_run,
        _length(status.lag_seconds),
        "; ".join(status.problems) or fresh,
    ]


def _time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC" if time else "-"


def _length(seconds: float | None) -> str:
    """Return a length of time, in the largest unit of which it has at least two."""
    if seconds is None:
        return "-"
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"
