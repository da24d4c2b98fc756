"""`PostgresSource`: a table or a query that a template or a look-up reads."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from psycopg import sql
from xxhash import xxh3_64_hexdigest

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.adapters.endpoints import ServerEndpoint
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.postgres import tables
from prefect_builders.stores.postgres.database import BadValue, PostgresDatabase
from prefect_builders.stores.postgres.tables import Column
from prefect_builders.stores.seams import Source
from prefect_builders.stores.secrets import Secret

_QUERY = re.compile(r"\s*(\(|--|/\*|(select|with|values|table)[\s(*])", re.IGNORECASE)
# JSON has the columns' names, so renaming one changes every revision, as it changes every document.
_REVISION = sql.SQL("md5(to_json(source.*)::text)")
_TYPE_NAMES = sql.SQL("SELECT format_type(type, -1) FROM unnest($1::oid[]) AS type")
_VECTOR = re.compile(r"(.*\.)?(vector|halfvec)")
_PLAIN_TYPES = ("smallint", "integer", "bigint", "text", "character varying", "uuid")
"""The types whose values are equal on the server whenever they are equal in a document."""


class PostgresSource(Source, ServerEndpoint):
    """The rows of a PostgreSQL table, view or query, as documents.

    The server makes a digest of each row, so a run fetches only the rows that have changed. All
    reading is done in read-only transactions.

    Parameters
    ----------
    uri
        Such as ``"postgresql://user:password@host/database"``, or an `EnvSecret` or `BlockSecret`.
    table
        ``"name"``, ``"schema.name"``, or one ``SELECT``.
    key
        The column that identifies a row.
    """

    def __init__(self, uri: Secret, table: str, *, key: str = "id") -> None:
        self.uri = uri
        self.table = table
        self.key = key
        self._is_query = isinstance(table, str) and bool(_QUERY.match(table))
        self._relation: sql.Composable
        if self._is_query:
            # The line ends before the bracket, because the query may end in a comment.
            self._relation = sql.SQL("({}\n)").format(sql.SQL(table.rstrip("; \t\r\n")))
        else:
            self._relation = tables.table_name(table)
        self._database = PostgresDatabase(uri, self.name)

    @property
    def name(self) -> str:
        if not self._is_query:
            return self.table
        return f"query {xxh3_64_hexdigest(self.table.encode())[:8]}"

    @property
    def _server(self) -> PostgresDatabase:
        return self._database

    def exists(self) -> bool:
        if self._is_query:
            return bool(self._columns())
        query = sql.SQL("SELECT to_regclass($1) IS NOT NULL")
        [(is_there,)] = self._database.fetch(query, self._relation.as_string())
        return bool(is_there)

    def revisions(self) -> Iterator[tuple[Any, str]]:
        self._columns()
        query = sql.SQL("SELECT source.{}, {} FROM {} AS source")
        rows = self._rows(query.format(sql.Identifier(self.key), _REVISION, self._relation))
        for key, revision in rows:
            yield self._as_key(key), revision

    def all_keys(self) -> Iterator[Any]:
        self._columns()
        query = sql.SQL("SELECT source.{} FROM {} AS source")
        rows = self._rows(query.format(sql.Identifier(self.key), self._relation))
        return (self._as_key(key) for (key,) in rows)

    def fetch_documents(self, keys: Sequence[Any]) -> Iterator[tuple[str, Document]]:
        columns = self._columns()
        vectors = [name for name, column in columns.items() if _VECTOR.fullmatch(column.type)]
        selected = sql.SQL("{}, source.*").format(_REVISION)
        for revision, *values in self._rows_with(selected, columns[self.key], keys):
            document = dict(zip(columns, values, strict=True))
            for name in vectors:
                if document[name] is not None:
                    document[name] = json.loads(document[name], parse_int=float)
            document[self.key] = self._as_key(document[self.key])
            yield revision, document

    def keys_with(self, field: str, values: Sequence[Any]) -> list[Any] | None:
        column = self._columns().get(field)
        if column is None or column.type not in _PLAIN_TYPES:
            return None
        selected = sql.SQL("source.{}").format(sql.Identifier(self.key))
        return [self._as_key(key) for (key,) in self._rows_with(selected, column, values)]

    def _rows_with(
        self, selected: sql.Composable, column: Column, values: Sequence[Any]
    ) -> Iterator[tuple[Any, ...]]:
        """Yield what is selected of the rows whose column has one of the values."""
        query = sql.SQL("SELECT {} FROM {} AS source WHERE {}").format(
            selected, self._relation, tables.is_among_given(column)
        )
        return self._rows(query, tables.possible_values(self._database, column, values))

    def _rows(self, query: sql.Composed, *values: Any) -> Iterator[tuple[Any, ...]]:
        try:
            yield from self._database.stream(query, *values)
        except BadValue as error:
            raise StoreConfigurationError(f"cannot read {self.name}: {error}") from None

    def _columns(self) -> dict[str, Column]:
        """Return the columns as they are now. Raise if the key is none, or two share a name."""
        nothing = sql.SQL("SELECT * FROM {} AS source LIMIT $1").format(self._relation)
        with self._database.transaction() as connection:
            # With a parameter, the server takes no more than one statement.
            described = connection.execute(nothing, [0]).description or []
            types = connection.execute(_TYPE_NAMES, [[each.type_code for each in described]])
            names = [each.name for each in described]
            columns = {name: Column(name, kind) for name, (kind,) in zip(names, types, strict=True)}
        if self.key not in columns:
            raise StoreConfigurationError(
                f"source {self.name} has no column {self.key!r} (its columns: {', '.join(names)}). "
                "Set key= on the source."
            )
        for name in columns:
            if names.count(name) > 1:
                raise StoreConfigurationError(
                    f"source {self.name} has two columns called {name!r}. Rename one with AS."
                )
        return columns

    def _as_key(self, value: Any) -> Any:
        """Return a value of the key column as a document holds it, if that loses nothing."""
        if type(value) in (int, str):
            return value
        is_too_exact = isinstance(value, datetime) and value.microsecond % 1000
        if value is not None and not is_too_exact:
            with suppress(InvalidDocument):
                return from_bson(to_bson({"key": value}))["key"]
        raise StoreConfigurationError(
            f"source {self.name}: {value!r} in the column {self.key!r} cannot be a key. In a "
            "SELECT, leave out rows with NULL, or cast the column to text."
        )
