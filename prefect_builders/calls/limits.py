"""One chunk's part in the limits of the whole run: when it may begin a call."""

from __future__ import annotations

import math
import time
from collections import deque

from prefect_builders.calls.usage import Share, SharedUsage, Usage

LOOK_SECONDS = 0.1
EAGER_LOOK_SECONDS = 0.02
SHARE_SECONDS = 30.0
RESERVED_SECONDS = 0.1
# Calls do not arrive as evenly as they were due. One that is later than this gives up its turn,
# and the spare part of the rate absorbs the rest, so that no second has too many.
LATE_SECONDS = 0.025
USED_RATE = 0.95


class Limits:
    """Keeps to `concurrency`, `rate_limit` and any pause, together with the other workers.

    Attributes
    ----------
    slots : int
        How many calls this chunk may have in flight now.
    """

    def __init__(
        self, usage: SharedUsage, run: str, chunk: str, concurrency: int | None, rate: float | None
    ) -> None:
        self._usage, self._run, self._chunk, self._concurrency = usage, run, chunk, concurrency
        self._interval = 1 / (USED_RATE * rate) if rate else 0.0
        self.slots = 0 if concurrency else 1
        self._fair_slots = self.slots
        self._seen = Usage()
        self._next_look = 0.0
        self._turns = deque[float]()
        self._round_trip = 0.0
        self._calls_are_quick = False
        self._failed, self._succeeded = 0, False

    def look(self, running: int, waiting: int) -> None:
        """Exchange news with the other workers, if it is time. `waiting` counts calls to come."""
        if (now := time.time()) < self._next_look:
            return

        def changed(usage: Usage) -> Usage:
            usage = self._with_failures(usage)
            return self._with_share(usage, running, waiting) if self._concurrency else usage

        self._seen = self._usage.change(changed)
        self._failed, self._succeeded = 0, False
        if mine := next(filter(self._is_mine, self._seen.shares), None):
            self.slots = min(mine.held, self._fair_slots)
        changing_hands = mine and mine.held != self._fair_slots
        self._next_look = now + (EAGER_LOOK_SECONDS if changing_hands else LOOK_SECONDS)

    def delay(self, running: int, waiting: int) -> float:
        """Seconds to wait before asking again. At 0, the caller has a turn and must use it now."""
        if running >= self.slots or time.time() < self._seen.paused_until:
            return max(0.001, self._next_look - time.time())
        if not self._interval:
            return 0
        too_late = time.time() - LATE_SECONDS * max(1, self._interval)
        while self._turns and self._turns[0] < too_late:
            self._turns.popleft()
        if not self._turns:
            self._reserve(waiting if self._calls_are_quick else min(waiting, self.slots - running))
        if (early := self._turns[0] - time.time()) > 0:
            return min(early, LOOK_SECONDS)
        self._turns.popleft()
        return 0

    def _reserve(self, calls: int) -> None:
        """Take the next few turns. They start late enough for the store's answer to be in time."""
        count = max(1, min(calls, math.ceil(RESERVED_SECONDS / self._interval)))

        def changed(usage: Usage) -> Usage:
            first = max(usage.next_call, usage.paused_until, time.time() + self._round_trip)
            return usage._replace(next_call=first + count * self._interval)

        asked = time.time()
        self._seen = self._usage.change(changed)
        self._round_trip = max(0.0, time.time() - asked - LATE_SECONDS / 2)
        self._turns += (self._seen.next_call - n * self._interval for n in range(count, 0, -1))

    def note_duration(self, seconds: float) -> None:
        """A slot whose calls end before the next turn can use several turns in a row."""
        self._calls_are_quick = seconds < self._interval

    def pause(self, seconds: float) -> None:
        """Have every worker begin no call for this long."""
        until = time.time() + seconds
        if until > self._seen.paused_until + LATE_SECONDS:  # many calls may be refused at once
            self._seen = self._usage.change(
                lambda usage: usage._replace(paused_until=max(until, usage.paused_until))
            )

    def wait_out_pause(self) -> None:
        """For a worker that makes one call at a time, with no other limit."""
        self.look(0, 1)
        while (left := self._seen.paused_until - time.time()) > 0:
            time.sleep(left)
            self.look(0, 1)

    @property
    def failing(self) -> int:
        """How many items have failed alone, anywhere in the run, since a call succeeded."""
        return self._failing_after(self._seen)

    def note_failure(self) -> None:
        self._failed += 1

    def note_success(self) -> None:
        self._failed, self._succeeded = 0, True

    def leave(self) -> None:
        """Give this chunk's slots to the others."""
        if self._concurrency:
            self.slots = 0

        def changed(usage: Usage) -> Usage:
            shares = tuple(share for share in usage.shares if not self._is_mine(share))
            return self._with_failures(usage)._replace(shares=shares)

        self._seen = self._usage.change(changed)
        self._failed, self._succeeded, self._next_look = 0, False, 0.0

    def _failing_after(self, usage: Usage) -> int:
        goes_on = usage.failing_run == self._run and not self._succeeded
        return self._failed + usage.failing * goes_on

    def _with_failures(self, usage: Usage) -> Usage:
        failing = self._failing_after(usage)
        if not failing and usage.failing_run != self._run:
            return usage
        return usage._replace(failing_run=self._run, failing=failing)

    def _is_mine(self, share: Share) -> bool:
        return (share.run, share.chunk) == (self._run, self._chunk)

    def _with_share(self, usage: Usage, running: int, waiting: int) -> Usage:
        """Move towards a fair share. A slot is given up only when its call has ended."""
        total, now = self._concurrency or 1, time.time()
        shares = [share for share in usage.shares if share.until > now]
        if not (old := next(filter(self._is_mine, shares), None)):
            shares.append(old := Share(self._run, self._chunk, 0, 0, 0.0))
        mine = old._replace(wanted=min(total, running + waiting))
        ours = [mine if share is old else share for share in shares if share.run == self._run]
        self._fair_slots = _fair_shares(total, [share.wanted for share in ours])[ours.index(mine)]
        free = total - sum(share.held for share in ours if share is not mine)
        mine = mine._replace(held=max(running, min(self._fair_slots, free)))
        if mine != old or old.until < now + SHARE_SECONDS / 2:
            mine = mine._replace(until=now + SHARE_SECONDS)
        return usage._replace(shares=tuple(mine if share is old else share for share in shares))


def _fair_shares(total: int, wanted: list[int]) -> list[int]:
    """Equal parts, but what one does not want goes to the others. The earlier get the odd ones."""
    shares = [0] * len(wanted)
    modest_first = sorted(range(len(wanted)), key=wanted.__getitem__)
    for done, at in enumerate(modest_first):
        shares[at] = min(wanted[at], math.ceil(total / (len(wanted) - done)))
        total -= shares[at]
    return shares
