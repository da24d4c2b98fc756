"""What a run would do, and what it did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from prefect_builders.stores.documents.encoding import to_json

MAX_FAILURES_LISTED = 50
MAX_SLOWEST = 5
ERRORS_IN_SUMMARY = 3


class Reason(StrEnum):
    """Why a target document needs attention."""

    NEW = "new"
    CHANGED = "changed"
    BUILDER_CHANGED = "builder changed"
    FORCED = "full rebuild"
    FAILED = "failed"
    ORPHAN = "orphan"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Plan:
    """What a run would do: counts by reason, with a few keys for each."""

    builder: str
    to_build: int
    to_delete: int
    unchanged: int
    counts: Mapping[Reason, int]
    samples: Mapping[Reason, list[Any]]


@dataclass(frozen=True)
class Failure:
    """An item that could not be built."""

    key: Any
    error: str
    traceback: str = ""


class Timing(NamedTuple):
    seconds: float
    item: str


@dataclass(frozen=True, kw_only=True)
class Counts:
    """What came of some work. Counts add up, and their lists stay bounded.

    Attributes
    ----------
    built, failed : int
        Items that were written, and items that failed.
    mapped : int
        Source documents that a `MapReduceBuilder` mapped. Its `built` counts the reduced keys.
    unchanged : int
        Items that needed no work.
    deleted, orphans : int
        Target documents that were removed, and orphans that were left in place.
    failed_earlier : int
        Failures from earlier runs that this one did not try again.
    left_out : int
        Source documents that are another builder's failure records.
    unfinished : int
        Stale items that were not reached.
    chunks, failed_chunks : int
        Chunks in all, and those that could not finish.
    failures, errors : tuple
        The first failed items, and the first errors that stopped a chunk or the run.
    slowest : tuple of Timing
        The items that took longest.
    """

    built: int = 0
    mapped: int = 0
    unchanged: int = 0
    failed: int = 0
    deleted: int = 0
    orphans: int = 0
    failed_earlier: int = 0
    left_out: int = 0
    unfinished: int = 0
    chunks: int = 0
    failed_chunks: int = 0
    failures: tuple[Failure, ...] = field(default=(), repr=False)
    errors: tuple[str, ...] = field(default=(), repr=False)
    slowest: tuple[Timing, ...] = field(default=(), repr=False)

    def __add__(self, other: Counts) -> Self:
        total = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(Counts)}
        total["failures"] = total["failures"][:MAX_FAILURES_LISTED]
        total["errors"] = tuple(dict.fromkeys(total["errors"]))[:MAX_FAILURES_LISTED]
        total["slowest"] = tuple(sorted(total["slowest"], reverse=True)[:MAX_SLOWEST])
        return replace(self, **total)

    def numbers(self) -> dict[str, int]:
        values = {f.name: getattr(self, f.name) for f in fields(Counts)}
        return {name: value for name, value in values.items() if isinstance(value, int)}


@dataclass(frozen=True, kw_only=True)
class Report(Counts):
    """The result of a run: its `Counts`, the builder's name, the time taken and the verdict."""

    builder: str
    ok: bool = True
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        """Items built in a second."""
        return self.built / self.seconds if self.seconds else 0.0

    def summary(self) -> str:
        """The counts on one line, and the first errors below it."""
        always = {"built": self.built, "unchanged": self.unchanged, "failed": self.failed}
        if_any = {
            "mapped": self.mapped,
            "deleted": self.deleted,
            "orphaned": self.orphans,
            "failed in earlier runs": self.failed_earlier,
            "left out (failed upstream)": self.left_out,
            "not reached": self.unfinished,
            f"of {self.chunks} chunks failed": self.failed_chunks,
        }
        shown = always | {words: count for words, count in if_any.items() if count}
        counts = ", ".join(f"{count:,} {words}" for words, count in shown.items())
        items = (f"{show_key(failure.key)}: {failure.error}" for failure in self.failures)
        errors = [*self.errors, *items][:ERRORS_IN_SUMMARY]
        return "\n  ".join([f"{self.builder}: {counts} ({self.seconds:.1f} s)", *errors])


def show_key(key: Any, limit: int = 120) -> str:
    """A key as one would write it in a query."""
    text = repr(key) if isinstance(key, str) else to_json(key)
    return text if len(text) <= limit else f"{text[:limit]}…"
