"""Bulk writes that MongoDB refuses unless their collection has a certain UUID."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bson import Binary
from pymongo.collection import Collection

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.history import uuid_of
from prefect_builders.stores.mongo.private import session_that_adds

UUID_MISMATCH = 361
_UUID_SUBTYPE = 4


class PinnedCollection(Collection[Document]):
    """A collection whose `insert_many`, `bulk_write` and `delete_many` name its UUID."""

    def __init__(self, collection: Collection[Document], uuid: Binary) -> None:
        super().__init__(
            collection.database,
            collection.name,
            codec_options=collection.codec_options,
            read_preference=collection.read_preference,
            write_concern=collection.write_concern,
            read_concern=collection.read_concern,
        )
        self._uuid = uuid

    def _write(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with session_that_adds(self.database.client, {"collectionUUID": self._uuid}) as session:
            return method(*args, session=session, **kwargs)

    def insert_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._write(super().insert_many, *args, **kwargs)

    def bulk_write(self, *args: Any, **kwargs: Any) -> Any:
        return self._write(super().bulk_write, *args, **kwargs)

    def delete_many(self, *args: Any, **kwargs: Any) -> Any:
        return self._write(super().delete_many, *args, **kwargs)


def binary_uuid(collection: Collection[Document]) -> Binary | None:
    """Return a collection's UUID as commands take it, or None if it has none."""
    uuid = uuid_of(collection)
    return Binary(bytes.fromhex(uuid), _UUID_SUBTYPE) if uuid else None


def can_pin(missing: Collection[Document]) -> bool:
    """Return whether the server heeds a UUID, as MongoDB does since 6.0. Nothing is written."""
    reply = missing.database.command(
        "delete",
        missing.name,
        deletes=[{"q": {"_id": 0}, "limit": 0}],
        collectionUUID=Binary(bytes(16), _UUID_SUBTYPE),
        check=False,
    )
    errors = [reply, *reply.get("writeErrors", ())]
    return any(error.get("code") == UUID_MISMATCH for error in errors)
