"""What planning found: the lists that a run works through. They may be too long for memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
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
    """What the plan knows about an item to build."""

    NEW = 1
    """The target has no document for it."""
    LOGGED = 2
    """It has an entry in the failure log."""
    FAILED_BEFORE = 4
    """It failed just as it is now, so it gets one attempt and no retries."""
    DAMAGED = 8
    """Someone edited its documents, so it may replace one that has lost its mark."""


Work = tuple[Any, int, Any]
"""A key to build, its `WorkFlag`, and its hint."""


class Findings:
    """Close it when the run is over.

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
        Those of them that are still to be marked or deleted.
    duplicated : Spool
        Keys that the target has more than once.
    replaced_owners : set of str
        The builders whose documents become this one's, as it takes over from them.
    needless_failures : Spool
        Keys in the failure log that are no longer to be built.
    lookups : Counter
        By the name of each look-up, the items that are stale because of its answer.
    notes, advice : list of str
        What a plan says beside its counts, and those of the notes that a run with work warns of.
    fresh : int
        The work that has not failed before.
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

    def __init__(self, limit: int | None, on_work: Callable[[int], None]) -> None:
        self._limit, self._on_work = limit, on_work
        self.counts = dict.fromkeys(Reason, 0)
        self.samples = defaultdict[Reason, list[Any]](list)
        self.unchanged = self.fresh = self.failed_earlier = self.beyond_limit = self.removals = 0
        self.earlier_failures: list[Failure] = []
        self.notes: list[str] = []
        self.advice: list[str] = []
        self.outside_query = 0
        self.lookups = Counter[str]()
        self.links_are_whole = True
        self.start_over, self.standing_orphans = False, 0
        self.relinked, self.unsettled = Spool[Expected](), Spool[Any]()
        self.replaced_owners: set[str] = set()
        self.work, self.kept = Spool[Work](), Spool[Expected]()
        self.leftovers, self.duplicated = Spool[Any](), Spool[Any]()
        self.needless_failures = Spool[Any]()

    def close(self) -> None:
        for spool in vars(self).values():
            if isinstance(spool, Spool):
                spool.close()

    @property
    def items(self) -> int:
        """How many a clean build would make."""
        untried = self.failed_earlier + self.beyond_limit + self.outside_query
        return len(self.work) + self.unchanged + untried

    def count(self, reason: Reason, key: Any) -> int:
        count = self.counts[reason] = self.counts[reason] + 1
        if count <= SAMPLES:
            self.samples[reason].append(key)
        return count

    def add_work(self, work: Work, reason: Reason, weight: int) -> bool:
        """False if the run's limit leaves the item out."""
        count = self.count(reason, work[0])
        if self._limit and len(self.work) >= self._limit:
            self.beyond_limit += 1
            return False
        self.work.add(work, weight)
        self.fresh += reason is not Reason.FAILED
        if count <= limits.ANNOUNCED_ITEMS:
            self._on_work(len(self.work))
        return True

    def add_new(self, work: list[Work], weights: list[int]) -> None:
        """`add_work` for many new items, as a first build has millions."""
        if self._limit or self.counts[Reason.NEW] < limits.ANNOUNCED_ITEMS:
            for each, weight in zip(work, weights, strict=True):
                self.add_work(each, Reason.NEW, weight)
        else:
            self.work.extend(work, weights)
            self.counts[Reason.NEW] += len(work)
            self.fresh += len(work)

    def add_kept(self, expected: Expected) -> None:
        self.count(Reason.KEPT, expected[0])
        self.kept.add(expected)
        self.unchanged += 1

    def add_untried_failure(self, failure: Failure) -> None:
        self.failed_earlier += 1
        if len(self.earlier_failures) < FAILURES_KEPT:
            self.earlier_failures.append(failure)
