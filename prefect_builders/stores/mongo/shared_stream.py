"""One change stream for all the collections that a watch follows with one login.

A thread copies its events into a `WriteLog`, which wakes the builders and answers their feeds. So
the server reads its oplog once, however many builders there are. Any fault ends the stream and its
log. Feeds then read from the server, from their own positions, until a new stream has caught on.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from bson import Timestamp
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Position, Subscription
from prefect_builders.stores.mongo import replies
from prefect_builders.stores.mongo.errors import raise_if_transient
from prefect_builders.stores.mongo.history import ServerHistory, history_of, just_before
from prefect_builders.stores.mongo.wide_cursor import WideCursor
from prefect_builders.stores.mongo.write_log import Namespace, Write, WriteLog

BRIEF_SECONDS = 0.001
IDLE_SECONDS = 0.5
"""How long the server waits for an event, once all is quiet."""
STARTING_SECONDS = 0.02
"""The same, while collections are still being added. Each has to wait for the present reply."""
GATHER_SECONDS = 0.01
"""The pause after a reply with events, so that a busy collection costs few requests."""
TURN_SECONDS = 0.003
CATCH_UP_SECONDS = 0.25
"""How long a feed waits for its turn on the cursor, and how long it then reads from it."""

logger = logging.getLogger(__name__)


class LoggedWrites(NamedTuple):
    """A collection's writes since some time. They are complete up to the time `reached`."""

    writes: list[Write]
    reached: Timestamp


