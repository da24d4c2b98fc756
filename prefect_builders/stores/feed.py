"""A change feed says which documents of a store were written since a position."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect_builders.stores.documents.values import Document

Position = Document
"""A place in a feed. It can be stored as BSON, and only a feed knows what is inside."""


@dataclass(frozen=True)
class NoFeed:
    """The answer of a store that cannot say what changed, such as "it is a view"."""

    reason: str


@dataclass(frozen=True)
class PositionLost:
    """The answer of a feed that cannot say what changed since a position. Anything may have."""

    reason: str


@dataclass(frozen=True)
class Changes:
    """One reading of a feed.

    Attributes
    ----------
    ids
        The ``_id`` of each document that was inserted, edited or deleted, once each. The feed of a
        plain `Source` gives keys.
    position
        Where the next reading starts.
    complete
        Whether the reading covers every write that was confirmed before it began.
    only_edits
        True if the feed knows that no document was inserted or deleted.
    """

    ids: list[Any]
    position: Position
    complete: bool = True
    only_edits: bool = False


class Subscription:
    """A feed's promise to call `on_change` after each change, until either side ends it."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._ended = threading.Event()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def end(self) -> None:
        self._ended.set()

    def wait_for_end(self) -> None:
        self._ended.wait()


class Feed(ABC):
    """The changes of one collection. A feed holds nothing open between calls.

    A reader takes a position first, then reads documents, and then stores the position that
    `confirm` returns. A change may be reported twice, but is never left out.
    """

    @abstractmethod
    def now(self) -> Position:
        """Return a position such that a query that starts now sees every write before it."""

    @abstractmethod
    def read(self, position: Position, limit: int, seconds: float = 30) -> Changes | PositionLost:
        """Return the changes since `position`.

        The reading stops early once it has more than `limit` documents, or has waited `seconds` for
        a server, though never inside a transaction.
        """

    @abstractmethod
    def confirm(self, position: Position) -> Position | PositionLost:
        """Return the same position, tied to the documents that were read since it was taken.

        If a rollback or a restore later undoes a write that the reader saw, the position is lost.
        """

    @abstractmethod
    def wait(self, position: Position, seconds: float) -> bool:
        """Wait until there is a change after `position`. Return False if `seconds` pass first."""

    def subscribe(self, on_change: Callable[[], None]) -> Subscription | None:
        """Have another thread call `on_change`, which must be quick, after each later change.

        This is optional. With a feed that returns None, a watch uses `wait`.
        """
        return None
