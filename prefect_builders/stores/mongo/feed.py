"""MongoDB's change streams as a feed.

A position holds a cluster time, the collection's UUID, and the last write that the server had made
when the position was confirmed. That write vouches for the history before it: as long as it is in
the oplog, nothing that the reader saw has been rolled back.

mongos shows no oplog. There a reader sees only what cannot be rolled back, and a position holds
for as long as the same processes lead the collection's shards.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from bson import Timestamp
from pymongo.change_stream import ChangeStream
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.feed import Changes, Feed, NoFeed, Position, PositionLost
from prefect_builders.stores.mongo import replies, shards
from prefect_builders.stores.mongo.current import plain, settle
from prefect_builders.stores.mongo.errors import UNAUTHORIZED, raise_if_transient
from prefect_builders.stores.mongo.replies import UnknownReply

KIND = "mongodb/1"
BATCH = 5_000
LEAST_SECONDS = 5  # A server that is slow to answer is busy, and a scan would be slow too.
HISTORY_LOST = (136, 286)
WRITES = ("insert", "update", "replace", "delete")
OTHER_PRIMARY = "a shard has another primary, and mongos cannot tell that from a restore"
UNSEEN_ELECTION = (
    "there was an election, and the login may not look in local.oplog.rs for a rollback"
)
PIPELINE = [{"$project": {"documentKey._id": 1, "operationType": 1, "clusterTime": 1}}]

Opener = Callable[[], AbstractContextManager[Collection[Document]]]


def open_feed(using: Opener) -> Feed | NoFeed:
    """The feed of the collection that `using` gives, or the reason why it has none."""
    with using() as collection:
        hello = collection.database.command("hello")
        if not (_is_router(hello) or "lastWrite" in hello):
            return NoFeed("its server is not part of a replica set")
        described = _describe(collection)
        if described.get("type", "collection") != "collection":
            return NoFeed(f"it is a {described['type']}, which has no change stream")
        if described.get("options", {}).get("capped"):
            return NoFeed("it is capped, and may lose documents without an event")
        try:
            _try_out(collection, hello)
        except UnknownReply as unknown:
            return NoFeed(str(unknown))
        except OperationFailure as error:
            raise_if_transient(error)
            if error.code == UNAUTHORIZED:
                return NoFeed("the login lacks the changeStream privilege, which `read` includes")
            return NoFeed(f"its server refuses a change stream, with error {error.code}")
        if _is_router(hello) and shards.processes(plain(collection)) is None:
            return NoFeed(
                "a restore of its shards would go unnoticed. That takes the collStats privilege, "
                "which `read` includes, and before MongoDB 8.3 server-side JavaScript"
            )
    return ChangeStreamFeed(using)


def _try_out(collection: Collection[Document], hello: Document) -> None:
    """Open a change stream, and read those parts of the server's replies that a feed needs."""
    if not _is_router(hello):
        replies.last_write(hello)
    with plain(collection).watch(PIPELINE, batch_size=1, max_await_time_ms=1) as stream:
        if stream.resume_token is None:  # The first reply had an event, which holds the token.
            stream.try_next()
        replies.time_of_token(stream.resume_token)


@dataclass(frozen=True)
class ChangeStreamFeed(Feed):
    """The feed of a collection on a replica set or behind mongos."""

    using: Opener

    def now(self) -> Position:
        with self.using() as collection:
            moment = _moment(collection)
            return _position(moment.settled, moment, _uuid(collection))

    def read(self, position: Position, limit: int, seconds: float = 30) -> Changes | PositionLost:
        with self.using() as collection:
            moment, uuid = _moment(collection), _uuid(collection)
            if lost := _check(collection, position, moment, uuid):
                return lost
            seconds = max(seconds, LEAST_SECONDS)
            if moment.term is None and position["at"] < moment.last:
                shards.hurry(collection, seconds)
            try:
                found = _read(collection, position["at"], moment, limit, time.monotonic() + seconds)
            except OperationFailure as error:
                return _refusal(error)
            except UnknownReply as unknown:
                return PositionLost(str(unknown))
        if isinstance(found, PositionLost):
            return found
        ids, reached = found
        return Changes(ids, _position(reached, moment, uuid), complete=reached >= moment.last)

    def confirm(self, position: Position) -> Position | PositionLost:
        with self.using() as collection:
            moment, uuid = _moment(collection), _uuid(collection)
        if not moment.has_primary_of(position):
            return PositionLost("an election may have rolled back what was read")
        if position["uuid"] not in (None, uuid):
            return PositionLost("it was dropped, renamed or restored")
        return _position(position["at"], moment, uuid)

    def wait(self, position: Position, seconds: float) -> bool:
        if position.get("kind") != KIND:
            return True
        deadline, after = time.monotonic() + seconds, position["at"]
        with self.using() as collection:
            try:
                with _stream(collection, after, min(seconds, 0.5), batch=2) as stream:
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


@dataclass(frozen=True)
class Moment:
    """What a server says of its history."""

    last: Timestamp  # Its latest write.
    settled: Timestamp  # No write before this is still under way.
    term: int | None = None  # mongos does not tell it.
    process: Any = None  # Behind mongos, a list with one for each shard.

    @property
    def primary(self) -> list[Any]:
        """Equal at two moments only if there was no election or restart between them."""
        return [self.term, self.process]

    def has_primary_of(self, position: Position) -> bool:
        """A position from before its database was made names no shard, and fits any."""
        return (
            position.get("primary") in (self.primary, [self.term, []]) and self.process is not None
        )


