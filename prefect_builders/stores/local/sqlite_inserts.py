"""Inserting and indexing a batch of documents with a few statements, and little decoding."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import bson

from prefect_builders import limits
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.raw_fields import OBJECT_ID_FIRST, raw_ids, with_fields
from prefect_builders.stores.local.sqlite_indexes import DATES, Index, Token

_ID_BYTES = 17
"""The size of an `_id` element whose value is an ObjectId."""


def insert_if_all_new(
    connection: sqlite3.Connection,
    collection: int,
    indexes: Sequence[Index],
    by_key: Index,
    rows: Sequence[Row],
    new_id: Callable[[Sequence[Any]], bson.ObjectId] | None,
) -> list[Any] | None:
    """Insert the rows and return their `_id`s, if none can replace a document or be refused.

    Otherwise nothing is written, and the answer is None. `by_key` is the index on which rows are
    matched. `new_id` makes an `_id` from a row's values, for a collection that adds them.
    """
    encoded = [data for _, data in rows]
    fields = [field for index in indexes for field in index.fields]
    documents = with_fields(encoded, set(fields) - {"_id", DATES}, CODEC)
    own_ids = raw_ids(encoded, CODEC)
    for position, own_id in own_ids.items():
        documents[position]["_id"] = own_id
    if not _are_unused(connection, by_key, by_key.entries(documents)):
        return None
    for position, (values, data) in enumerate(rows):
        if new_id and position not in own_ids:
            given = new_id(values)
            documents[position]["_id"] = given
            length = (len(data) + _ID_BYTES).to_bytes(4, "little")
            encoded[position] = b"".join([length, OBJECT_ID_FIRST, given.binary, data[4:]])
    entries = {index: index.entries(documents) for index in indexes}
    for index in indexes:
        if index.unique and index != by_key and not _are_unused(connection, index, entries[index]):
            return None

    sql = f"INSERT INTO documents (collection, data) VALUES ({collection}, ?)"
    connection.executemany(sql, zip(encoded))
    (last,) = connection.execute("SELECT last_insert_rowid()").fetchone()
    row_ids = range(last - len(rows) + 1, last + 1)  # No one else writes during a transaction.
    for index in indexes:
        add_entries(connection, index, entries[index], row_ids)
    return [document.get("_id") for document in documents]


def add_entries(
    connection: sqlite3.Connection,
    index: Index,
    entries: Iterable[tuple[Token, int]],
    row_ids: Sequence[int],
) -> None:
    """Add what `Index.entries` gave for the documents that are in these rows."""
    sql = f"INSERT INTO entries VALUES ({index.id}, ?, ?)"
    connection.executemany(sql, [(token, row_ids[position]) for token, position in entries])


def _are_unused(
    connection: sqlite3.Connection, index: Index, entries: list[tuple[Token, int]]
) -> bool:
    """Return whether the entries' tokens differ from each other, and from all in the index."""
    tokens = [token for token, _ in entries]
    if len(set(tokens)) < len(tokens):
        return False
    for some, placeholders in batches(tokens):
        sql = f"SELECT 1 FROM entries WHERE index_id = ? AND token IN ({placeholders}) LIMIT 1"
        if connection.execute(sql, (index.id, *some)).fetchall():
            return False
    return True


def batches(values: list[Any]) -> Iterator[tuple[list[Any], str]]:
    """Yield slices that are short enough for one statement, each with its placeholders."""
    for start in range(0, len(values), limits.SQLITE_PAGE_ROWS):
        some = values[start : start + limits.SQLITE_PAGE_ROWS]
        yield some, ",".join("?" * len(some))
