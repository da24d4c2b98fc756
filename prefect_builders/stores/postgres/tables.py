"""A table's name and columns, and the way in which values travel to the server.

Rows and keys are sent as one JSON parameter, which the server converts to the columns' own types.
So any type that has a text form works, and no value is ever part of a statement.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from psycopg import sql

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.adapters.plain import as_json
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import LIVE, generation_name
from prefect_builders.stores.postgres.database import Connection, PostgresDatabase

_COLUMNS = sql.SQL("""
    SELECT attname, format_type(atttypid, atttypmod), atthasdef OR attidentity <> '',
        attgenerated <> '', pg_get_serial_sequence($1, attname) IS NOT NULL
    FROM pg_attribute
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum
""")
_UNIQUE_INDEXES = sql.SQL("""
    SELECT relname, indpred IS NULL AND indimmediate, ARRAY(
        SELECT attname::text FROM pg_attribute
        WHERE attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])
    )
    FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
    WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indexprs IS NULL
""")


class Column(NamedTuple):
    """A column. `type` is SQL that the server has written."""

    name: str
    type: str
    has_default: bool = False
    is_generated: bool = False
    is_numbered: bool = False

    @property
    def is_automatic(self) -> bool:
        """Whether the server gives the column its value, which an update must then leave alone."""
        return self.is_generated or self.is_numbered


class UniqueIndex(NamedTuple):
    """A unique index on plain columns."""

    name: str
    serves_upserts: bool
    columns: list[str]


def table_name(table: str, generation: int = LIVE) -> sql.Identifier:
    """Return `name` or `schema.name` as SQL. Both parts are taken as they are spelled."""
    parts = table.split(".", 1) if isinstance(table, str) else []
    if not (parts and all(parts)) or "\0" in table:
        raise StoreConfigurationError(f"{table!r} is not a table. Give 'name' or 'schema.name'.")
    *schema, name = parts
    return sql.Identifier(*schema, generation_name(name, generation))


def columns_of(connection: Connection, table: sql.Identifier) -> dict[str, Column]:
    """Return a table's columns by name. A missing table has none."""
    rows = connection.execute(_COLUMNS, [table.as_string()])
    return {column.name: column for column in map(Column._make, rows)}


def unique_indexes(connection: Connection, table: sql.Identifier) -> list[UniqueIndex]:
    return list(map(UniqueIndex._make, connection.execute(_UNIQUE_INDEXES, [table.as_string()])))


def listed(names: Iterable[str]) -> sql.Composed:
    """Return the names as identifiers with commas between."""
    return sql.SQL(", ").join(map(sql.Identifier, names))


def given_rows(columns: Iterable[Column]) -> sql.Composed:
    """Return the SQL for a relation with these columns, whose rows are in the parameter `$1`."""
    definitions = sql.SQL(", ").join(
        sql.SQL("{} {}").format(sql.Identifier(column.name), sql.SQL(column.type))
        for column in columns
    )
    return sql.SQL("json_to_recordset($1::json) AS given ({})").format(definitions)


def as_parameter(documents: list[Document]) -> str:
    """Return documents as the parameter of `given_rows`."""
    return as_json(documents, lambda data: f"\\x{data.hex()}").decode()


def is_among_given(column: Column) -> sql.Composed:
    """Return the condition that a column has one of the values in the parameter `$1`."""
    name = sql.Identifier(column.name)
    return sql.SQL("{0} = ANY (ARRAY(SELECT {0} FROM {1}))").format(name, given_rows([column]))


def possible_values(database: PostgresDatabase, column: Column, values: Sequence[Any]) -> str:
    """Return the parameter of `is_among_given`, without the values that the column cannot hold."""
    return as_parameter(_convertible(database, column, [{column.name: each} for each in values]))


def _convertible(
    database: PostgresDatabase, column: Column, documents: list[Document]
) -> list[Document]:
    trial = sql.SQL("SELECT count(*) FROM {}").format(given_rows([column]))
    try:
        database.fetch(trial, as_parameter(documents))
    except InvalidDocument:
        if len(documents) <= 1:
            return []
    else:
        return documents
    middle = len(documents) // 2
    first = _convertible(database, column, documents[:middle])
    return first + _convertible(database, column, documents[middle:])
