"""Reads that see every write and, behind mongos, nothing that a shard may yet roll back.

What lags behind would make a stale target look up to date, so reads go to the primary. A replica
set tells of its elections, and a feed then looks for a rollback. mongos does not, so there a
rollback must not matter: every write and every read waits until a majority holds its data.
"""

from __future__ import annotations

from typing import Any

from pymongo import ReadPreference, WriteConcern
from pymongo.change_stream import CollectionChangeStream
from pymongo.collection import Collection
from pymongo.command_cursor import CommandCursor
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from prefect_builders.stores.documents.values import Document

INVALID_OPTIONS = 72
FROM_PRIMARY: Document = {"read_preference": ReadPreference.PRIMARY, "read_concern": ReadConcern()}
# Not "majority", which misses a write that is still on its way, and on a new primary older ones.
LASTING = ReadConcern("linearizable")


class CurrentCollection(Collection[Document]):
    """A collection, with its codec, that reads and writes in that way.

    It asks where it is at each use, because a client that was only just made does not know yet.
    """

    def __init__(self, collection: Collection[Document]) -> None:
        codec, concern = collection.codec_options, collection.write_concern
        super().__init__(
            collection.database,
            collection.name,
            False,
            codec,
            write_concern=concern,
            **FROM_PRIMARY,
        )

    @property
    def _routed(self) -> bool:
        client = self.database.client
        return bool(client.options.load_balanced or client.is_mongos)

    @property
    def read_concern(self) -> ReadConcern:
        return LASTING if self._routed else super().read_concern

    @property
    def write_concern(self) -> WriteConcern:
        chosen = super().write_concern
        if not self._routed:
            return chosen
        return WriteConcern("majority", chosen.document.get("wtimeout"))

    def aggregate(self, *args: Any, **kwargs: Any) -> CommandCursor[Document]:
        try:
            return super().aggregate(*args, **kwargs)
        except OperationFailure as error:  # `$out`, `$search` and some others refuse `LASTING`.
            if not (error.code == INVALID_OPTIONS and self._routed):
                raise
        return plain(self).aggregate(*args, **kwargs)

    def watch(self, *args: Any, **kwargs: Any) -> CollectionChangeStream[Document]:
        return plain(self).watch(*args, **kwargs)


def plain(collection: Collection[Document]) -> Collection[Document]:
    """The collection with the server's own read concern, for what takes no other."""
    return collection.with_options(**FROM_PRIMARY)
