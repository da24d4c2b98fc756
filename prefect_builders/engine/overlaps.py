"""Repeating a run that was disturbed, until it has had one undisturbed pass.

A *pass* is one plan with its chunks. The usual disturbance is another run of the same builder:
either run may have written an older result over a newer one. Runs take no lock. Instead each saves
its id in the manifest, as `writer`, before it writes. A run that finds another id there at its end
(`end_writes`) reports `Disturbed`, and `caught_up` then makes another pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.errors import Superseded
from prefect_builders.incremental.records import Records

MOST_PASSES = 5
_COUNTS_SUMMED_OVER_PASSES = (
    "slowest",
    "causes",
    "built",
    "same",
    "kept",
    "gone",
    "deleted",
    "moved",
    "forgotten",
    "new_orphans",
    "calls",
    "saved",
    "chunks",
)


class Disturbance(Enum):
    """Why a pass may have left the target wrong, and what to do if that keeps happening."""

    OVERLAP = (
        "another run overlapped it, so older results may have replaced newer ones",
        "Start it less often",
    )
    LOSS = (
        "documents vanished from the target while it ran",
        "Find out what drops or empties the target",
    )
    REGROUPING = (
        "documents changed group while it read them, so some may be counted twice or not at all",
        "Run it while the source is quiet, or on a replica set, which can be read at one moment",
    )


@dataclass(frozen=True, kw_only=True)
class Disturbed(Report):
    """The report of a pass that would be green, had it not been disturbed."""

    disturbance: Disturbance

    @classmethod
    def of(cls, report: Report, disturbance: Disturbance) -> Disturbed:
        empty = cls(builder=report.builder, seconds=report.seconds, disturbance=disturbance)
        return empty + report


@dataclass(frozen=True, kw_only=True)
class Blocked(Report):
    """The report of a pass in which a unique index refused values that may be free by now."""

    @classmethod
    def of(cls, report: Report) -> Blocked:
        return cls(builder=report.builder, ok=report.ok, seconds=report.seconds) + report


class FurtherPass(Options):
    """The options of a pass that follows a disturbed one."""


def end_writes(records: Records, writer: str, options: Options) -> tuple[bool, tuple[str, ...]]:
    """Note in the manifest that this run has stopped writing, and look for an overlap.

    `writer` is the id that the run saved before it wrote, or empty if it saved none. Returns
    whether this run must make another pass, and an error if another version of the builder has run.
    """
    try:
        records.check_version()
    except Superseded as error:
        errors: tuple[str, ...] = (str(error),)
    else:
        errors = ()
    if not writer:
        return False, errors
    latest = records.amend(lambda latest: replace(latest, writer=writer, writing=False))
    # `latest` is the manifest as it was before that change. Another run that seems to be writing
    # may have been killed, so a first pass does not rely on it to mend the overlap. A further pass
    # does, or two runs on a busy source would keep each other going.
    other_run_will_mend = latest.writing and isinstance(options, FurtherPass)
    return latest.writer != writer and not (other_run_will_mend or errors), errors


def caught_up(report: Report, options: Options, run: Callable[[Options], Report]) -> Report:
    """Return the report, once further passes have built whatever a disturbance left stale."""
    # With a query or a limit, another pass might not reach the documents that were overwritten.
    narrowed = options.query or options.limit
    again = FurtherPass(**vars(replace(options, full=False, retry_failed=False)))
    for _ in range(MOST_PASSES - 1):
        if isinstance(report, Disturbed) and not narrowed:
            report = joined(report, run(again))
        elif isinstance(report, Blocked):
            # Use one chunk: within a batch, a unique value can pass along any number of documents.
            report = joined(report, run(replace(again, chunks=1)))
    if not isinstance(report, Disturbed):
        return report
    cause, remedy = report.disturbance.value
    if narrowed:
        error = f"the run is not right: {cause}. Run it again with no limit or query."
    else:
        error = f"the run is not right after {MOST_PASSES} passes: {cause}. {remedy}."
    return Report(builder=report.builder, ok=False, seconds=report.seconds) + replace(
        report, errors=(error,)
    )


def joined(first: Report, last: Report) -> Report:
    """Return the work of both passes, and the state in which the last one left the target."""
    work = Counts(**{name: getattr(first, name) for name in _COUNTS_SUMMED_OVER_PASSES})
    unchanged = max(0, last.unchanged - first.built)
    failed_in_first = max(0, last.failed_earlier - first.failed_earlier)
    return replace(
        last + work,
        unchanged=unchanged,
        failed=last.failed + failed_in_first,
        failed_earlier=last.failed_earlier - failed_in_first,
        seconds=first.seconds + last.seconds,
    )
