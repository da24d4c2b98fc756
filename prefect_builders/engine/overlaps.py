"""What follows a run that another run of the same builder has overlapped.

Either may have written an older result over a newer one. One that finds the other's note in the
manifest plans again, until a pass has had the target to itself. So runs need no lock.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.incremental.records import Records

MOST_PASSES = 5
_OF_EVERY_PASS = (
    "slowest",
    "causes",
    "built",
    "kept",
    "gone",
    "deleted",
    "moved",
    "new_orphans",
    "calls",
    "saved",
    "chunks",
)


class Overlapped(Report):
    """The report of a pass that would be green, had no other run ended its writes meanwhile."""


class FurtherPass(Options):
    """The options of a pass that follows an overlap."""


def end_writes(records: Records, writer: str, options: Options) -> tuple[bool, tuple[str, ...]]:
    """Whether it falls to this run to mend an overlap, and an error if it is out of date.

    `writer` is the id under which it noted its beginning, or empty if it did not.
    """
    latest = records.latest()
    outdated = latest.definition != records.manifest.definition
    # A run that seems to be writing may have been killed, so it is not relied on at once. After
    # that it is, or two runs on a busy source would keep each other going.
    leaves_it = latest.writing and isinstance(options, FurtherPass)
    mends = bool(writer) and latest.writer != writer and not (leaves_it or outdated)
    if writer:
        records.note_end_of_writes(latest, writer)
    error = (
        f"a later run has built {records.manifest.given_name} with other code, parameters or "
        "query, and this one may have written over its results. Run the present version again."
    )
    return mends, (error,) if outdated else ()


def caught_up(report: Report, options: Options, run: Callable[[Options], Report]) -> Report:
    """The report, once a further pass has built whatever an overlap left stale."""
    narrowed = options.query or options.limit  # so a pass might not reach what it wrote over
    for _ in range(0 if narrowed else MOST_PASSES - 1):
        if isinstance(report, Overlapped):
            again = FurtherPass(**vars(replace(options, full=False, retry_failed=False)))
            report = _joined(report, run(again))
    if not isinstance(report, Overlapped):
        return report
    overlap, remedy = (
        ("another run overlapped this one", "Run it again with no limit or query")
        if narrowed
        else (f"other runs overlapped each of {MOST_PASSES} passes", "Start it less often")
    )
    error = f"{overlap}, so older results may have replaced newer ones. {remedy}."
    return replace(Report(**vars(report)), ok=False, errors=(error,))


def _joined(first: Report, last: Report) -> Report:
    """The work of both passes, and the state in which the last one left the target."""
    work = Counts(**{name: getattr(first, name) for name in _OF_EVERY_PASS})
    unchanged = max(0, last.unchanged - first.built)
    return replace(last + work, unchanged=unchanged, seconds=first.seconds + last.seconds)
