"""The processor, which takes a page of a template's items and gives a page of results.

Every item goes the same way, whatever the builder's options:

    item ── Route.start ── Task ── the function is called ── Route.finish ── ItemResult

Only the step in the middle varies. A `Processor` is the part that makes the calls:

- `DirectProcessor` calls the function for one item after another.
- `ScheduledProcessor` makes calls that are batched, async, concurrent or rate-limited.
- `CachedProcessor` does the same, but only for inputs that the cache lacks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence

from prefect_builders.engine.template.messages import ItemResult
from prefect_builders.engine.template.reader import PlacedItem


class Processor(ABC):
    """Gives a result for each item that it takes.

    Both pages are streams. An item is read only when it is needed, and its result is given as soon
    as it is known, so a slow item never holds up the writing of those before it.

    Attributes
    ----------
    write_seconds : float
        How long a result may wait before it is written.
    is_at_rest : bool
        Whether no call is in flight and no limit is held, so that the page may be left waiting.
    has_given_up : bool
        Whether it has stopped because the function keeps raising `RetryLater`.
    """

    write_seconds = 1.0

    def __init__(self) -> None:
        self.is_at_rest = True
        self.has_given_up = False
        self._is_stopped = False

    @abstractmethod
    def process(self, items: Iterator[PlacedItem]) -> Generator[ItemResult | None]:
        """Yield the items' results, in any order.

        While calls are in flight it also yields None several times a second, which lets the caller
        write the results that are due.
        """

    def stop(self) -> None:
        """Take no more items. Those whose calls have begun still get their results."""
        self._is_stopped = True

    def before_write(self) -> None:  # noqa: B027 - only a cache has anything to store
        """Store whatever must be safe before a batch of results is written."""

    def after_write(self, results: Sequence[ItemResult], failed: Collection[int]) -> int:
        """Take note of a written batch, in which the items at the `failed` positions have failed.

        Return how many of its items were built without a call of their own.
        """
        return 0
