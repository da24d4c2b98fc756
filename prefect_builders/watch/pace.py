"""When a builder's next round is due. Times are those of `time.monotonic`."""

from __future__ import annotations

from prefect_builders.engine.report import Report

GATHER_SECONDS = 0.2
"""Rounds that keep building the same items begin this far apart, so that a burst is one batch."""
QUICK_GATHER_SECONDS = 0.04
"""The same for rounds that build other items each time, where waiting would save no work."""
QUIET_SECONDS = 30.0
"""The longest time between rounds. Even an idle round repairs the target and renews positions."""
LONGEST_AFTER_ERROR = 30.0
LEAST_DELAY = 0.1


class Backoff:
    """A delay that doubles each time."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = max(first, LEAST_DELAY)
        self._next = self._first
        self._longest = max(longest, first)

    def next(self) -> float:
        delay = self._next
        self._next = min(2 * delay, self._longest)
        return delay

    def reset(self) -> None:
        self._next = self._first


class Pace:
    """Keeps the earliest and the latest time for a builder's next round.

    A builder that `follows` another gathers changes for half as long, so that it keeps in step.
    """

    def __init__(self, retry_delay: float, follows: bool) -> None:
        self._gather_share = 0.5 if follows else 1.0
        self._error_backoff = Backoff(retry_delay, LONGEST_AFTER_ERROR)
        self._earliest = 0.0
        self._latest = 0.0

    def due(self, changed: bool) -> float:
        """Return when the next round should begin, given whether an input has changed."""
        if changed:
            return self._earliest
        return max(self._earliest, self._latest)

    def hurry(self) -> None:
        """Allow a round at once, as the cause of the last error may have gone."""
        self._earliest = 0

    def after(
        self,
        report: Report,
        began: float,
        now: float,
        quiet: float,
        duty_at: float,
        is_quick: bool = False,
    ) -> None:
        """Set the times after a round.

        If nothing changes, the builder rests for `quiet` seconds, but not beyond `duty_at`.
        `is_quick` says that the round built other items than the one before it.
        """
        if report.built or not report.errors:
            self._error_backoff.reset()
        if report.errors:
            self._earliest = now + self._error_backoff.next()
            self._latest = self._earliest
            return
        gather_seconds = QUICK_GATHER_SECONDS if is_quick else GATHER_SECONDS
        self._earliest = began + self._gather_share * gather_seconds
        rest = max(quiet, now - began)  # so that slow polls take at most half of the time
        self._latest = min(now + rest, duty_at)
