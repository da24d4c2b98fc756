"""The generations of a collection in SQLite. A swap renames two collections in one transaction."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

from prefect_builders.stores.base import Store
from prefect_builders.stores.generations import Generations, generation_name, numbers_among
from prefect_builders.stores.local.sqlite_collection import Collection
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase


@dataclass(frozen=True)
class SQLiteGenerations(Generations[Store]):
    """The generations of the collection `live`. `opener` makes the store for one of them."""

    live: Collection
    opener: Callable[[int], Store]

    def _collection(self, number: int) -> Collection:
        return Collection(self.live.database, generation_name(self.live.name, number))

    def numbers(self) -> list[int]:
        return numbers_among(collection_names(self.live.database), self.live.name)

    def open(self, number: int) -> Store:
        return self.opener(number)

    def create(self, number: int, *, empty: bool) -> None:
        new = self._collection(number)
        if empty or not self.live.exists():
            new.load([], self.live.indexes().values())
            return
        with self.live.database.writing() as connection:
            _copy(connection, self.live.name, new.name)

    def match_live(self, number: int) -> list[str]:
        generation = self._collection(number)
        wanted = self.live.indexes()
        present = generation.indexes()
        lacking = [index for fields, index in wanted.items() if fields not in present]
        generation.load([], lacking)
        unique_fields = [index.fields[0] for index in wanted.values() if index.unique]
        return [
            f"{field!r} has a unique index, and its values are not unique."
            for field in unique_fields
            if not generation.add_index(field, unique=True)
        ]

    def swap(self, incoming: int, outgoing: int) -> None:
        rename = "UPDATE collections SET name = ? WHERE name = ?"
        arriving = self._collection(incoming)
        with self.live.database.writing() as connection:
            if arriving.exists():
                connection.execute(rename, (self._collection(outgoing).name, self.live.name))
                connection.execute(rename, (self.live.name, arriving.name))

    def drop(self, number: int) -> None:
        generation = self._collection(number)
        if not generation.exists():
            return
        with self.live.database.writing() as connection:
            own_id = _id_of(connection, generation.name)
            indexes = "SELECT id FROM indexes WHERE collection = ?"
            connection.execute(f"DELETE FROM entries WHERE index_id IN ({indexes})", (own_id,))
            connection.execute("DELETE FROM collections WHERE id = ?", (own_id,))
            for table in ("indexes", "documents", "changes"):
                connection.execute(f"DELETE FROM {table} WHERE collection = ?", (own_id,))


def collection_names(database: SQLiteDatabase) -> list[str]:
    """Return the names of all the collections in a database."""
    with database.reading() as connection:
        rows = connection.execute("SELECT name FROM collections") if connection else ()
        return [name for (name,) in rows]


def _id_of(connection: sqlite3.Connection, name: str) -> int | None:
    row = connection.execute("SELECT id FROM collections WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def _copy(connection: sqlite3.Connection, name: str, new_name: str) -> None:
    """Copy a collection with its indexes, without decoding a document."""
    old_id = _id_of(connection, name)
    # The random mark gives the copy a past that no position in a change log can name.
    sql = "INSERT INTO collections (name, mark) VALUES (?, random())"
    new_id = connection.execute(sql, (new_name,)).lastrowid
    connection.execute("CREATE TEMP TABLE copied (old INTEGER PRIMARY KEY, new INTEGER)")
    connection.execute(
        "INSERT INTO copied SELECT id, row_number() OVER (ORDER BY id)"
        " + (SELECT seq FROM sqlite_sequence WHERE name = 'documents')"
        " FROM documents WHERE collection = ?",
        (old_id,),
    )
    connection.execute(
        "INSERT INTO documents SELECT new, ?, data FROM copied JOIN documents ON id = old",
        (new_id,),
    )
    sql = "SELECT id, fields, is_unique FROM indexes WHERE collection = ?"
    for old_index, fields, is_unique in connection.execute(sql, (old_id,)).fetchall():
        sql = "INSERT INTO indexes (collection, fields, is_unique) VALUES (?, ?, ?)"
        new_index = connection.execute(sql, (new_id, fields, is_unique)).lastrowid
        connection.execute(
            "INSERT INTO entries SELECT ?, token, new FROM entries JOIN copied ON old = document"
            " WHERE index_id = ?",
            (new_index, old_index),
        )
    connection.execute("DROP TABLE copied")
