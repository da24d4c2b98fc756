"""The recent writes to some collections, as a shared change stream has reported them."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from bson import Timestamp

from prefect_builders import limits
from prefect_builders.stores.feed import Subscription

KEPT_SECONDS = 60
"""How long a write is remembered. Every builder of a watch reads its feeds more often than this."""


class Namespace(NamedTuple):
    database: str
    collection: str


class Write(NamedTuple):
    """One change event. `kind` is MongoDB's name for it, such as "insert"."""

    at: Timestamp
    kind: str
    document_id: Any


@dataclass
class _CollectionLog:
    """Every write to one collection after the time `since`, in order.

    `uuid` is the collection's, if it was looked up after the last of the `interruptions`.
    """

    since: Timestamp
    uuid: str | None = None
    interruptions: int = 0
    writes: deque[Write] = field(default_factory=deque)
    subscriptions: list[Subscription] = field(default_factory=list)

    def drop_oldest(self) -> None:
        self.since = max(self.since, self.writes.popleft().at)

    def end_subscriptions(self) -> None:
        for subscription in self.subscriptions:
            subscription.end()
        self.subscriptions = []


class WriteLog:
    """Keeps each collection's writes for a short while, and tells its subscribers of them.

    Any thread may use it. It is only a cache: what it does not have is read from the server.
    """

    def __init__(self) -> None:
        self._logs: dict[Namespace, _CollectionLog] = {}
        self._changed = threading.Condition()
        self._has_ended = False

    def cover(self, namespaces: Iterable[Namespace], since: Timestamp) -> None:
        """Note that the stream reports every write to these collections after a time."""
        with self._changed:
            for namespace in namespaces:
                self._logs.setdefault(namespace, _CollectionLog(since))
            self._changed.notify_all()

    def covers(self, namespace: Namespace) -> bool:
        return namespace in self._logs

    def uuid(self, namespace: Namespace, look_up: Callable[[], str | None]) -> str | None:
        """Return what `look_up` gives, and remember it until the collection is interrupted."""
        log = self._logs.get(namespace)
        if log is None:
            return look_up()
        if known := log.uuid:
            return known
        interruptions = log.interruptions
        found = look_up()
        with self._changed:
            if log.interruptions == interruptions:
                log.uuid = found
        return found

    def add(self, namespace: Namespace, writes: list[Write]) -> None:
        """Append a collection's next writes, and tell its subscribers."""
        with self._changed:
            log = self._logs.get(namespace)
            if log is None:
                return
            log.writes.extend(writes)
            log.subscriptions = [each for each in log.subscriptions if not each.has_ended]
            subscriptions = list(log.subscriptions)
        for subscription in subscriptions:
            subscription.on_change()

    def interrupt(self, namespace: Namespace, at: Timestamp) -> None:
        """Forget a collection's writes, because it was dropped, renamed or replaced at a time."""
        with self._changed:
            if log := self._logs.get(namespace):
                log.writes.clear()
                log.uuid = None
                log.interruptions += 1
                log.since = max(log.since, at)
                log.end_subscriptions()

    def trim(self, now: Timestamp) -> None:
        """Forget the old writes, and the oldest of the busiest collection if there are too many."""
        with self._changed:
            logs = [log for log in self._logs.values() if log.writes]
            for log in logs:
                while log.writes and log.writes[0].at.time < now.time - KEPT_SECONDS:
                    log.drop_oldest()
            excess = sum(len(log.writes) for log in logs) - limits.SHARED_STREAM_WRITES
            for log in sorted(logs, key=lambda log: len(log.writes), reverse=True):
                while log.writes and excess > 0:
                    log.drop_oldest()
                    excess -= 1

    def writes_after(self, namespace: Namespace, after: Timestamp) -> list[Write] | None:
        """Return the writes since a time, or None if the log does not reach back that far."""
        with self._changed:
            log = self._logs.get(namespace)
            if log is None or after < log.since:
                return None
            later = len(log.writes) - bisect_right(log.writes, after, key=attrgetter("at"))
            newest_first = list(islice(reversed(log.writes), later))
        return newest_first[::-1]

    def subscribe(self, namespace: Namespace, on_change: Callable[[], None]) -> Subscription:
        """Wait until the collection is covered, and then tell `on_change` of its later writes."""
        subscription = Subscription(on_change)
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or namespace in self._logs)
            if self._has_ended:
                subscription.end()
            else:
                self._logs[namespace].subscriptions.append(subscription)
        return subscription

    def end(self) -> None:
        """Forget everything, and end all subscriptions, because the stream has ended."""
        with self._changed:
            self._has_ended = True
            for log in self._logs.values():
                log.end_subscriptions()
            self._logs = {}
            self._changed.notify_all()
