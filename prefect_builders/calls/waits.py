"""The bounds on how long `RetryLater` can put a call off.

A function raises `RetryLater` when its service says to wait. The call is then made again after a
pause. Without these bounds, a service that always says so would keep a run going for ever.
"""

from __future__ import annotations

import math
import time

from prefect_builders.errors import BuildersError, RetryLater
from prefect_builders.workers.faults import headline

MAX_TIMES = 100
MAX_SECONDS = 600
FIRST_FLOOR_SECONDS = 0.1
LAST_FLOOR_SECONDS = 5.0
"""The least pause doubles with each refusal of a call, from the first floor to the last."""
REFUSED_TO_GIVE_UP = 3
"""A chunk stops when this many calls in a row have waited too often or too long."""
GAVE_UP = (
    "stopped early: the function keeps raising RetryLater, or its service keeps"
    " saying to wait. A later run builds the rest."
)


class Waits:
    """The pauses that one call has asked for.

    Attributes
    ----------
    seconds : float
        How long the latest pause is to be: as long as was asked, or the floor if that is longer.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._floor = FIRST_FLOOR_SECONDS
        self._times = 0
        self._first_pause_at = math.inf

    def refusal(self, pause: RetryLater) -> BuildersError | None:
        """Count one more pause. Return the call's error if that is too many, or too long."""
        now = time.monotonic()
        self._times += 1
        self._first_pause_at = min(self._first_pause_at, now)
        self.seconds = max(pause.seconds, self._floor)
        self._floor = min(2 * self._floor, LAST_FLOOR_SECONDS)
        total_seconds = now + self.seconds - self._first_pause_at
        if self._times <= MAX_TIMES and total_seconds <= MAX_SECONDS:
            return None
        raised = headline(pause.__cause__) if pause.__cause__ else repr(pause)
        return BuildersError(
            f"the function raised {raised}, but a call waits at most {MAX_TIMES} times, and "
            f"{MAX_SECONDS} seconds in all"
        )
