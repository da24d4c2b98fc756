"""Finding the fields that are encrypted, which a decrypting client shows like any others."""

from collections.abc import Iterator, Sequence
from typing import Any

from bson import Binary
from pymongo.collection import Collection

from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.paths import reach, unwound
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo import private
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.current import CurrentCollection

CIPHERTEXT = 6
"""The subtype of the binary value that MongoDB stores in place of an encrypted one."""


def first_encrypted(
    collection: Collection[Document], connection: Connection, paths: Sequence[str]
) -> str | None:
    """Return the first of these paths that leads to or into ciphertext in any document.

    The server may have to read every document, so a connection remembers the paths that do not.
    """
    unknown = [
        path for path in paths if (collection.full_name, path) not in connection.clear_fields
    ]
    if not unknown:
        return None
    with private.without_encryption(connection.client) as client:
        lenient = CODEC.with_options(unicode_decode_error_handler="replace")
        database = client.get_database(collection.database.name, lenient)
        as_stored = CurrentCollection(database[collection.name])
        is_empty = as_stored.find_one({}, ["_id"]) is None
        for path in unknown:
            if _is_encrypted(as_stored, path):
                return path
            if not is_empty:
                connection.clear_fields.add((collection.full_name, path))
    return None


def _is_encrypted(as_stored: Collection[Document], path: str) -> bool:
    parts = path.split(".")
    # The whole of `a` may be encrypted, and then the server sees nothing at `a.b`.
    for depth in range(1, len(parts)):
        values = _values(as_stored, parts[:depth], ["binData"])
        if any(map(_is_ciphertext, values)):
            return True
    values = _values(as_stored, parts, ["binData", "object", "array"])
    return any(map(_holds_ciphertext, values))


def _values(collection: Collection[Document], parts: list[str], types: list[str]) -> Iterator[Any]:
    """Yield the values at a path, from the documents where one has one of these BSON types."""
    path = ".".join(parts)
    with collection.find({path: {"$type": types}}, projectable([path])) as documents:
        for document in documents:
            yield from unwound(reach(document, parts))


def _is_ciphertext(value: Any) -> bool:
    return isinstance(value, Binary) and value.subtype == CIPHERTEXT


def _holds_ciphertext(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_ciphertext, value.values()))
    if isinstance(value, list):
        return any(map(_holds_ciphertext, value))
    return _is_ciphertext(value)
