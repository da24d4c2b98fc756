"""What planning found: the lists that a run works through. They may be too long for memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from enum import IntFlag
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.spool import Spool

SAMPLES = 5
FAILURES_KEPT = 50


class WorkFlag(IntFlag):
    """Facts that the plan passes to the worker that builds an item."""

    NEW = 1
    """The target has no document for it."""
    LOGGED = 2
    """It has an entry in the failure log."""
    FAILED_BEFORE = 4
    """It failed just as it is now, so it gets one attempt and no retries."""
    DAMAGED = 8
    """Someone edited its documents, so it may replace one that has lost its mark."""


Work = tuple[Any, int, Any]
"""An item to build: its key, its `WorkFlag`s, and the hint by which its lineage reads it.

It is a plain tuple because a first build makes, spools and pickles millions of them.
"""


@dataclass(eq=False)
class Findings:
    """The counts and the lists of keys that planning has found. Close it to delete its files.

    `limit` is the most items that the run may build. `on_work` is told how many there are so
    far, so that workers can start while planning goes on.

    Attributes
    ----------
    work : Spool of Work
        What to build.
    kept : Spool of Expected
        Documents that are right as they are, and need only a new mark.
    relinked : Spool of Expected
        Unchanged documents whose sources have other `_id`s now.
    leftovers : Spool
        Keys of this builder's documents that a clean build would not make.
    unsettled : Spool
        The leftovers that are still to be marked or deleted.
    duplicated : Spool
        Keys that the target has more than once.
    replaced_owners : set of str
        The builders whose documents become this one's, as it takes over from them.
    needless_failures : Spool
        Keys in the failure log that are no longer to be built.
    lookups : Counter
        By the name of each look-up, the items that are stale because of its answer.
    notes, advice : list of str
        `notes` are the remarks that a plan shows beside its counts. `advice` has those of them
        that a run also logs as warnings, if it has work.
    fresh : int
        The number of items to build that have not failed before.
    beyond_limit, outside_query : int
        The stale items that the run's limit leaves out, and the documents that its query hides.
    failed_earlier, earlier_failures
        The number of failures that the run will not try again, and the first of them.
    removals : int
        The documents that would be deleted, or newly marked as orphans.
    standing_orphans : int
        Orphans that are already marked, and were no candidates.
    links_are_whole : bool
        False once a document that needed new links could not be given them.
    start_over : bool
        Whether the builder's documents must all go first, as they have other keys.
    """

    limit: InitVar[int | None] = None
    on_work: InitVar[Callable[[int], None] | None] = None

    work: Spool[Work] = field(default_factory=Spool)
    kept: Spool[Expected] = field(default_factory=Spool)
    relinked: Spool[Expected] = field(default_factory=Spool)
    leftovers: Spool[Any] = field(default_factory=Spool)
    unsettled: Spool[Any] = field(default_factory=Spool)
    duplicated: Spool[Any] = field(default_factory=Spool)
    needless_failures: Spool[Any] = field(default_factory=Spool)

    counts: dict[Reason, int] = field(default_factory=lambda: dict.fromkeys(Reason, 0))
    samples: dict[Reason, list[Any]] = field(default_factory=lambda: defaultdict(list))
    lookups: Counter[str] = field(default_factory=Counter)
    unchanged: int = 0
    fresh: int = 0
    failed_earlier: int = 0
    beyond_limit: int = 0
    outside_query: int = 0
    removals: int = 0
    standing_orphans: int = 0

    earlier_failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    replaced_owners: set[str] = field(default_factory=set)
    links_are_whole: bool = True
    start_over: bool = False

    def __post_init__(self, limit: int | None, on_work: Callable[[int], None] | None) -> None:
        self._limit = limit
        self._on_work = on_work

    def close(self) -> None:
        self.work.close()
        self.kept.close()
        self.relinked.close()
        self.leftovers.close()
        self.unsettled.close()
        self.duplicated.close()
        self.needless_failures.close()

    @property
    def items(self) -> int:
        """The number of items that a clean build would make."""
        untried = self.failed_earlier + self.beyond_limit + self.outside_query
        return len(self.work) + self.unchanged + untried

    def count(self, reason: Reason, key: Any) -> int:
        """Count one key under a reason, and return that reason's count."""
        count = self.counts[reason] + 1
        self.counts[reason] = count
        if count <= SAMPLES:
            self.samples[reason].append(key)
        return count

    def add_work(self, work: Work, reason: Reason, weight: int) -> bool:
        """Add an item to build. Return False if the run's limit leaves it out."""
        count = self.count(reason, work[0])
        if self._limit and len(self.work) >= self._limit:
            self.beyond_limit += 1
            return False
        self.work.add(work, weight)
        if reason is not Reason.FAILED:
            self.fresh += 1
        if self._on_work and count <= limits.ANNOUNCED_ITEMS:
            self._on_work(len(self.work))
        return True

    def add_new(self, work: list[Work], weights: list[int]) -> None:
        """Add many new items at once, which is quicker for the millions of a first build."""
        if self._limit or self.counts[Reason.NEW] < limits.ANNOUNCED_ITEMS:
            for each, weight in zip(work, weights, strict=True):
                self.add_work(each, Reason.NEW, weight)
        else:
            self.work.extend(work, weights)
            self.counts[Reason.NEW] += len(work)
            self.fresh += len(work)

    def add_kept(self, expected: Expected) -> None:
        """Add an item whose document is right, and needs only a new mark."""
        self.count(Reason.KEPT, expected[0])
        self.kept.add(expected)
        self.unchanged += 1

    def add_untried_failure(self, failure: Failure) -> None:
        """Count an item that failed in an earlier run, and that this run does not try again."""
        self.failed_earlier += 1
        if len(self.earlier_failures) < FAILURES_KEPT:
            self.earlier_failures.append(failure)