class SharedStream:
    """The stream of one database, or of all if that is `admin`. It starts with one collection."""

    def __init__(
        self, database: Database[Document], history: ServerHistory, first: Namespace
    ) -> None:
        self.id = secrets.token_hex(8)
        self._primary = history.primary
        self._cursor = WideCursor(database, history.settled)
        self._cursor_lock = threading.Lock()
        self._log = WriteLog()
        self._reached = history.settled
        self._wanted = frozenset([first])
        self._wanted_at = time.monotonic()
        self._selected: frozenset[Namespace] = frozenset()
        self._ended = threading.Event()
        self._select()
        threading.Thread(target=self._keep_reading, name="mongo-changes", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def follow(self, namespace: Namespace) -> None:
        """Add a collection, which is covered a moment later. One thread at a time may call it."""
        if namespace not in self._wanted:
            self._wanted |= {namespace}
            self._wanted_at = time.monotonic()

    def follows(self, namespace: Namespace) -> bool:
        return namespace in self._wanted and not self.has_ended

    def subscribe(self, namespace: Namespace, on_change: Callable[[], None]) -> Subscription:
        return self._log.subscribe(namespace, on_change)

    def uuid(self, namespace: Namespace, look_up: Callable[[], str | None]) -> str | None:
        """Return the collection's UUID. It is out of date until the stream has read of a drop."""
        return self._log.uuid(namespace, look_up)

    def has_witnessed(self, position: Position, history: ServerHistory) -> bool:
        """Say whether the position was taken in the history that this stream is still reading.

        An election, a restart or a restore would have ended its cursor.
        """
        is_own = position.get("stream") == self.id and position["seen"] <= history.last
        return is_own and not self.has_ended and history.primary == self._primary

    def writes_after(
        self, namespace: Namespace, after: Timestamp, history: ServerHistory
    ) -> LoggedWrites | None:
        """Return the writes between a time and the end of `history`, as far as the log has them."""
        if history.primary != self._primary:  # Its oplog may be another one now.
            self.end()
        if self.has_ended or not self._log.covers(namespace):
            return None
        self._catch_up(history.last)
        reached = self._reached  # This is read first, as the log may grow meanwhile.
        writes = self._log.writes_after(namespace, after)
        if writes is None:
            return None
        if reached < history.last:  # A transaction's events may lie on both sides of a reply.
            reached = just_before(reached)
        reached = min(reached, history.last)
        while writes and writes[-1].at > reached:
            writes.pop()
        return LoggedWrites(writes, max(after, reached))

    def end(self) -> None:
        if not self.has_ended:
            self._ended.set()
            self._log.end()
            self._cursor.kill()

    def _catch_up(self, wanted: Timestamp) -> None:
        """Read up to a time, unless the thread is waiting for an event that may not come."""
        if self._reached >= wanted or not self._cursor_lock.acquire(timeout=TURN_SECONDS):
            return
        try:
            deadline = time.monotonic() + CATCH_UP_SECONDS
            while self._reached < wanted and time.monotonic() < deadline and not self.has_ended:
                self._read(BRIEF_SECONDS)
        finally:
            self._cursor_lock.release()

    def _keep_reading(self) -> None:
        had_events = False
        while not self._ended.wait(GATHER_SECONDS if had_events else 0):
            if had_events:  # Only an empty reply shows that the last events were all of their time.
                seconds = BRIEF_SECONDS
            elif time.monotonic() - self._wanted_at < IDLE_SECONDS:
                seconds = STARTING_SECONDS
            else:
                seconds = IDLE_SECONDS
            with self._cursor_lock:
                had_events = self._read(seconds)

    def _read(self, seconds: float) -> bool:
        """Move one reply into the log, and return whether it had events."""
        try:
            self._select()
            events, at = self._cursor.next(seconds)
            self._add_to_log(events)
        except Exception as error:  # noqa: BLE001 - each feed meets a lasting fault by itself
            logger.debug("A shared change stream has ended: %s", type(error).__name__)
            self.end()
            return False
        self._reached = max(self._reached, just_before(at) if events else at)
        self._log.trim(at)
        return bool(events)

    def _select(self) -> None:
        wanted = self._wanted
        if wanted != self._selected:
            self._cursor.select(wanted)
            self._log.cover(wanted, since=self._cursor.at)
            self._selected = wanted

    def _add_to_log(self, events: list[Document]) -> None:
        writes = defaultdict[Namespace, list[Write]](list)
        for event in events:
            at = replies.time_of_event(event)
            kind = replies.kind_of_event(event)
            namespace = _namespace(event["ns"])
            if kind in replies.WRITES:
                writes[namespace].append(Write(at, kind, replies.id_of_event(event)))
                continue
            for concerned in (namespace, _namespace(event.get("to") or event["ns"])):
                writes.pop(concerned, None)
                self._log.interrupt(concerned, at)
        for namespace, some in writes.items():
            self._log.add(namespace, some)


def _namespace(field: Document) -> Namespace:
    return Namespace(field["db"], field["coll"])


def namespace_of(collection: Collection[Document]) -> Namespace:
    return Namespace(collection.database.name, collection.name)


class SharedStreams:
    """The streams of one client, so of one login and one codec.

    There is one for all databases if the login may have that, or else one for each database. A
    login that may read only single collections gets none.
    """

    def __init__(self) -> None:
        self._streams: dict[str, SharedStream] = {}  # by the name of the database
        self._refused: set[str] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def following(self, collection: Collection[Document]) -> SharedStream | None:
        """Return the stream that follows a collection already, if there is one."""
        namespace = namespace_of(collection)
        streams = (self._streams.get(name) for name in ("admin", namespace.database))
        return next((each for each in streams if each and each.follows(namespace)), None)

    def follow(self, collection: Collection[Document]) -> SharedStream | None:
        """Have a stream follow the collection, and return it. None if the server refuses."""
        with self._lock:
            for name in ("admin", collection.database.name):
                if self._is_closed or name in self._refused:
                    continue
                stream = self._streams.get(name)
                if stream is None or stream.has_ended:
                    stream = self._open(name, collection)
                if stream:
                    stream.follow(namespace_of(collection))
                    return stream
        return None

    def _open(self, name: str, collection: Collection[Document]) -> SharedStream | None:
        database = collection.database.client.get_database(name, collection.codec_options)
        history = history_of(collection)
        if history.is_routed:
            return None
        try:
            self._streams[name] = SharedStream(database, history, namespace_of(collection))
        except OperationFailure as error:
            raise_if_transient(error)
            self._refused.add(name)
            return None
        return self._streams[name]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for stream in self._streams.values():
                stream.end()
