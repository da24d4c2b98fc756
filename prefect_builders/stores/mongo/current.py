"""Reads that see every write and, behind mongos, nothing that a shard may yet roll back.

What lags behind would make a stale target look up to date, so reads go to the primary. A replica
set tells of its elections, and a feed then looks for a rollback. mongos does not, so there a
rollback must not matter: every write and every read waits until a majority holds its data.

The read concern "linearizable" would say that in one word, but MongoDB guarantees it only for a
single document, and its wait cannot be limited without limiting the whole scan. So each read is
causally consistent instead: it reads the majority's data, after the time of the latest write.
"""

from __future__ import annotations

from typing import Any

from bson import Timestamp
from pymongo import ReadPreference, WriteConcern
from pymongo.change_stream import CollectionChangeStream
from pymongo.collection import Collection
from pymongo.command_cursor import CommandCursor
from pymongo.cursor import Cursor
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from prefect_builders.stores.documents.values import Document

INVALID_OPTIONS = 72
MAJORITY_SECONDS = 60
"""How long a read or a write waits for a majority of a shard."""
FROM_PRIMARY: Document = {"read_preference": ReadPreference.PRIMARY, "read_concern": ReadConcern()}


class MajorityAfter(ReadConcern):
    """The read concern for what a majority holds, once that includes all writes up to a time."""

    def __init__(self, time: Timestamp | None) -> None:
        super().__init__("majority")
        self.time = time

    @property
    def document(self) -> dict[str, Any]:
        if self.time is None:
            return super().document
        return super().document | {"afterClusterTime": self.time}


class CurrentCollection(Collection[Document]):
    """A collection, with its codec, that reads and writes as this module describes.

    It asks where it is at each use, because a client that was only just made does not know yet.
    """

    def __init__(self, collection: Collection[Document]) -> None:
        super().__init__(
            collection.database,
            collection.name,
            codec_options=collection.codec_options,
            write_concern=collection.write_concern,
            **FROM_PRIMARY,
        )

    @property
    def _routed(self) -> bool:
        client = self.database.client
        return bool(client.options.load_balanced or client.is_mongos)

    @property
    def write_concern(self) -> WriteConcern:
        chosen = super().write_concern
        if not self._routed:
            return chosen
        milliseconds = chosen.document.get("wtimeout", int(MAJORITY_SECONDS * 1000))
        return WriteConcern("majority", milliseconds)

    def with_options(  # type: ignore[override]
        self,
        codec_options: Any = None,
        read_preference: Any = None,
        write_concern: WriteConcern | None = None,
        read_concern: ReadConcern | None = None,
    ) -> Collection[Document]:
        """Return a copy that reads in the same way, unless it is told how to read."""
        copy = super().with_options(codec_options, read_preference, write_concern, read_concern)
        return copy if read_preference or read_concern else CurrentCollection(copy)

    def _for_one_read(self, arguments: Document) -> Collection[Document]:
        """Return the collection with the read concern that the next read needs."""
        session = arguments.get("session")
        has_own_time = session and (session.options.snapshot or session.in_transaction)
        if has_own_time or not self._routed:
            return plain(self)
        return self.with_options(read_concern=MajorityAfter(settle(self)))

    def find(self, *args: Any, **kwargs: Any) -> Cursor[Document]:
        return self._for_one_read(kwargs).find(*args, **kwargs)

    def find_raw_batches(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_one_read(kwargs).find_raw_batches(*args, **kwargs)

    def count_documents(self, *args: Any, **kwargs: Any) -> int:
        return self._for_one_read(kwargs).count_documents(*args, **kwargs)

    def distinct(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self._for_one_read(kwargs).distinct(*args, **kwargs)

    def aggregate(self, *args: Any, **kwargs: Any) -> CommandCursor[Document]:
        collection = self._for_one_read(kwargs)
        try:
            return collection.aggregate(*args, **kwargs)
        except OperationFailure as error:  # `$search` and some others take no read concern.
            if not (error.code == INVALID_OPTIONS and self._routed):
                raise
        return plain(self).aggregate(*args, **kwargs)

    def watch(self, *args: Any, **kwargs: Any) -> CollectionChangeStream[Document]:
        return plain(self).watch(*args, **kwargs)


def plain(collection: Collection[Document]) -> Collection[Document]:
    """Return the collection with the server's own read concern, for commands that take no other."""
    return collection.with_options(**FROM_PRIMARY)


def settle(collection: Collection[Document]) -> Timestamp | None:
    """Wait until no shard can undo any write to the collection so far, and return their time.

    The time is None if the server tells none. pymongo raises `ExecutionTimeout` if a shard has had
    no majority for `MAJORITY_SECONDS`.
    """
    # A cursor is opened on every shard, so it learns of writes that went through another router.
    # With an empty first batch it reads nothing, even of a view that is costly to compute.
    with collection.database.client.start_session(causal_consistency=False) as session:
        plain(collection).aggregate([], session=session, batchSize=0).close()
        latest = session.operation_time
    waiting = collection.with_options(read_concern=MajorityAfter(latest))
    waiting.aggregate([], batchSize=0, maxTimeMS=int(MAJORITY_SECONDS * 1000)).close()
    return latest
