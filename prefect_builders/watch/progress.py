"""How a watched builder is doing. Its own thread writes this, and any other may read it."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run

RATE_SECONDS = 5.0
BEHIND_SECONDS = 10.0
"""A builder whose lag is longer than this is behind, and its target is not fresh."""


@dataclass(frozen=True, kw_only=True)
class RoundSoFar:
    """A round that has been planned, and has not ended.

    Attributes
    ----------
    done, total : int
        Items, or a hand-written builder's chunks. `total` is None if it is not known.
    counts : Counts
        What has been written, including by chunks that are unfinished.
    ok : bool
        False once more items have failed than a run may have.
    """

    done: int
    total: int | None
    counts: Counts
    ok: bool = True

    @classmethod
    def of(cls, run: Run) -> RoundSoFar:
        """Return the present state of a run that another thread is driving."""
        done, total = run.progress()
        counts = run.counts_so_far()
        items = counts.unchanged + counts.failed_earlier + max(total or 0, counts.built)
        failed = counts.failed + counts.failed_earlier
        ok = not counts.errors and failed <= run.options.failures_allowed(items)
        return cls(done=done, total=total, counts=counts, ok=ok)

    @property
    def progress(self) -> str:
        return f"{self.done:,} of {self.total:,} done" if self.total else f"{self.done:,} done"

    def summary(self, name: str) -> str:
        """Return the progress and the failures on one line, and the first errors below it."""
        heading = f"{name}: {self.progress} in this round, {self.counts.failed:,} failed"
        errors = (Report(builder=name) + self.counts).summary().splitlines()[1:]
        return "\n".join([heading, *errors])


@dataclass(frozen=True, kw_only=True)
class WatchSnapshot:
    """A builder at one moment.

    Attributes
    ----------
    lag : float
        Seconds since the builder learnt of the oldest change that it has not built, or 0.
    rate : float
        Items built per second, over the last few seconds.
    built : int
        Items built since the watch began.
    report : Report, optional
        The work of all rounds so far, with the failures and the verdict of the last one. None
        until a round has ended.
    as_of : datetime
        When that round began.
    trouble_seconds : float
        For how long its rounds have not been `ok`.
    polls : bool
        Whether one of its inputs has no change feed.
    round : RoundSoFar, optional
        The round in progress.
    """

    name: str
    lag: float
    rate: float
    built: int
    report: Report | None
    as_of: datetime
    trouble_seconds: float
    polls: bool
    round: RoundSoFar | None = None

    @property
    def behind(self) -> bool:
        return self.lag > BEHIND_SECONDS

    @property
    def ok(self) -> bool:
        """Whether neither the last round nor the one in progress would make a run red."""
        return all(each.ok for each in (self.report, self.round) if each)

    @property
    def failed(self) -> int:
        """The failed items that the last round left, or those of the present one, if more."""
        last = self.report or Counts()
        present = self.round.counts if self.round else Counts()
        return max(last.failed + last.failed_earlier, present.failed + present.failed_earlier)

    @property
    def state(self) -> str:
        """A few words on what the builder is doing, such as "catching up, 3 failing"."""
        words = []
        if not self.report or self.behind:
            words.append("catching up")
            if self.round:
                words.append(self.round.progress)
        if self.report and self.report.failed_checks:
            words.append("a check fails")
        elif self.failed:
            words.append(f"{self.failed:,} failing")
        elif not self.ok:
            words.append("in trouble")
        if words:
            return ", ".join(words)
        return "polling" if self.polls else "watching"


class _Sample(NamedTuple):
    """How many items had been built at one time."""

    at: float
    built: int


class WatchProgress:
    """Records one builder's changes and rounds, and gives a `WatchSnapshot` of them to any thread.

    Attributes
    ----------
    report : Report, optional
        As in `WatchSnapshot`.
    """

    def __init__(self, name: str) -> None:
        now = time.monotonic()
        self._name = name
        self._lock = threading.Lock()
        # When the builder learnt of the oldest change that no round has taken, and of the oldest
        # one that a round has taken but not built. A watch starts as if something had changed.
        self._waiting_since: float | None = now
        self._building_since: float | None = None
        self._failing_since: float | None = None
        self._round_began = now
        self._round_began_utc = datetime.now(UTC)
        self._as_of = self._round_began_utc
        self._samples = deque([_Sample(now, 0)])
        self.report: Report | None = None

    @property
    def changed(self) -> bool:
        """Whether an input has changed since the last round began."""
        return self._waiting_since is not None

    def note_change(self) -> None:
        with self._lock:
            self._waiting_since = self._waiting_since or time.monotonic()

    def begin_round(self) -> None:
        with self._lock:
            self._building_since = self._building_since or self._waiting_since
            self._waiting_since = None
            self._round_began_utc = datetime.now(UTC)
            self._round_began = time.monotonic()

    def end_round(self, report: Report) -> None:
        with self._lock:
            if not report.errors:
                self._building_since = None
            if report.ok:
                self._failing_since = None
            elif self._failing_since is None:
                self._failing_since = time.monotonic()
            self.report = report + work_in(self.report or Counts())
            self._as_of = self._round_began_utc

    def snapshot(self, round: RoundSoFar | None, built_in_round: int, polls: bool) -> WatchSnapshot:
        """Return the builder's state now. `round` is the round in progress, if there is one."""
        with self._lock:
            now = time.monotonic()
            if round and not round.ok:
                self._failing_since = self._failing_since or now
            behind_since = self._building_since or self._waiting_since or now
            if round and round.total != 0:  # a poll finds changes that no feed told of
                behind_since = min(behind_since, self._round_began)
            built_before = self.report.built if self.report else 0
            built = max(self._samples[-1].built, built_before + built_in_round)
            return WatchSnapshot(
                name=self._name,
                lag=now - behind_since,
                rate=self._rate_after(_Sample(now, built)),
                built=built,
                report=self.report,
                as_of=self._as_of,
                trouble_seconds=now - (self._failing_since or now),
                polls=polls,
                round=round,
            )

    def _rate_after(self, latest: _Sample) -> float:
        """Add a sample, and return the items built per second over the recent ones."""
        self._samples.append(latest)
        while latest.at - self._samples[1].at > RATE_SECONDS:
            self._samples.popleft()
        oldest = self._samples[0]
        return (latest.built - oldest.built) / max(latest.at - oldest.at, 1)


def work_in(counts: Counts) -> Counts:
    """Return the counts that add up over rounds. The others describe the target after a round."""
    return Counts(
        built=counts.built,
        mapped=counts.mapped,
        gone=counts.gone,
        deleted=counts.deleted,
        moved=counts.moved,
        new_orphans=counts.new_orphans,
    )


def since(earlier: Counts, report: Report) -> Report:
    """Return a snapshot's report, without the work that an earlier snapshot had counted."""
    return replace(
        report,
        built=report.built - earlier.built,
        mapped=report.mapped - earlier.mapped,
        gone=report.gone - earlier.gone,
        deleted=report.deleted - earlier.deleted,
        moved=report.moved - earlier.moved,
        new_orphans=report.new_orphans - earlier.new_orphans,
    )