NO_HISTORY = Moment(Timestamp(0, 0), Timestamp(0, 0))
"""Stands for a server that has stopped telling its history. No position holds there."""


def _moment(collection: Collection[Document]) -> Moment:
    hello = collection.database.command("hello")
    if not _is_router(hello):
        try:
            write = replies.last_write(hello)
        except UnknownReply:  # As when it has left its replica set since the feed was opened.
            return NO_HISTORY
        return Moment(write.time, write.majority_time, write.term, write.process)
    # First, so that a restore between the two leaves the name of the process that it ended.
    processes = shards.processes(plain(collection))
    latest = settle(collection)
    return NO_HISTORY if latest is None else Moment(latest, latest, process=processes)


def _position(at: Timestamp, moment: Moment, uuid: Any) -> Position:
    return {"kind": KIND, "at": at, "seen": moment.last, "primary": moment.primary, "uuid": uuid}


def _check(
    collection: Collection[Document], position: Position, moment: Moment, uuid: Any
) -> PositionLost | None:
    """Why this server's history is not the one in which `position` was taken, if so."""
    if position.get("kind") != KIND or (position["primary"][0] is None) != (moment.term is None):
        return PositionLost("it was on another server")
    if position["uuid"] not in (None, uuid):
        return PositionLost("it was dropped, renamed or restored")
    undone = PositionLost("its server rolled back, was restored, or is another one")
    if position["seen"] > moment.last and moment.term is not None:
        return undone
    same_primary = moment.has_primary_of(position)
    if moment.term is None:
        return None if same_primary else PositionLost(OTHER_PRIMARY)
    if same_primary and position["seen"] == moment.last:
        return None
    # Even one process can go back in time, on a virtual machine that is put back to a snapshot.
    oplog = collection.database.client["local"]["oplog.rs"]
    try:
        entry = oplog.find_one({"ts": {"$gte": position["seen"]}}, ["ts", "t"])
        if entry and [entry["ts"], entry.get("t")] == [position["seen"], position["primary"][0]]:
            return None
        first = oplog.find_one({}, ["ts"])
    except OperationFailure as error:
        raise_if_transient(error)
        return None if same_primary else PositionLost(UNSEEN_ELECTION)
    expired = first and first["ts"] > position["seen"]
    return PositionLost("the oplog no longer reaches back that far") if expired else undone


def _read(
    collection: Collection[Document],
    after: Timestamp,
    moment: Moment,
    limit: int,
    deadline: float,
    token: Document | None = None,
) -> tuple[list[Any], Timestamp] | PositionLost:
    """The `_id`s written after one time and up to another, which it also gives.

    A drop or a rename at the very time of the position ends a stream too, though it is no news.
    `token` is then that of the stream's last event.
    """
    ids: dict[Any, Any] = {}
    if after >= moment.last:
        return [], after
    # Behind mongos, another shard may still have events for the time that the stream has reached.
    routed = moment.term is None
    reached = after
    patience = 0.05 if routed else 0.001
    with _stream(collection, token or after, patience, min(limit + 2, BATCH)) as stream:
        while stream.alive:
            if event := stream.try_next():
                at = replies.time_of_event(event)
                kind = replies.kind_of_event(event)
                if at <= after and kind == "invalidate":
                    return _read(collection, after, moment, limit, deadline, event["_id"])
                if at <= after:
                    continue
                if at > moment.last:
                    return list(ids.values()), moment.last
                if at > reached and (len(ids) > limit or time.monotonic() > deadline):
                    return list(ids.values()), reached
                if kind not in WRITES:
                    break
                written = replies.id_of_event(event)
                ids[order_key(written)] = written
                reached = at
                continue
            # An empty reply only means that the server took a break.
            at = replies.time_of_token(stream.resume_token) if stream.resume_token else after
            if at > moment.last or (at == moment.last and not routed):
                return list(ids.values()), moment.last
            if time.monotonic() > deadline:
                return list(ids.values()), max(after, _just_before(at))
    return PositionLost("it was dropped, renamed or restored")


@contextmanager
def _stream(
    collection: Collection[Document], start: Timestamp | Document, patience: float, batch: int
) -> Iterator[ChangeStream[Document]]:
    with plain(collection).watch(
        PIPELINE,
        start_at_operation_time=start if isinstance(start, Timestamp) else None,
        start_after=None if isinstance(start, Timestamp) else start,
        max_await_time_ms=max(1, int(patience * 1000)),
        batch_size=batch,
    ) as stream:
        yield stream


def _just_before(at: Timestamp) -> Timestamp:
    return Timestamp(*divmod((at.time << 32 | at.inc) - 1, 2**32))


def _refusal(error: OperationFailure) -> PositionLost:
    raise_if_transient(error)
    if error.code in HISTORY_LOST:
        return PositionLost("the oplog no longer reaches back that far")
    return PositionLost(f"its server cannot resume the change stream, with error {error.code}")


def _describe(collection: Collection[Document]) -> Any:
    """The collection's entry in the catalog. Empty if it has none, or the login may not look."""
    try:
        return next(collection.database.list_collections(filter={"name": collection.name}), {})
    except OperationFailure as error:
        raise_if_transient(error)
        return {}


def _uuid(collection: Collection[Document]) -> str | None:
    uuid = _describe(collection).get("info", {}).get("uuid")
    return uuid and (uuid.hex() if isinstance(uuid, bytes) else uuid.hex)


def _is_router(hello: Document) -> bool:
    return bool(hello.get("msg") == "isdbgrid")
