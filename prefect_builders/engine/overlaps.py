"""What follows a run that another run of the same builder has overlapped.

Either may have written an older result over a newer one. Whichever ends last has seen the other
in the manifest, and plans again with the target to itself. So runs need no lock.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report

MOST_PASSES = 5
_OF_EVERY_PASS = ("built", "kept", "gone", "deleted", "new_orphans", "calls", "saved", "chunks")


def caught_up(report: Report, options: Options, run: Callable[[Options], Report]) -> Report:
    """The report, once a further pass has built whatever an overlap left stale."""
    for _ in range(MOST_PASSES - 1):
        if not (report.overlapped and report.ok):
            break
        report = _joined(report, run(replace(options, full=False, retry_failed=False)))
    if report.overlapped and report.ok:
        error = (
            f"other runs of {report.builder} overlapped each of {MOST_PASSES} passes, so older "
            "results may have replaced newer ones. Start it less often, or use watch."
        )
        report = replace(report, ok=False) + Counts(errors=(error,))
    return replace(report, overlapped=False)


def _joined(first: Report, last: Report) -> Report:
    """The work of both passes, and the state in which the last one left the target."""
    work = Counts(slowest=first.slowest, **{name: getattr(first, name) for name in _OF_EVERY_PASS})
    unchanged = max(0, last.unchanged - first.built)
    return replace(last + work, unchanged=unchanged, seconds=first.seconds + last.seconds)
