"""One chunk's part in the limits of the whole run, which decide when it may begin a call.

The limits are `concurrency`, `rate_limit` and the pauses that `RetryLater` asks for. Workers may be
on different machines, so they agree through one stored document, which `usage.py` describes.
`Caller` calls `sync` to keep up with that document, and `delay` before it begins each call.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from prefect_builders.calls.batch_sizes import BatchSizes
from prefect_builders.calls.usage import Share, SharedUsage, Usage

SYNC_SECONDS = 0.1
"""How often a chunk reads and updates the shared record."""
EAGER_SYNC_SECONDS = 0.02
"""The same, while slots are passing from one chunk to another."""
SHORTEST_WAIT_SECONDS = 0.001
SHARE_SECONDS = 30.0
"""How long a chunk's slots stay its own if it does not renew them."""
RESERVED_SECONDS = 0.1
"""How far ahead a chunk reserves turns under `rate_limit`."""
# Calls do not arrive as evenly as they were due. One that is later than this gives up its turn,
# and the spare part of the rate absorbs the rest, so that no second has too many.
LATE_SECONDS = 0.025
USED_RATE = 0.95


class Limits:
    """Keeps to `concurrency`, `rate_limit` and any pause, together with the other workers.

    A *slot* is the right to have one call in flight. A *turn* is a moment at which one call may
    begin. Chunks take both from the shared record, `SharedUsage`.

    Attributes
    ----------
    slots : int
        How many calls this chunk may have in flight now.
    batch_sizes : BatchSizes
        What all the workers have learned about the size of a batch, as far as this one knows.
    """

    def __init__(
        self, usage: SharedUsage, run: str, chunk: str, concurrency: int | None, rate: float | None
    ) -> None:
        self.slots = 0 if concurrency else 1
        self.batch_sizes = BatchSizes()
        self._usage = usage
        self._run = run
        self._chunk = chunk
        self._concurrency = concurrency
        self._seconds_per_turn = 1 / (USED_RATE * rate) if rate else 0.0
        self._fair_slots = self.slots
        self._last_seen = Usage()
        self._next_sync = 0.0
        self._turns = deque[float]()
        self._round_trip = 0.0
        self._calls_are_quick = False
        # What has happened in this chunk since the shared record was last updated.
        self._new_failures = 0
        self._has_new_success = False
        self._new_lessons: list[Callable[[BatchSizes], BatchSizes]] = []

    def sync(self, running: int, waiting: int) -> None:
        """Read and update the shared record, if that is due.

        `running` counts this chunk's calls in flight, and `waiting` those that are yet to begin.
        """
        now = time.time()
        if now < self._next_sync:
            return

        def changed(usage: Usage) -> Usage:
            usage = self._with_news(usage)
            if self._concurrency:
                usage = self._with_share(usage, self._concurrency, running, waiting)
            return usage

        self._last_seen = self._usage.change(changed)
        self._forget_news()
        self._next_sync = now + SYNC_SECONDS
        if mine := self._own_share(self._last_seen.shares):
            self.slots = min(mine.held, self._fair_slots)
            if mine.held != self._fair_slots:
                self._next_sync = now + EAGER_SYNC_SECONDS

    def delay(self, running: int, waiting: int) -> float:
        """Return the seconds to wait before asking again. At 0, a call must begin at once."""
        if running >= self.slots or time.time() < self._last_seen.paused_until:
            return max(SHORTEST_WAIT_SECONDS, self._next_sync - time.time())
        if not self._seconds_per_turn:
            return 0
        self._drop_missed_turns()
        if not self._turns:
            free_slots = self.slots - running
            self._reserve_turns(waiting if self._calls_are_quick else min(waiting, free_slots))
        until_turn = self._turns[0] - time.time()
        if until_turn > 0:
            return min(until_turn, SYNC_SECONDS)
        self._turns.popleft()
        return 0

    def _drop_missed_turns(self) -> None:
        too_late = time.time() - LATE_SECONDS * max(1, self._seconds_per_turn)
        while self._turns and self._turns[0] < too_late:
            self._turns.popleft()

    def _reserve_turns(self, calls: int) -> None:
        """Take the next few turns. They start late enough for the store's answer to be in time."""
        interval = self._seconds_per_turn
        count = max(1, min(calls, math.ceil(RESERVED_SECONDS / interval)))

        def changed(usage: Usage) -> Usage:
            first = max(usage.next_call, usage.paused_until, time.time() + self._round_trip)
            return usage._replace(next_call=first + count * interval)

        asked = time.time()
        self._last_seen = self._usage.change(changed)
        self._round_trip = max(0.0, time.time() - asked - LATE_SECONDS / 2)
        first_turn = self._last_seen.next_call - count * interval
        self._turns.extend(first_turn + number * interval for number in range(count))

    def note_duration(self, seconds: float) -> None:
        """Note how long a call took. A slot whose calls are quick can use several turns."""
        self._calls_are_quick = seconds < self._seconds_per_turn

    def pause(self, seconds: float) -> None:
        """Keep every worker from beginning a call for this long."""
        until = time.time() + seconds
        # Many calls may be refused at once, and one write is enough for all of them.
        if until > self._last_seen.paused_until + LATE_SECONDS:
            self._last_seen = self._usage.change(
                lambda usage: usage._replace(paused_until=max(until, usage.paused_until))
            )

    def wait_out_pause(self) -> None:
        """Sleep until any pause is over. This is for a chunk that makes one call at a time."""
        while True:
            self.sync(running=0, waiting=1)
            seconds_left = self._last_seen.paused_until - time.time()
            if seconds_left <= 0:
                return
            time.sleep(seconds_left)

    @property
    def failing(self) -> int:
        """How many items have failed alone, anywhere in the run, since a call succeeded."""
        return self._failures_in_a_row(self._last_seen)

    def note_failure(self) -> None:
        """Count an item that has failed in a call by itself. Many in a row mean an outage."""
        self._new_failures += 1

    def note_success(self) -> None:
        """Note that a call has succeeded, which ends any series of failures."""
        self._new_failures = 0
        self._has_new_success = True

    def learn(self, lesson: Callable[[BatchSizes], BatchSizes]) -> None:
        """Update `batch_sizes`: here at once, and in the shared record at the next `sync`."""
        learned = lesson(self.batch_sizes)
        if learned != self.batch_sizes:
            self.batch_sizes = learned
            self._new_lessons.append(lesson)

    def leave(self) -> None:
        """Give this chunk's slots to the other chunks."""
        if self._concurrency:
            self.slots = 0

        def changed(usage: Usage) -> Usage:
            shares = tuple(share for share in usage.shares if not self._is_mine(share))
            return self._with_news(usage)._replace(shares=shares)

        self._last_seen = self._usage.change(changed)
        self._forget_news()
        self._next_sync = 0.0

    def _forget_news(self) -> None:
        """Clear this chunk's own changes, now that the shared record has them."""
        self.batch_sizes = self._last_seen.batch_sizes
        self._new_lessons = []
        self._new_failures = 0
        self._has_new_success = False

    def _failures_in_a_row(self, usage: Usage) -> int:
        if self._has_new_success or usage.failing_run != self._run:
            return self._new_failures
        return usage.failing + self._new_failures

    def _with_news(self, usage: Usage) -> Usage:
        """Return the record with this chunk's news of batch sizes, failures and successes."""
        for lesson in self._new_lessons:
            usage = usage._replace(batch_sizes=lesson(usage.batch_sizes))
        failing = self._failures_in_a_row(usage)
        if not failing and usage.failing_run != self._run:
            return usage
        return usage._replace(failing_run=self._run, failing=failing)

    def _is_mine(self, share: Share) -> bool:
        return share.run == self._run and share.chunk == self._chunk

    def _own_share(self, shares: Iterable[Share]) -> Share | None:
        for share in shares:
            if self._is_mine(share):
                return share
        return None

    def _with_share(self, usage: Usage, total: int, running: int, waiting: int) -> Usage:
        """Return the record with this chunk's slots moved towards its fair share of `total`.

        A slot is given up only when its call has ended.
        """
        now = time.time()
        shares = [share for share in usage.shares if share.until > now]
        old = self._own_share(shares)
        if old is None:
            old = Share(self._run, self._chunk, held=0, wanted=0, until=0.0)
            shares.append(old)
        own_index = shares.index(old)
        mine = old._replace(wanted=min(total, running + waiting))
        shares[own_index] = mine

        of_this_run = [share for share in shares if share.run == self._run]
        fair_slots = _fair_shares(total, [share.wanted for share in of_this_run])
        self._fair_slots = fair_slots[of_this_run.index(mine)]
        free = total - sum(share.held for share in of_this_run if share is not mine)
        mine = mine._replace(held=max(running, min(self._fair_slots, free)))
        # An unchanged share is renewed only now and then, as each renewal is a write.
        if mine != old or old.until < now + SHARE_SECONDS / 2:
            mine = mine._replace(until=now + SHARE_SECONDS)
        shares[own_index] = mine
        return usage._replace(shares=tuple(shares))


def _fair_shares(total: int, wanted: list[int]) -> list[int]:
    """Divide `total` equally, but pass on to the others whatever one chunk does not want."""
    shares = [0] * len(wanted)
    smallest_first = sorted(range(len(wanted)), key=lambda index: wanted[index])
    for served, index in enumerate(smallest_first):
        equal_part = math.ceil(total / (len(wanted) - served))
        shares[index] = min(wanted[index], equal_part)
        total -= shares[index]
    return shares
