"""Waiting on one store's change feed, to wake the builder that reads it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from prefect_builders.errors import BuildersError, FileReplaced
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, Subscription

WAIT_SECONDS = 1.0
ASK_AGAIN_SECONDS = 10.0
RESUBSCRIBE_SECONDS = 0.1


class Listener:
    """Calls `wake` when a store has changed. It keeps no events: the planner reads the feed itself.

    Attributes
    ----------
    ready : Event
        Set once the store has been asked for its feed.
    no_feed : str
        Why the store has no feed, and has to be polled. Empty if it has one.
    """

    def __init__(self, store: Store, wake: Callable[[], None], stopped: threading.Event) -> None:
        self.store = store
        self.ready = threading.Event()
        self.no_feed = ""
        self._wake = wake
        self._stopped = stopped
        self._resumed = threading.Event()
        self._subscription: Subscription | None = None

    def resume(self) -> None:
        """Listen again, because a round has begun. That round covers every change so far."""
        self._resumed.set()

    def interrupt(self) -> None:
        """Have `listen` notice at once that the watch has stopped."""
        self._resumed.set()
        if subscription := self._subscription:
            subscription.end()

    def listen(self) -> None:
        """Listen until the watch stops. The rounds report a store that cannot be reached."""
        while not self._stopped.is_set():
            try:
                feed = self.store.feed()
                self.no_feed = feed.reason if isinstance(feed, NoFeed) else ""
                pause = ASK_AGAIN_SECONDS
                if isinstance(feed, Feed):
                    self._follow(feed)
                    pause = RESUBSCRIBE_SECONDS
            except FileReplaced:
                raise  # It is raised only once, so no round would report it.
            except BuildersError:
                pause = WAIT_SECONDS
            self.ready.set()
            self._stopped.wait(pause)

    def _follow(self, feed: Feed) -> None:
        """Wake the builder now and after each change, until the feed has to be opened again."""
        subscription = feed.subscribe(self._wake)
        if subscription is None:
            self._wait_for_changes(feed)
            return
        self._subscription = subscription
        self._wake()  # for all that happened before the subscription
        self.ready.set()
        if not self._stopped.is_set():
            subscription.wait_for_end()

    def _wait_for_changes(self, feed: Feed) -> None:
        """Wake the builder, wait for its round to begin, wait for a change, and so on."""
        while not self._stopped.is_set():
            position: Position | None = feed.now()  # first, so that the round sees all before it
            self._resumed.clear()
            self._wake()
            self.ready.set()
            while not (self._resumed.wait(WAIT_SECONDS) or self._stopped.is_set()):
                pass
            while position and not self._stopped.is_set():
                position = _position_if_unchanged(feed, position)


def _position_if_unchanged(feed: Feed, position: Position) -> Position | None:
    """Wait briefly for a change. Return None if one came, and otherwise a later position."""
    if feed.wait(position, WAIT_SECONDS):
        return None
    changes = feed.read(position, 0, WAIT_SECONDS)
    if isinstance(changes, Changes) and not changes.ids:
        return changes.position  # which is past the writes to other collections
    return None
