"""How a watched builder is doing. Its own thread writes this, and any other may read it."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime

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
        done, total = run.progress()
        counts = sum(list(run.loaded.progress.values()), run.counts)
        items = counts.unchanged + counts.failed_earlier + max(total or 0, counts.built)
        failed = counts.failed + counts.failed_earlier
        ok = not counts.errors and failed <= run.options.failures_allowed(items)
        return cls(done=done, total=total, counts=counts, ok=ok)

    @property
    def progress(self) -> str:
        return f"{self.done:,} of {self.total:,} done" if self.total else f"{self.done:,} done"

    def summary(self, name: str) -> str:
        """The progress and the failures on one line, and the first errors below it."""
        heading = f"{name}: {self.progress} in this round, {self.counts.failed:,} failed"
        errors = (Report(builder=name) + self.counts).summary().splitlines()[1:]
        return "\n".join([heading, *errors])


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A builder at one moment.

    Attributes
    ----------
    lag : float
        Seconds since it heard of the oldest change that it has not built. 0 if there is none.
    rate : float
        Items built in a second, lately.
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
        rounds = [self.report, self.round.counts if self.round else None]
        return max((each.failed + each.failed_earlier for each in rounds if each), default=0)

    @property
    def state(self) -> str:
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
        return ", ".join(words) or ("polling" if self.polls else "watching")


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._heard: float | None = time.monotonic()  # of a change that no round has taken yet
        self._building: float | None = None  # the same, for the round in progress
        self._round_began = time.monotonic()
        self._trouble: float | None = None
        self._samples = deque([(time.monotonic(), 0)])
        self._began = self._as_of = datetime.now(UTC)
        self.report: Report | None = None

    @property
    def changed(self) -> bool:
        return self._heard is not None

    def note_change(self) -> None:
        with self._lock:
            self._heard = self._heard or time.monotonic()

    def begin_round(self) -> None:
        with self._lock:
            self._building, self._heard = self._building or self._heard, None
            self._began = datetime.now(UTC)
            self._round_began = time.monotonic()

    def end_round(self, report: Report) -> None:
        with self._lock:
            self._building = self._building if report.errors else None
            self._trouble = None if report.ok else self._trouble or time.monotonic()
            self.report = report + work_in(self.report or Counts())
            self._as_of = self._began

    def snapshot(self, round: RoundSoFar | None, built_in_round: int, polls: bool) -> Snapshot:
        with self._lock:
            now, samples = time.monotonic(), self._samples
            if round and not round.ok:
                self._trouble = self._trouble or now
            waiting_since = self._building or self._heard or now
            if round and round.total != 0:  # a poll finds changes that no feed told of
                waiting_since = min(waiting_since, self._round_began)
            built = max(samples[-1][1], (self.report.built if self.report else 0) + built_in_round)
            samples.append((now, built))
            while now - samples[1][0] > RATE_SECONDS:
                samples.popleft()
            return Snapshot(
                name=self._name,
                lag=now - waiting_since,
                rate=(built - samples[0][1]) / max(now - samples[0][0], 1),
                built=built,
                report=self.report,
                as_of=self._as_of,
                trouble_seconds=now - (self._trouble or now),
                polls=polls,
                round=round,
            )


_WORK = ("built", "mapped", "gone", "deleted", "moved", "new_orphans")


def work_in(counts: Counts) -> Counts:
    """The counts that add up over rounds. The others describe the target after one of them."""
    return Counts(**{name: getattr(counts, name) for name in _WORK})


def since(earlier: Counts, report: Report) -> Report:
    """A snapshot's report, without the work that an earlier one had already."""
    return replace(report, **{n: getattr(report, n) - getattr(earlier, n) for n in _WORK})
