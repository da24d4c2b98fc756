"""MongoDB's change streams as a feed. The module `history` says how long a position holds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from bson import Timestamp
from pymongo.change_stream import ChangeStream
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, PositionLost, Subscription
from prefect_builders.stores.mongo import replies, shards
from prefect_builders.stores.mongo.current import plain
from prefect_builders.stores.mongo.errors import UNAUTHORIZED, raise_if_transient
from prefect_builders.stores.mongo.history import (
    EXPIRED,
    KIND,
    OTHER_COLLECTION,
    ROLLED_BACK,
    ServerHistory,
    catalog_entry,
    history_of,
    just_before,
    uuid_in,
    uuid_of,
    why_lost,
)
from prefect_builders.stores.mongo.replies import UnknownReply
from prefect_builders.stores.mongo.shared_stream import (
    LoggedWrites,
    SharedStream,
    SharedStreams,
    namespace_of,
)

BATCH = 5_000
# The server may wait this many seconds for an event before it sends an empty reply.
READ_AWAIT_SECONDS = 0.001
ROUTED_READ_AWAIT_SECONDS = 0.05
IDLE_AWAIT_SECONDS = 0.5
LEAST_SECONDS = 5  # A server that is slow to answer is busy, and a scan would be slow too.
HISTORY_LOST = (136, 286)
PIPELINE = [{"$project": {"documentKey._id": 1, "operationType": 1, "clusterTime": 1, "to": 1}}]

Opener = Callable[[], AbstractContextManager[Collection[Document]]]


def open_feed(using: Opener, streams: SharedStreams | None = None) -> Feed | NoFeed:
    """Return the feed of the collection that `using` gives, or the reason why it has none.

    `streams` are those of its connection, if that is shared.
    """
    with using() as collection:
        if streams and (shared := streams.following(collection)):  # so the rest was tried out
            if uuid := shared.uuid(namespace_of(collection), partial(_uuid_if_fit, collection)):
                return ChangeStreamFeed(using, shared, uuid)
            return _unfit_kind(catalog_entry(collection)) or ChangeStreamFeed(using, shared)
        hello = replies.hello(collection.database)
        if not (replies.is_router(hello) or "lastWrite" in hello):
            return NoFeed("its server is not part of a replica set")
        if unfit := _unfit_kind(catalog_entry(collection)):
            return unfit
        try:
            _try_out(collection, hello)
        except UnknownReply as unknown:
            return NoFeed(str(unknown))
        except OperationFailure as error:
            raise_if_transient(error)
            if error.code == UNAUTHORIZED:
                return NoFeed("the login lacks the changeStream privilege, which `read` includes")
            return NoFeed(f"its server refuses a change stream, with error {error.code}")
        if replies.is_router(hello) and shards.processes(plain(collection)) is None:
            return NoFeed(
                "a restore of its shards would go unnoticed. That takes the collStats privilege, "
                "which `read` includes, and before MongoDB 8.3 server-side JavaScript"
            )
        return ChangeStreamFeed(using, streams.follow(collection) if streams else None)


def _uuid_if_fit(collection: Collection[Document]) -> str | None:
    described = catalog_entry(collection)
    return None if _unfit_kind(described) else uuid_in(described)


def _unfit_kind(described: Document) -> NoFeed | None:
    if described.get("type", "collection") != "collection":
        return NoFeed(f"it is a {described['type']}, which has no change stream")
    if described.get("options", {}).get("capped"):
        return NoFeed("it is capped, and may lose documents without an event")
    return None


def _try_out(collection: Collection[Document], hello: Document) -> None:
    """Open a change stream, and read those parts of the server's replies that a feed needs."""
    if not replies.is_router(hello):
        replies.last_write(hello)
    with plain(collection).watch(PIPELINE, batch_size=1, max_await_time_ms=1) as stream:
        if stream.resume_token is None:  # The first reply had an event, which holds the token.
            stream.try_next()
        replies.time_of_token(stream.resume_token)


