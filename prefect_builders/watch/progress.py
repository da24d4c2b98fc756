"""How a watched builder is doing. Its own thread writes this, and any other may read it."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from prefect_builders.engine.report import Counts, Report

RATE_SECONDS = 5.0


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
    """

    name: str
    lag: float
    rate: float
    built: int
    report: Report | None
    as_of: datetime
    trouble_seconds: float
    polls: bool

    @property
    def state(self) -> str:
        if not (report := self.report):
            return "catching up"
        if report.failed_checks:
            return "a check fails"
        if failed := report.failed + report.failed_earlier:
            return f"{failed:,} failing"
        return "in trouble" if not report.ok else "polling" if self.polls else "watching"


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._heard: float | None = time.monotonic()  # of a change that no round has taken yet
        self._building: float | None = None  # the same, for the round in progress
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

    def end_round(self, report: Report) -> None:
        with self._lock:
            self._building = self._building if report.errors else None
            self._trouble = None if report.ok else self._trouble or time.monotonic()
            self.report = report + work_in(self.report or Counts())
            self._as_of = self._began

    def snapshot(self, built_in_round: int, polls: bool) -> Snapshot:
        with self._lock:
            now, samples = time.monotonic(), self._samples
            built = max(samples[-1][1], (self.report.built if self.report else 0) + built_in_round)
            samples.append((now, built))
            while now - samples[1][0] > RATE_SECONDS:
                samples.popleft()
            return Snapshot(
                name=self._name,
                lag=now - (self._building or self._heard or now),
                rate=(built - samples[0][1]) / max(now - samples[0][0], 1),
                built=built,
                report=self.report,
                as_of=self._as_of,
                trouble_seconds=now - (self._trouble or now),
                polls=polls,
            )


_WORK = ("built", "mapped", "gone", "deleted", "moved", "new_orphans")


def work_in(counts: Counts) -> Counts:
    """The counts that add up over rounds. The others describe the target after one of them."""
    return Counts(**{name: getattr(counts, name) for name in _WORK})


def since(earlier: Counts, report: Report) -> Report:
    """A snapshot's report, without the work that an earlier one had already."""
    return replace(report, **{n: getattr(report, n) - getattr(earlier, n) for n in _WORK})
