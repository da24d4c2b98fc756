"""When a builder's next round is due. Times are those of `time.monotonic`."""

from __future__ import annotations

import math

from prefect_builders.engine.report import Report

GATHER_SECONDS = 0.2
"""Rounds begin at least so far apart, and all changes in between make one batch."""
QUIET_SECONDS = 30.0
"""With no word from a feed, a round still repairs the target and keeps positions fresh."""
LONGEST_AFTER_ERROR, LONGEST_AFTER_FAILURE = 30.0, 300.0
LEAST_DELAY = 0.1
RETRY_SHARE = 0.1
"""The most of its time that a builder spends on items that have failed before."""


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

    def __init__(self, retry_delay: float, follows: bool, retries_items: bool) -> None:
        self._gather, self._retries_items = GATHER_SECONDS / (1 + follows), retries_items
        self._errors = Backoff(retry_delay, LONGEST_AFTER_ERROR)
        self._failures = Backoff(retry_delay, LONGEST_AFTER_FAILURE)
        self._earliest = self._latest = self._no_retry_before = 0.0
        self._retry_at = 0.0  # failures from before the watch are tried in its first round
        self._failing = 0

    def due(self, changed: bool) -> float:
        return max(self._earliest, 0 if changed else min(self._latest, self._retry_at))

    def retries(self, now: float) -> bool:
        """Whether a round that begins now takes the failed items too."""
        return self._retries_items and now >= self._retry_at

    def hurry(self) -> None:
        """Do not sit out the delay after an error, as its cause may have gone."""
        self._earliest = 0

    def after(self, report: Report, began: float, now: float, quiet: float) -> None:
        """Take in a round. If nothing wakes the builder, it rests for `quiet` seconds."""
        if report.built or not report.errors:
            self._errors.reset()
        if report.errors:
            self._earliest = self._latest = now + self._errors.next()
            return
        self._earliest, self._latest = began + self._gather, now + max(quiet, now - began)
        self._plan_retry(report, began, now)

    def _plan_retry(self, report: Report, began: float, now: float) -> None:
        retried, before = self.retries(began), self._failing
        self._failing = report.failed + report.failed_earlier
        if not (self._failing and self._retries_items):
            self._retry_at, self._no_retry_before = math.inf, 0.0
            return
        if retried and before:
            self._no_retry_before = now + min((now - began) / RETRY_SHARE, LONGEST_AFTER_FAILURE)
        is_new = self._failing > before or (report.failed and not retried)
        if is_new:
            self._failures.reset()
        if is_new or retried:
            due = max(now + self._failures.next(), self._no_retry_before)
            self._retry_at = due if retried else min(due, self._retry_at)
