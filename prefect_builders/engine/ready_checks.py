"""The base class of the ready-made checks, and the means for them to read only what changed.

A check's *memory* is a dict that is saved when the check passes. It holds a position in the change
feed of each store that the check reads, and means "every document passed as of these positions". So
the next run need examine only the documents that the feeds name after them. A check that fails, or
is killed, keeps its old memory, and therefore sees the same changes again.

`Checks.run`, in `checks.py`, gives each check its `CheckHistory`. The checks themselves are in the
package `prefect_builders.checks`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, PositionLost

FEED_SECONDS = 1.0
NOTES_SUFFIX = "_references"
"""The store beside a target for what is too large for a memory. Each note names its `check`."""


def forget_notes(target: Store, check_ids: list[str]) -> None:
    """Remove the notes of checks that a builder no longer has, as they hold users' values."""
    if check_ids:
        with (
            suppress(StoreConfigurationError),
            closing(target.sibling(NOTES_SUFFIX, "_id")) as notes,
        ):
            notes.remove_docs({"check": {"$in": check_ids}})


@dataclass(frozen=True)
class _Reading:
    """The `_id`s that a feed has named up to a position. They are None if it cannot tell."""

    ids: list[Any] | None
    position: Position


class CheckFeeds:
    """Reads change feeds for one run's checks. Those that have the same position read it once."""

    def __init__(self) -> None:
        self._feeds: dict[str, Feed | NoFeed] = {}
        self._readings: dict[tuple[str, str], _Reading] = {}

    def feed_of(self, store: Store) -> Feed | NoFeed:
        if store.identity not in self._feeds:
            self._feeds[store.identity] = store.feed()
        return self._feeds[store.identity]

    def read(self, store: Store, feed: Feed, since: Position | None) -> _Reading:
        """Return the `_id`s that have changed since a position, and the feed's new position."""
        asked = (store.identity, repr(since))
        if asked not in self._readings:
            answer = feed.read(since, limits.LEAST_CHANGES, FEED_SECONDS) if since else None
            if isinstance(answer, Changes) and answer.complete:
                self._readings[asked] = _Reading(answer.ids, answer.position)
            else:
                self._readings[asked] = _Reading(None, feed.now())
        return self._readings[asked]


@dataclass
class CheckHistory:
    """One check's view of the past. By default there is none, and it has to read everything.

    Attributes
    ----------
    memory : dict
        What the check noted when it last passed. It may change the dict, which is saved if it
        passes again.
    owns_target : bool
        False for an enricher, whose collection is the application's.
    """

    memory: Document = field(default_factory=dict)
    feeds: CheckFeeds | None = None
    owns_target: bool = False
    _new_positions: list[tuple[Store, Feed, Position]] = field(default_factory=list)

    def follows(self, store: Store) -> bool:
        """Return whether the next run can be told what has changed in the store."""
        return self.feeds is not None and not isinstance(self.feeds.feed_of(store), NoFeed)

    def index(self, target: Store, fields: Sequence[str]) -> None:
        """Index the fields by which later runs will look for documents, if that hinders nobody."""
        if self.owns_target and self.follows(target):
            for name in fields:
                target.prepare([name], unique=False)

    def changed_ids(self, store: Store) -> list[Any] | None:
        """Return the `_id`s that were written since the check last passed, or None if any may be.

        Ask before reading the store, or a change in between would be lost.
        """
        if self.feeds is None or isinstance(feed := self.feeds.feed_of(store), NoFeed):
            return None
        positions = {each["store"]: each["position"] for each in self.memory.get("positions", ())}
        reading = self.feeds.read(store, feed, positions.get(store.identity))
        self._new_positions.append((store, feed, reading.position))
        return reading.ids

    def after_passing(self) -> Document:
        """Return the memory to save."""
        positions = []
        for store, feed, position in self._new_positions:
            confirmed = feed.confirm(position)
            if not isinstance(confirmed, PositionLost):
                positions.append({"store": store.identity, "position": confirmed})
        return self.memory | {"positions": positions}


class ReadyCheck(ABC):
    """A check that can tell from a `CheckHistory` which documents it need not read again.

    `settings` are the values that decide whether it passes. With other ones, it has no memory.
    """

    def __init__(self, name: str, settings: list[Any]) -> None:
        self.__name__ = name
        self._settings = settings

    @property
    def id(self) -> str:
        """The digest under which its memory is kept."""
        return marks.content_digest({"name": self.__name__, "settings": self._settings})

    @abstractmethod
    def examine(self, target: Store, history: CheckHistory) -> None:
        """Raise `CheckFailed` if the target's live documents do not pass."""

    @property
    def other_stores(self) -> list[Store]:
        """The stores that it reads beside the target."""
        return []

    def with_stores(self, replaced: Callable[[Any], Any]) -> ReadyCheck:
        """Return the same check, with what `replaced` gives for each other store that it reads."""
        return self

    def __call__(self, target: Any) -> None:
        """Check a whole store, as a test or a check of the user's own might."""
        self.examine(as_store(target), CheckHistory())

    def __repr__(self) -> str:
        return self.__name__
