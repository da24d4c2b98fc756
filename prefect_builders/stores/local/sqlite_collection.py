"""A collection of BSON documents in a SQLite database."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import bson
from xxhash import xxh3_128_digest

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError, StoreUnavailable
from prefect_builders.pages import by_size
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.encoding import Duplicate, Page, from_bson, to_bson
from prefect_builders.stores.documents.field_edits import EditOutcome, FieldEdit
from prefect_builders.stores.documents.paths import MISSING, get_path
from prefect_builders.stores.documents.raw_fields import with_fields
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.local.change_log import logged
from prefect_builders.stores.local.matcher import matcher
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase
from prefect_builders.stores.local.sqlite_indexes import (
    DATES,
    Index,
    Token,
    date_ranges,
    lookups,
    token,
    token_of,
)
from prefect_builders.stores.local.sqlite_inserts import add_entries, batches, insert_if_all_new
from prefect_builders.stores.pins import pinned_id

OWN_ID = "(SELECT id FROM collections WHERE name = ?)"

Found = tuple[int, Document, bytes]
"""A row's id, its document, and that document's BSON."""
RowPage = list[tuple[int, bytes]]
"""The id and the BSON of some rows."""


class StoredDocument(NamedTuple):
    """A document, and the id of the row that holds it."""

    row: int
    document: Document


@dataclass(frozen=True)
class Collection:
    """A named collection in a database.

    A read takes a page at a time and holds no lock in between. Each write is one transaction.
    """

    database: SQLiteDatabase
    name: str
    adds_ids: bool = True

    def exists(self) -> bool:
        return bool(self._select("SELECT 1 FROM collections WHERE name = ?", self.name))

    @property
    def address(self) -> str:
        """The collection's name, together with its file or its database in memory."""
        return f"{self.database.path or id(self.database)} {self.name}"

    def id(self) -> int | None:
        """Return the number that the collection keeps through a rename, if it exists."""
        rows = self._select(f"SELECT {OWN_ID}", self.name)
        return rows[0][0] if rows else None

    def size(self) -> int:
        sql = f"SELECT count(*) FROM documents WHERE collection = {OWN_ID}"
        return sum(count for (count,) in self._select(sql, self.name))

    def indexes(self) -> dict[tuple[str, ...], Index]:
        sql = f"SELECT id, fields, is_unique FROM indexes WHERE collection = {OWN_ID}"
        rows = self._select(sql, self.name)
        found = (Index(id, tuple(json.loads(fields)), bool(unique)) for id, fields, unique in rows)
        return {index.fields: index for index in found}

    def find(self, criteria: Document, preferred: str) -> Iterator[Found]:
        """Yield the matches in order of insertion, using the index on `preferred` if it helps."""
        match = matcher(criteria)
        candidates = self._by_date(criteria) or self._candidates(dict(lookups(criteria)), preferred)
        for page in candidates:
            encoded = [data for _, data in page]
            docs = chain.from_iterable(each.documents for each in decoded(encoded))
            for (row, data), doc in zip(page, docs, strict=True):
                if not criteria or match(doc):
                    yield row, doc, data

    def encoded(self) -> Iterator[bytes]:
        return chain.from_iterable(self.encoded_pages("", None))

    def first_and_last(self) -> list[Document]:
        """Return the oldest and the newest document, if there are any."""
        sql = f"SELECT data FROM documents WHERE collection = {OWN_ID} ORDER BY id {{}} LIMIT 1"
        ends = [self._select(sql.format(way), self.name) for way in ("ASC", "DESC")]
        return [from_bson(data) for (data,) in chain.from_iterable(ends)]

    def encoded_pages(self, field: str, values: list[Any] | None) -> Iterator[list[bytes]]:
        """Yield the BSON of the documents that may have one of these values, or else of all."""
        for page in self._candidates({} if values is None else {field: values}, field):
            yield [data for _, data in page]

    def replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        """Replace or insert each row, and give the reasons for those refused, by position."""
        reasons = {}
        with self._changing() as (connection, ids):
            own_id = self._ensure_collection(connection)
            by_key = self._ensure_index(connection, tuple(fields), unique=False)
            indexes = list(self.indexes().values())
            new_id = self._id_for if self.adds_ids else None
            if inserted := insert_if_all_new(connection, own_id, indexes, by_key, rows, new_id):
                ids += inserted
                return {}
            for position, (values, data) in enumerate(rows):
                old = _find_exact(connection, by_key, values)
                try:
                    ids.append(self._write(connection, own_id, indexes, old, (values, data)))
                except InvalidDocument as error:
                    reasons[position] = error.args[0]
        return reasons

    def replace_if(self, field: str, row: Row, condition: Document | None) -> bool:
        """Do `Store.replace_if` for a row that is matched on `field`."""
        values, _ = row
        match = matcher(condition or {})
        with self._changing() as (connection, ids):
            own_id = self._ensure_collection(connection)
            old = _find_exact(
                connection, self._ensure_index(connection, (field,), unique=False), values
            )
            if old is None:
                may_write = condition is None
            else:
                may_write = condition is not None and match(old.document)
            if may_write:
                indexes = list(self.indexes().values())
                ids.append(self._write(connection, own_id, indexes, old, row))
            return bool(ids)

    def edit_fields(
        self, key: str, edits: Sequence[FieldEdit], encode: Callable[[Document], bytes]
    ) -> EditOutcome:
        """Do `Store.edit_fields` for documents that are found by their `_id`, or else by `key`."""
        if not self.exists():
            return EditOutcome(0, {})
        field = "_id" if self.adds_ids else key
        refused = {}
        with self._changing() as (connection, ids):
            own_id = self._ensure_collection(connection)
            index = self._ensure_index(connection, (field,), unique=False)
            indexes = list(self.indexes().values())
            for position, edit in enumerate(edits):
                values = [get_path(edit.seen, field)]
                old = _find_exact(connection, index, values)
                if old is None or not edit.applies_to(old.document):
                    continue
                try:
                    row = (values, encode(edit.applied_to(old.document)))
                    ids.append(self._write(connection, own_id, indexes, old, row))
                except InvalidDocument as error:
                    refused[position] = error.args[0]
            return EditOutcome(len(ids), refused)

    def load(self, documents: Iterable[bytes], indexes: Iterable[Index]) -> None:
        """Fill a new collection, and give it indexes on the same fields as `indexes`."""
        with self.database.writing() as connection:
            own_id = self._ensure_collection(connection)
            sql = "INSERT INTO documents (collection, data) VALUES (?, ?)"
            connection.executemany(sql, ((own_id, data) for data in documents))
            for index in indexes:
                with suppress(InvalidDocument):  # It then stays, without being unique.
                    self._ensure_index(connection, index.fields, index.unique)

    def remove(self, criteria: Document, key: str, also: Callable[[Document], bool]) -> bool:
        """Remove the documents that match `criteria` and satisfy `also`; say if there were any."""
        matcher(criteria)  # Bad criteria are an error even when there is nothing to remove.
        if not self.exists():
            return False
        with self._changing() as (connection, ids):
            indexes = self.indexes().values()
            for row, doc, _ in self.find(criteria, key):
                if also(doc):
                    connection.execute("DELETE FROM documents WHERE id = ?", (row,))
                    _update_entries(connection, row, _entries(indexes, doc), set())
                    ids.append(doc.get("_id"))
            return bool(ids)

    def add_date_index(self, field: str) -> None:
        """Index a field that holds one date, for queries that ask for a range."""
        if (field, DATES) not in self.indexes():
            with self.database.writing() as connection:
                self._ensure_collection(connection)
                self._ensure_index(connection, (field, DATES), unique=False)

    def add_index(self, field: str, unique: bool = False) -> bool:
        """Index a field. False if it cannot be unique."""
        index = self.indexes().get((field,))
        if index and (index.unique or not unique):
            return True
        try:
            with self.database.writing() as connection:
                self._ensure_collection(connection)
                self._ensure_index(connection, (field,), unique)
        except InvalidDocument:
            return False
        return True

    @contextmanager
    def _changing(self) -> Iterator[tuple[sqlite3.Connection, list[Any]]]:
        """Begin a transaction, and yield a list for the `_id` of each document that it writes."""
        with self.database.writing() as connection:
            expected_id = pinned_id(self.address)
            if expected_id is not None and expected_id != self.id():
                raise StoreUnavailable(f"another collection has taken the place of {self.name}")
            if self.adds_ids:
                with logged(connection, self.name) as ids:
                    yield connection, ids
            else:
                yield connection, []

    def _select(self, sql: str, *parameters: Any) -> list[Any]:
        with self.database.reading() as connection:
            return connection.execute(sql, parameters).fetchall() if connection else []

    def _by_date(self, criteria: Document) -> Iterator[RowPage] | None:
        """Yield the candidates from an index of dates, or None if the criteria can use none."""
        for field, first, last in date_ranges(criteria):
            if index := self.indexes().get((field, DATES)):
                sql = "SELECT document FROM entries WHERE index_id = ? AND token BETWEEN ? AND ?"
                return self._rows({row for (row,) in self._select(sql, index.id, first, last)})
        return None

    def _candidates(self, options: dict[str, list[Any]], preferred: str) -> Iterator[RowPage]:
        """Yield the rows that may match. `options` has the values that some fields must have."""
        indexes = self.indexes() if options else {}
        if preferred in options and (preferred,) not in indexes and self.exists():
            with suppress(StoreConfigurationError):  # A read-only file is searched without it.
                self.add_index(preferred)
            indexes = self.indexes()
        usable = [
            field for field in (preferred, *options) if field in options and (field,) in indexes
        ]
        if not usable:
            # Later rows are left out, so that a reader that also writes comes to an end.
            # The name is looked up once, so that a reader stays with one release through a swap.
            for own_id, last in self._select(f"SELECT {OWN_ID}, max(id) FROM documents", self.name):
                yield from self._pages("collection = ? AND id <= ?", own_id, last)
            return
        rows: set[int] = set()
        for tokens, placeholders in batches(list(map(token, options[usable[0]]))):
            sql = f"SELECT document FROM entries WHERE index_id = ? AND token IN ({placeholders})"
            rows.update(row for (row,) in self._select(sql, indexes[(usable[0],)].id, *tokens))
        yield from self._rows(rows)

    def _rows(self, rows: set[int]) -> Iterator[RowPage]:
        for some, placeholders in batches(sorted(rows)):
            yield from self._pages(f"id IN ({placeholders})", *some)

    def _pages(self, where: str, *parameters: Any) -> Iterator[RowPage]:
        """Yield the id and the BSON of the rows that meet an SQL condition, a page at a time."""
        sql = f"SELECT id, data FROM documents WHERE {where} AND id > ? ORDER BY id"
        last_row = 0
        is_full = True
        while is_full:
            page = []
            size = 0
            is_full = False
            with self.database.reading() as connection:
                if connection is None:
                    return
                with closing(connection.execute(sql, (*parameters, last_row))) as cursor:
                    for last_row, data in cursor:
                        page.append((last_row, data))
                        size += len(data)
                        if len(page) > limits.SQLITE_PAGE_ROWS or size > limits.SQLITE_PAGE_BYTES:
                            is_full = True
                            break
            yield page

    def _ensure_collection(self, connection: sqlite3.Connection) -> int:
        """Create the collection if it is new, and return its id."""
        sql = "INSERT OR IGNORE INTO collections (name) VALUES (?)"
        if connection.execute(sql, (self.name,)).rowcount and self.adds_ids:
            self._ensure_index(connection, ("_id",), unique=True)
        return int(connection.execute(f"SELECT {OWN_ID}", (self.name,)).fetchone()[0])

    def _ensure_index(
        self, connection: sqlite3.Connection, fields: tuple[str, ...], unique: bool
    ) -> Index:
        """Return the index on these fields, after building it or making it unique if need be."""
        index = self.indexes().get(fields)
        if index is None:
            sql = f"INSERT INTO indexes (collection, fields, is_unique) VALUES ({OWN_ID}, ?, 0)"
            cursor = connection.execute(sql, (self.name, json.dumps(fields)))
            index = Index(cursor.lastrowid or 0, fields, unique=False)
            for page in self._pages(f"collection = {OWN_ID}", self.name):
                documents = with_fields([data for _, data in page], set(fields) - {DATES}, CODEC)
                add_entries(connection, index, index.entries(documents), [row for row, _ in page])
        if unique and not index.unique:
            sql = "SELECT 1 FROM entries WHERE index_id = ? GROUP BY token HAVING count(*) > 1"
            if self._select(f"{sql} LIMIT 1", index.id):
                raise InvalidDocument(f"{fields[0]} is not unique")
            connection.execute("UPDATE indexes SET is_unique = 1 WHERE id = ?", (index.id,))
        return index

    def _write(
        self,
        connection: sqlite3.Connection,
        own_id: int,
        indexes: list[Index],
        old: StoredDocument | None,
        new: Row,
    ) -> Any:
        """Write a document in place of `old`, and give its `_id`."""
        row, before = old or (0, {})
        values, data = new
        doc = from_bson(data)
        if "_id" not in doc and ("_id" in before or self.adds_ids):
            if "_id" in before:
                doc["_id"] = before["_id"]
            else:
                doc["_id"] = self._new_id(connection, indexes, values)
            data = _with_id(data, doc["_id"])
        elif "_id" in before and order_key(doc["_id"]) != order_key(before["_id"]):
            raise InvalidDocument(
                "it would change the immutable field '_id' of the one it replaces"
            )
        old_entries = _entries(indexes, before) if old else set()
        new_entries = _entries(indexes, doc)
        for index, entry in new_entries - old_entries:
            sql = "SELECT 1 FROM entries WHERE index_id = ? AND token = ?"
            if index.unique and connection.execute(sql, (index.id, entry)).fetchone():
                reason = f"duplicate key: another document has its {index.fields[0]}"
                raise InvalidDocument(Duplicate.of(list(index.fields), reason))
        if old:
            connection.execute("UPDATE documents SET data = ? WHERE id = ?", (data, row))
        else:
            sql = "INSERT INTO documents (collection, data) VALUES (?, ?)"
            row = connection.execute(sql, (own_id, data)).lastrowid or 0
        _update_entries(connection, row, old_entries, new_entries)
        return doc.get("_id")

    def _new_id(
        self, connection: sqlite3.Connection, indexes: list[Index], key: Sequence[Any]
    ) -> bson.ObjectId:
        """Make an `_id` that no document has."""
        wanted = self._id_for(key)
        if self.database.path is not None:
            return wanted
        by_id = [index for index in indexes if index.fields == ("_id",)]
        is_taken = any(_find_exact(connection, index, [wanted]) for index in by_id)
        return bson.ObjectId() if is_taken else wanted

    def _id_for(self, key: Sequence[Any]) -> bson.ObjectId:
        """Make an `_id`. In memory it comes from the key, so it is the same in every process."""
        if self.database.path is not None:
            return bson.ObjectId()
        return bson.ObjectId(xxh3_128_digest(to_bson({"": list(key)}))[:12])


