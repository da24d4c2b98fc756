"""Whether a server's history is still the one in which a feed's position was taken.

A position holds a cluster time, the collection's UUID and name, and the last write that the server
had made when the position was confirmed. That write vouches for the history before it: as long as
it is in the oplog, nothing that the reader saw has been rolled back.

mongos shows no oplog. There a reader sees only what cannot be rolled back, and a position holds
for as long as the same processes lead the collection's shards.
"""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from bson import Timestamp
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Position, PositionLost
from prefect_builders.stores.mongo import replies, shards
from prefect_builders.stores.mongo.current import plain, settle
from prefect_builders.stores.mongo.errors import raise_if_transient, unless_refused
from prefect_builders.stores.mongo.replies import UnknownReply

KIND = "mongodb/1"
OTHER_SERVER = PositionLost("it was on another server")
OTHER_COLLECTION = PositionLost("it was dropped, renamed or restored")
OTHER_PRIMARY = PositionLost(
    "a shard has another primary, and mongos cannot tell that from a restore"
)
ROLLED_BACK = PositionLost("its server rolled back, was restored, or is another one")
EXPIRED = PositionLost("the oplog no longer reaches back that far")
UNSEEN_ELECTION = PositionLost(
    "there was an election, and the login may not look in local.oplog.rs for a rollback"
)


@dataclass(frozen=True)
class ServerHistory:
    """The point that a server's history has reached.

    Attributes
    ----------
    last
        The time of the latest write.
    settled
        No write before this time is still under way.
    term
        The number of the latest election. It is None behind mongos.
    process
        The id of the primary's process. Behind mongos it is a list, with one for each shard.
    """

    last: Timestamp
    settled: Timestamp
    term: int | None = None
    process: Any = None

    @property
    def is_routed(self) -> bool:
        """Whether the history is told by mongos."""
        return self.term is None

    @property
    def primary(self) -> list[Any]:
        """A value that changes at every election and at every restart."""
        return [self.term, self.process]

    def has_primary_of(self, position: Position) -> bool:
        """Return whether there was no election or restart since the position was confirmed."""
        # A position from before its database was made names no shard, and fits any.
        fits = position.get("primary") in (self.primary, [self.term, []])
        return fits and self.process is not None

    def position(self, at: Timestamp, uuid: str | None, name: str) -> Position:
        """Return the position at a time in this history, for a collection and its name then."""
        place = {"kind": KIND, "at": at, "seen": self.last, "primary": self.primary}
        return place | {"uuid": uuid, "name": name}


NO_HISTORY = ServerHistory(Timestamp(0, 0), Timestamp(0, 0))
"""This stands for a server that has stopped telling its history. No position holds there."""


def history_of(collection: Collection[Document]) -> ServerHistory:
    """Ask the collection's server where its history stands."""
    hello = replies.hello(collection.database)
    if not replies.is_router(hello):
        try:
            write = replies.last_write(hello)
        except UnknownReply:  # It may have left its replica set since the feed was opened.
            return NO_HISTORY
        return ServerHistory(write.time, write.majority_time, write.term, write.process)
    # The processes are read first, so that a restore between the two reads is noticed later.
    processes = shards.processes(plain(collection))
    latest = settle(collection)
    return NO_HISTORY if latest is None else ServerHistory(latest, latest, process=processes)


def why_lost(
    collection: Collection[Document], position: Position, history: ServerHistory, uuid: str | None
) -> PositionLost | None:
    """Return why the position is not in this history, or None if it is."""
    if position.get("kind") != KIND:
        return OTHER_SERVER
    term, _ = position["primary"]
    if (term is None) != history.is_routed:
        return OTHER_SERVER
    if position["uuid"] not in (None, uuid):
        return OTHER_COLLECTION
    same_primary = history.has_primary_of(position)
    if history.is_routed:
        return None if same_primary else OTHER_PRIMARY
    seen = position["seen"]
    if seen > history.last:
        return ROLLED_BACK
    if same_primary and seen == history.last:
        return None
    # Even one process can go back in time, on a virtual machine that is put back to a snapshot.
    oplog = collection.database.client["local"]["oplog.rs"]
    try:
        entry = oplog.find_one({"ts": {"$gte": seen}}, ["ts", "t"])
        if entry and entry["ts"] == seen and entry.get("t") == term:
            return None
        oldest = oplog.find_one({}, ["ts"])
    except OperationFailure as error:
        raise_if_transient(error)
        return None if same_primary else UNSEEN_ELECTION
    return EXPIRED if oldest and oldest["ts"] > seen else ROLLED_BACK


def just_before(at: Timestamp) -> Timestamp:
    """Return the previous timestamp. One is made of seconds, and a 32-bit counter within them."""
    if at.inc:
        return Timestamp(at.time, at.inc - 1)
    return Timestamp(at.time - 1, 2**32 - 1)


def catalog_entry(collection: Collection[Document]) -> Any:
    """Return the collection's entry. It is empty if there is none, or the login may not look."""
    with unless_refused():
        return next(collection.database.list_collections(filter={"name": collection.name}), {})
    return {}


def uuid_of(collection: Collection[Document]) -> str | None:
    """Return the collection's UUID, which changes when it is dropped and made again."""
    return uuid_in(catalog_entry(collection))


def uuid_in(entry: Document) -> str | None:
    """Return the UUID in a collection's catalog entry."""
    uuid = entry.get("info", {}).get("uuid")
    if isinstance(uuid, UUID):
        return uuid.hex
    if isinstance(uuid, bytes):  # The client's UUID representation is not the standard one.
        return uuid.hex()
    return str(uuid) if uuid else None
