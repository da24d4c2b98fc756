"""Waiting on one store's change feed, to wake the builder that reads it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from prefect_builders.errors import BuildersError, FileReplaced
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position

WAIT_SECONDS = 1.0
ASK_AGAIN_SECONDS = 10.0


class Listener:
    """It only says that something has changed, and keeps no events. The planner finds out what.

    Attributes
    ----------
    ready : Event
        Set once the store has been asked for its feed.
    no_feed : str
        Why the store has to be polled, if it has.
    """

    def __init__(self, store: Store, wake: Callable[[], None], stopped: threading.Event) -> None:
        self.store, self._wake, self._stopped = store, wake, stopped
        self.ready, self.no_feed = threading.Event(), ""
        self._resumed = threading.Event()

    def resume(self) -> None:
        """Say that a round has begun. Until then, a second change would be no news."""
        self._resumed.set()

    def listen(self) -> None:
        """Go on until stopped. A store that is out of reach is for the rounds to report."""
        while not self._stopped.is_set():
            try:
                feed = self.store.feed()
                self.no_feed = feed.reason if isinstance(feed, NoFeed) else ""
                if isinstance(feed, Feed):
                    self._follow(feed)
                pause = ASK_AGAIN_SECONDS
            except FileReplaced:
                raise  # It is raised only once, so no round would report it.
            except BuildersError:
                pause = WAIT_SECONDS
            self.ready.set()
            self._stopped.wait(pause)

    def _follow(self, feed: Feed) -> None:
        while not self._stopped.is_set():
            position: Position | None = feed.now()  # first, so that the round sees all before it
            self._resumed.clear()
            self._wake()
            self.ready.set()
            while not (self._resumed.wait(WAIT_SECONDS) or self._stopped.is_set()):
                pass
            while position and not self._stopped.is_set():
                position = _if_quiet(feed, position)


def _if_quiet(feed: Feed, position: Position) -> Position | None:
    """Wait a little. If nothing changed, give a position past other collections' writes."""
    if feed.wait(position, WAIT_SECONDS):
        return None
    changes = feed.read(position, 0, WAIT_SECONDS)
    return changes.position if isinstance(changes, Changes) and not changes.ids else None
