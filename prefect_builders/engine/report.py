"""The `Counts` that chunks add up, and the `Report` that a run returns, with its summary."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import PurePath
from typing import NamedTuple, Self

from prefect_builders.errors import BuildersError
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.manifest.check_results import CheckResult
from prefect_builders.incremental.plan import Reason, show_key

MAX_FAILURES_LISTED = 50
MAX_SLOWEST = 5
ERRORS_IN_SUMMARY = 3
_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3|^<frozen")


class Timing(NamedTuple):
    seconds: float
    item: str


class Cause(NamedTuple):
    """Why some items were stale. `detail` names the parts or the look-ups that had changed."""

    reason: Reason
    items: int
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Counts:
    """What came of some work. Counts add up, and their lists stay bounded.

    Attributes
    ----------
    built, failed : int
        Items that got their result, and items that failed.
    same : int
        Those of the built whose result was already in the target, so that nothing was written.
    mapped : int
        Source documents that a `MapReduceBuilder` mapped. Its `built` counts the reduced keys.
    unchanged : int
        Items that needed no work.
    kept : int
        Those of the unchanged that only got a new mark: adopted ones, or with `keep_results`.
    gone : int
        Planned items that had nothing to build: their source had gone, or the builder dropped them.
    deleted, orphans : int
        Target documents that were removed, and orphans that were left in place.
    moved : int
        Those of the `deleted` that are kept in `<target>._removed`.
    forgotten : int
        Items whose source has gone, and which had no document to remove, as after `SKIP`.
    new_orphans : int
        The orphans whose mark this run changed, which is news for builders downstream.
    failed_earlier : int
        Failures from earlier runs that this one did not try again.
    left_out : int
        Source documents that are another builder's failure records.
    unfinished : int
        Stale items that were not reached. For a hand-written builder, the items that a failed
        chunk had read and not written.
    regrouped : int
        Source documents that changed group between the plan and the reading of their group.
    calls, saved : int
        Calls of a function that is batched, async, limited or cached, repeated ones included, and
        the items that got their result from the cache.
    chunks, failed_chunks : int
        Chunks in all, and those that could not finish.
    failures, errors : tuple
        The first failed items, and the first errors that stopped a chunk or the run.
    checks : tuple of CheckResult
        How each of the builder's checks ended.
    slowest : tuple of Timing
        The items that took longest, each once.
    causes : tuple of Cause
        Why the items were stale.
    last_built : datetime, optional
        The end of the builder's last run that built or removed something, be it this one, in UTC.
    """

    built: int = 0
    same: int = 0
    mapped: int = 0
    unchanged: int = 0
    failed: int = 0
    kept: int = 0
    gone: int = 0
    deleted: int = 0
    moved: int = 0
    forgotten: int = 0
    orphans: int = 0
    new_orphans: int = 0
    failed_earlier: int = 0
    left_out: int = 0
    unfinished: int = 0
    regrouped: int = 0
    calls: int = 0
    saved: int = 0
    chunks: int = 0
    failed_chunks: int = 0
    failures: tuple[Failure, ...] = field(default=(), repr=False)
    errors: tuple[str, ...] = field(default=(), repr=False)
    checks: tuple[CheckResult, ...] = field(default=(), repr=False)
    slowest: tuple[Timing, ...] = field(default=(), repr=False)
    causes: tuple[Cause, ...] = field(default=(), repr=False)
    last_built: datetime | None = field(default=None, repr=False, compare=False)

    def __add__(self, other: Counts) -> Self:
        names = (f.name for f in fields(Counts) if f.name != "last_built")
        total = {name: getattr(self, name) + getattr(other, name) for name in names}
        total["last_built"] = max(filter(None, [self.last_built, other.last_built]), default=None)
        total["failures"] = total["failures"][:MAX_FAILURES_LISTED]
        total["errors"] = tuple(dict.fromkeys(total["errors"]))[:MAX_FAILURES_LISTED]
        total["slowest"] = _slowest_of(total["slowest"])
        return replace(self, **total)

    @property
    def failed_checks(self) -> list[CheckResult]:
        return [check for check in self.checks if check.error]

    def numbers(self) -> dict[str, int]:
        """Return the fields that are plain counts, by name."""
        values = {f.name: getattr(self, f.name) for f in fields(Counts)}
        return {name: value for name, value in values.items() if isinstance(value, int)}


@dataclass(frozen=True, kw_only=True)
class Report(Counts):
    """The result of a run: its `Counts`, the builder's name, the time taken and the verdict."""

    builder: str
    ok: bool = True
    seconds: float = 0.0
    release: str = ""
    """What was staged, published or rolled back, in words."""

    @property
    def rate(self) -> float:
        """Items built in a second."""
        return self.built / self.seconds if self.seconds else 0.0

    def summary(self) -> str:
        """Return the counts on one line, and the first errors below it."""
        always = {"built": self.built, "unchanged": self.unchanged, "failed": self.failed}
        if_any = {
            "came out the same": self.same,
            "mapped": self.mapped,
            "kept": self.kept,
            "gone": self.gone,
            "deleted": self.deleted - self.moved,
            "moved to _removed": self.moved,
            "orphaned": self.orphans,
            "failed in earlier runs": self.failed_earlier,
            "left out (failed upstream)": self.left_out,
            "not reached": self.unfinished,
            "call" if self.calls == 1 else "calls": self.calls,
            "saved by the cache": self.saved,
            f"of {self.chunks} chunks failed": self.failed_chunks,
        }
        shown = always | {words: count for words, count in if_any.items() if count}
        counts = ", ".join(f"{count:,} {words}" for words, count in shown.items())
        items = map(_failure_in_one_line, self.failures)
        errors = [*self.errors, *items][:ERRORS_IN_SUMMARY]
        checks = map(check_in_one_line, self.checks)
        lines = [f"{self.builder}: {counts} ({self.seconds:.1f} s)", *errors, *checks, self.release]
        return "\n  ".join(filter(None, lines))