@dataclass(frozen=True)
class ChangeStreamFeed(Feed):
    """The feed of a collection on a replica set or behind mongos.

    With a `shared` stream, it asks the server only for the writes that the stream's log lacks.
    `opened_uuid` is then the collection's UUID as the stream knew it when the feed was opened.
    """

    using: Opener
    shared: SharedStream | None = None
    opened_uuid: str | None = None

    def now(self) -> Position:
        with self.using() as collection:
            history = history_of(collection)
            return history.position(history.settled, uuid_of(collection), collection.name)

    def read(self, position: Position, limit: int, seconds: float = 30) -> Changes | PositionLost:
        with self.using() as collection:
            history = history_of(collection)
            if logged := self._witnessed_writes(collection, position, history):
                first_writes = _first_writes(logged, limit, collection.name)
                return self._changes(first_writes, history, self.opened_uuid)
            uuid = uuid_of(collection)
            if lost := why_lost(collection, position, history, uuid):
                if self.shared and lost is ROLLED_BACK:
                    self.shared.end()  # Its log may be of the history that was undone.
                return lost
            seconds = max(seconds, LEAST_SECONDS)
            if history.is_routed and position["at"] < history.last:
                shards.advance_cluster_time(collection, seconds)
            deadline = time.monotonic() + seconds
            try:
                found = self._read_since(collection, position, history, limit, deadline)
            except OperationFailure as error:
                return _refusal(error)
            except UnknownReply as unknown:
                return PositionLost(str(unknown))
        return self._changes(found, history, uuid)

    def _changes(
        self, found: _Stretch | PositionLost, history: ServerHistory, uuid: str | None
    ) -> Changes | PositionLost:
        if isinstance(found, PositionLost):
            return found
        reached = self._position(history, found.reached, uuid, found.name)
        return Changes(found.ids, reached, found.reached >= history.last, found.only_edits)

    def _position(
        self, history: ServerHistory, at: Timestamp, uuid: str | None, name: str
    ) -> Position:
        position = history.position(at, uuid, name)
        return position | {"stream": self.shared.id} if self.shared else position

    def _is_witnessed(self, position: Position, history: ServerHistory) -> bool:
        """Say whether the position is known to hold, without asking the catalog or the oplog."""
        if self.shared is None or self.opened_uuid is None:
            return False
        return position.get("uuid") == self.opened_uuid and self.shared.has_witnessed(
            position, history
        )

    def _witnessed_writes(
        self, collection: Collection[Document], position: Position, history: ServerHistory
    ) -> LoggedWrites | None:
        """Return the writes since a position, if the shared stream has seen all that happened."""
        if not (self.shared and self._is_witnessed(position, history)):
            return None
        if position.get("name") != collection.name:
            return None
        logged = self.shared.writes_after(namespace_of(collection), position["at"], history)
        return logged if logged and logged.reached >= history.last else None

    def _read_since(
        self,
        collection: Collection[Document],
        position: Position,
        history: ServerHistory,
        limit: int,
        deadline: float,
    ) -> _Stretch | PositionLost:
        """Read what the shared stream has, and the rest from the server."""
        logged = None
        if self.shared and position.get("name", collection.name) == collection.name:
            logged = self.shared.writes_after(namespace_of(collection), position["at"], history)
        if logged is None:
            return _read_under_both_names(collection, position, history, limit, deadline)
        earlier = _first_writes(logged, limit, collection.name)
        if earlier.reached < logged.reached:
            return earlier
        return _read_on(earlier, collection, history, limit, deadline)

    def subscribe(self, on_change: Callable[[], None]) -> Subscription | None:
        if self.shared is None:
            return None
        with self.using() as collection:
            return self.shared.subscribe(namespace_of(collection), on_change)

    def confirm(self, position: Position) -> Position | PositionLost:
        with self.using() as collection:
            history = history_of(collection)
            # If the collection has been replaced since, the next reading finds that out.
            is_witnessed = self._is_witnessed(position, history)
            uuid = self.opened_uuid if is_witnessed else uuid_of(collection)
        if not history.has_primary_of(position):
            return PositionLost("an election may have rolled back what was read")
        if position["uuid"] not in (None, uuid):
            return OTHER_COLLECTION
        return self._position(history, position["at"], uuid, position.get("name", collection.name))

    def wait(self, position: Position, seconds: float) -> bool:
        if position.get("kind") != KIND:
            return True
        deadline = time.monotonic() + seconds
        after = position["at"]
        with self.using() as collection:
            if position.get("name", collection.name) != collection.name:
                return True  # Only `read` follows a collection through its rename.
            try:
                with _stream(
                    collection, after, min(seconds, IDLE_AWAIT_SECONDS), batch=2
                ) as stream:
                    while stream.alive:
                        event = stream.try_next()
                        if event and replies.time_of_event(event) > after:
                            break
                        if not event and time.monotonic() >= deadline:
                            return False
            except OperationFailure as error:
                raise_if_transient(error)
            except UnknownReply:
                return True  # `read` says why the position is lost.
        return True


class _Stretch(NamedTuple):
    """The `_id`s that were written up to the time `reached`, and the collection's name by then."""

    ids: list[Any]
    reached: Timestamp
    name: str
    only_edits: bool = True


