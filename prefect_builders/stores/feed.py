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
        The ``_id`` of each document that was inserted, edited or deleted, once each. The feed of a
        plain `Source` gives keys.
    position
        Where the next reading starts.
    complete
        Whether the reading covers every write that was confirmed before it began.
    """

    ids: list[Any]
    position: Position
    complete: bool = True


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
