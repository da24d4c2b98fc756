"""The bound on how long `RetryLater` can put a call off."""

from __future__ import annotations

import math
import time

from prefect_builders.errors import BuildersError, RetryLater

MAX_TIMES = 100
MAX_SECONDS = 600
REFUSED_TO_GIVE_UP = 3
"""A chunk stops when so many calls in a row have passed the bound."""
GAVE_UP = "stopped early: the function keeps raising RetryLater. A later run builds the rest."


class Waits:
    """The pauses that one call has asked for."""

    def __init__(self) -> None:
        self._times, self._first = 0, math.inf

    def refusal(self, pause: RetryLater) -> BuildersError | None:
        """Count one more. Gives the call's error if that is too many, or too long."""
        now = time.monotonic()
        self._times, self._first = self._times + 1, min(self._first, now)
        if self._times <= MAX_TIMES and now + pause.seconds - self._first <= MAX_SECONDS:
            return None
        return BuildersError(
            f"the function raised {pause!r}, but a call waits at most {MAX_TIMES} times, and "
            f"{MAX_SECONDS} seconds in all"
        )