Entries = set[tuple[Index, Token]]


def decoded(encoded: list[bytes]) -> Iterator[Page]:
    """Decode documents a page at a time, which is quicker than one by one."""
    for some in by_size(encoded, limits.DECODED_PAGE_BYTES):
        yield Page(bson.decode_all(b"".join(some), CODEC), some)


def _entries(indexes: Iterable[Index], doc: Document) -> Entries:
    return {(index, entry) for index in indexes for entry in index.tokens(doc)}


def _update_entries(connection: sqlite3.Connection, row: int, old: Entries, new: Entries) -> None:
    """Change the index entries of one row from the old ones to the new."""
    for index, entry in old - new:
        sql = "DELETE FROM entries WHERE index_id = ? AND token = ? AND document = ?"
        connection.execute(sql, (index.id, entry, row))
    for index, entry in new - old:
        connection.execute("INSERT INTO entries VALUES (?, ?, ?)", (index.id, entry, row))


def _with_id(data: bytes, id_: Any) -> bytes:
    """Put an `_id` in front of a document's fields, without encoding them again."""
    # BSON is its own length in four bytes, then the fields, then a zero byte.
    id_field = to_bson({"_id": id_})[4:-1]
    length = len(data) + len(id_field)
    return length.to_bytes(4, "little") + id_field + data[4:]


def _find_exact(
    connection: sqlite3.Connection, index: Index, values: Sequence[Any]
) -> StoredDocument | None:
    """Return the first document that has exactly these values in the index's fields."""
    sql = (
        "SELECT id, data FROM entries JOIN documents ON id = document"
        " WHERE index_id = ? AND token = ? ORDER BY document"
    )
    for row, data in connection.execute(sql, (index.id, token_of(values))):
        doc = from_bson(data)
        held = [get_path(doc, field, MISSING) for field in index.fields]
        if MISSING not in held and order_key(held) == order_key(list(values)):
            return StoredDocument(row, doc)
    return None
