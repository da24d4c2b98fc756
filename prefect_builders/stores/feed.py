"""A change feed says which documents of a store were written since a position."""

from abc import ABC, abstractmethod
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
        The ``_id`` of each document that was inserted, edited or deleted, once each.
    position
        Where the next reading starts.
    complete
        Whether it covers every write that was confirmed before the reading began.
    """

    ids: list[Any]
    position: Position
    complete: bool = True


class Feed(ABC):
    """The changes of one collection. It holds nothing open between calls.

    A reader takes a position first, then reads documents, and then calls `confirm` and stores
    what that gives. A change may be reported twice, but is never left out.
    """

    @abstractmethod
    def now(self) -> Position:
        """A position whose earlier writes are all visible to a query that starts now."""

    @abstractmethod
    def read(self, position: Position, limit: int, seconds: float = 30) -> Changes | PositionLost:
        """The changes since `position`.

        It stops early once it has more than `limit` documents, or has waited `seconds` for a
        server, though never inside a transaction.
        """

    @abstractmethod
    def confirm(self, position: Position) -> Position | PositionLost:
        """The same place, which from now on also vouches for what was read since it was taken.

        If the database later undoes any of that, by a rollback or a restore, the position is lost.
        """

    @abstractmethod
    def wait(self, position: Position, seconds: float) -> bool:
        """Wait until `read` has something to say, and give False if `seconds` pass first."""
