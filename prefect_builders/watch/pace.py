"""When a builder's next round is due. Times are those of `time.monotonic`."""

from __future__ import annotations

from prefect_builders.engine.report import Report

GATHER_SECONDS = 0.2
"""Rounds begin at least so far apart, and all changes in between make one batch."""
QUIET_SECONDS = 30.0
"""With no word from a feed, a round still repairs the target and keeps positions fresh."""
LONGEST_AFTER_ERROR = 30.0
LEAST_DELAY = 0.1


class Backoff:
    """A delay that doubles each time."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = max(first, LEAST_DELAY)
        self._longest = max(longest, first)

    def next(self) -> float:
        delay, self._next = self._next, min(2 * self._next, self._longest)
        return delay

    def reset(self) -> None:
        self._next = self._first


class Pace:
    """A builder that follows another gathers for half as long, so that it keeps in step."""

    def __init__(self, retry_delay: float, follows: bool) -> None:
        self._gather = GATHER_SECONDS / (1 + follows)
        self._errors = Backoff(retry_delay, LONGEST_AFTER_ERROR)
        self._earliest = self._latest = 0.0

    def due(self, changed: bool) -> float:
        return max(self._earliest, 0 if changed else self._latest)

    def hurry(self) -> None:
        """Do not sit out the delay after an error, as its cause may have gone."""
        self._earliest = 0

    def after(
        self, report: Report, began: float, now: float, quiet: float, retry_at: float
    ) -> None:
        """Take in a round. Unless woken, the builder rests for `quiet` s, or until `retry_at`."""
        if report.built or not report.errors:
            self._errors.reset()
        if report.errors:
            self._earliest = self._latest = now + self._errors.next()
            return
        self._earliest = began + self._gather
        self._latest = min(now + max(quiet, now - began), retry_at)
