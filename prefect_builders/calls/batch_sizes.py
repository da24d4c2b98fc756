"""What a builder has learned about the size of batch that its service takes.

If a service refuses batches of 100 and takes their halves, the next batches have 75 items, and so
on. `Backlog` reports what happens to each batch, and the workers share the result through `Limits`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

CALLS_TO_CONFIRM = 4
"""A size that has proved too large once is tried again after this many smaller calls."""
CALLS_BETWEEN_TRIES = 50
"""After that it is tried this seldom, in case the service's limit has been raised."""


class BatchSizes(NamedTuple):
    """The bounds of a binary search for the largest batch that works.

    A batch is *too large* if it failed and both its halves then succeeded. A bad item never has
    that effect, because the half that holds it fails too.

    Attributes
    ----------
    working : int
        The largest size that has succeeded.
    too_large : int
        The smallest size that has proved too large, or 0 if none has.
    calls_until_try : int
        How many calls must succeed before `too_large` is tried again.
    """

    working: int = 0
    too_large: int = 0
    calls_until_try: int = 0

    def best(self, batch_size: int) -> int:
        """Return the largest size that is expected to work, up to the builder's `batch_size`."""
        if not self.too_large or self.too_large > batch_size:
            return batch_size
        return (self.working + self.too_large) // 2

    def next_size(self, batch_size: int) -> int:
        """Return the size of the next batch, which now and then is one that was too large."""
        if self.too_large and not self.calls_until_try:
            return min(self.too_large, batch_size)
        return self.best(batch_size)

    def after_new_try(self) -> BatchSizes:
        """Note that a batch of the size `too_large` has begun."""
        return self._replace(calls_until_try=CALLS_BETWEEN_TRIES)

    def after_success(self, size: int) -> BatchSizes:
        """Note that a batch of this size has succeeded. That lifts a bound which it has reached."""
        working = max(self.working, size)
        if size >= self.too_large:
            return BatchSizes(working)
        return BatchSizes(working, self.too_large, max(0, self.calls_until_try - 1))

    def after_too_large(self, size: int) -> BatchSizes:
        """Note that a batch of this size has failed, and that both its halves have succeeded."""
        if size <= self.working:
            # This size has worked before, so it may have met a passing fault. It is in doubt now.
            return self._replace(working=math.ceil(size / 2))
        if self.too_large and size >= self.too_large:
            return self
        return BatchSizes(self.working, size, CALLS_TO_CONFIRM)