def _slowest_of(timings: tuple[Timing, ...]) -> tuple[Timing, ...]:
    """Return the slowest items. One that was tried several times counts with its longest try."""
    longest: dict[str, Timing] = {}
    for timing in sorted(timings, reverse=True):
        longest.setdefault(timing.item, timing)
    return tuple(longest.values())[:MAX_SLOWEST]


def show_rate(rate: float) -> str:
    """Write a rate as a whole number, or with two significant digits if it is below ten."""
    if not 0 < rate < 10:
        return f"{rate:,.0f}"
    decimals = 1 - math.floor(math.log10(rate))
    return f"{rate:.{decimals}f}"


def place_in(traceback: str) -> str:
    """Return the last file and line of the user's own in a traceback, such as `shop.py:12`."""
    frames = _FRAME.findall(traceback)
    if not frames:
        return ""
    users_frames = [(file, line) for file, line in frames if not _LIBRARY.search(file)]
    file, line = (users_frames or frames)[-1]
    return f"{PurePath(file).name}:{line}"


def check_in_one_line(check: CheckResult) -> str:
    if not check.error:
        return f"check {check.name}: passed"
    where = place_in(check.traceback)
    return f"check {check.name}: failed: {check.error}" + (f" ({where})" if where else "")


def _failure_in_one_line(failure: Failure) -> str:
    """Describe a failed item, as in `7: KeyError: 'price' (shop.py:12, chunk 1/4)`."""
    places = [place_in(failure.traceback), failure.chunk and f"chunk {failure.chunk}"]
    where = ", ".join(filter(None, places))
    return f"{show_key(failure.key)}: {failure.error}" + (f" ({where})" if where else "")


class BuildFailed(BuildersError):
    """A chunk, a check or too many items failed. Good results were written."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report.summary()