def _first_writes(logged: LoggedWrites, limit: int, name: str) -> _Stretch:
    """Take the logged writes up to the first time at which they name over `limit` documents."""
    ids: dict[Any, Any] = {}
    only_edits = True
    latest = None
    for at, kind, written in logged.writes:
        if len(ids) > limit and latest and at > latest:
            return _Stretch(list(ids.values()), latest, name, only_edits)
        ids[order_key(written)] = written
        only_edits &= kind in replies.EDITS
        latest = at
    return _Stretch(list(ids.values()), logged.reached, name, only_edits)


def _read_under_both_names(
    collection: Collection[Document],
    position: Position,
    history: ServerHistory,
    limit: int,
    deadline: float,
) -> _Stretch | PositionLost:
    """Read from a position, which may be from before a release gave the collection its name."""
    former_name = position.get("name", collection.name)
    earlier = _Stretch([], position["at"], former_name)
    if former_name != collection.name:
        if position["uuid"] is None:
            return OTHER_COLLECTION
        former = collection.database.get_collection(former_name, collection.codec_options)
        found = _read(former, earlier.reached, history, limit, deadline)
        if isinstance(found, PositionLost) or found.name == former_name:
            return found
        earlier = found
    if earlier.name != collection.name:
        return OTHER_COLLECTION
    return _read_on(earlier, collection, history, limit, deadline)


def _read_on(
    earlier: _Stretch,
    collection: Collection[Document],
    history: ServerHistory,
    limit: int,
    deadline: float,
) -> _Stretch | PositionLost:
    """Return a stretch with the writes that the server has after it."""
    if earlier.reached >= history.last:
        return earlier
    later = _read(collection, earlier.reached, history, max(0, limit - len(earlier.ids)), deadline)
    if isinstance(later, PositionLost):
        return later
    if later.name != collection.name:
        return OTHER_COLLECTION
    if not earlier.ids:
        return later
    distinct = {order_key(written): written for written in earlier.ids + later.ids}
    only_edits = earlier.only_edits and later.only_edits
    return later._replace(ids=list(distinct.values()), only_edits=only_edits)


def _read(
    collection: Collection[Document],
    after: Timestamp,
    history: ServerHistory,
    limit: int,
    deadline: float,
    token: Document | None = None,
) -> _Stretch | PositionLost:
    """Return the `_id`s written after the given time, up to the present or to a rename.

    A drop or a rename at the very time of the position ends a stream too, though it is no news.
    `token` is then that of the stream's last event.
    """
    ids: dict[Any, Any] = {}
    if after >= history.last:
        return _Stretch([], after, collection.name)
    only_edits = True

    def up_to(at: Timestamp, name: str = collection.name) -> _Stretch:
        return _Stretch(list(ids.values()), at, name, only_edits)

    reached = after
    await_seconds = ROUTED_READ_AWAIT_SECONDS if history.is_routed else READ_AWAIT_SECONDS
    with _stream(collection, token or after, await_seconds, min(limit + 2, BATCH)) as stream:
        while stream.alive:
            if event := stream.try_next():
                at = replies.time_of_event(event)
                kind = replies.kind_of_event(event)
                if at <= after and kind == "invalidate":
                    return _read(collection, after, history, limit, deadline, event["_id"])
                if at <= after:
                    continue
                if at > history.last:
                    return up_to(history.last)
                if at > reached and (len(ids) > limit or time.monotonic() > deadline):
                    return up_to(reached)
                new_name = event.get("to", {}).get("coll", collection.name)
                if kind == "rename" and new_name != collection.name:
                    return up_to(at, new_name)
                if kind not in replies.WRITES:
                    break
                written = replies.id_of_event(event)
                ids[order_key(written)] = written
                only_edits &= kind in replies.EDITS
                reached = at
                continue
            # An empty reply only means that the server took a break.
            at = replies.time_of_token(stream.resume_token) if stream.resume_token else after
            # Behind mongos, another shard may still have events for the time that was reached.
            if at > history.last or (at == history.last and not history.is_routed):
                return up_to(history.last)
            if time.monotonic() > deadline:
                return up_to(max(after, just_before(at)))
    return OTHER_COLLECTION


@contextmanager
def _stream(
    collection: Collection[Document], start: Timestamp | Document, await_seconds: float, batch: int
) -> Iterator[ChangeStream[Document]]:
    with plain(collection).watch(
        PIPELINE,
        start_at_operation_time=start if isinstance(start, Timestamp) else None,
        start_after=None if isinstance(start, Timestamp) else start,
        max_await_time_ms=max(1, int(await_seconds * 1000)),
        batch_size=batch,
    ) as stream:
        yield stream


def _refusal(error: OperationFailure) -> PositionLost:
    raise_if_transient(error)
    if error.code in HISTORY_LOST:
        return EXPIRED
    return PositionLost(f"its server cannot resume the change stream, with error {error.code}")
