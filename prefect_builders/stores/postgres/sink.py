"""`PostgresSink`: a table that a template keeps in step."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from psycopg import sql

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.adapters.endpoints import ServerEndpoint
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, Refused, from_bsons
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import LIVE, generation_name
from prefect_builders.stores.postgres import models, tables
from prefect_builders.stores.postgres.database import BadValue, Connection, PostgresDatabase
from prefect_builders.stores.postgres.generations import TableGenerations
from prefect_builders.stores.postgres.tables import Column, as_parameter, given_rows, listed
from prefect_builders.stores.seams import BaseSink, StateStore
from prefect_builders.stores.secrets import Secret

if TYPE_CHECKING:
    from pydantic import BaseModel

UNIQUE_VIOLATION = "23505"


class PostgresSink(BaseSink, ServerEndpoint):
    """A PostgreSQL table as the target of a template. Each field goes to the column of its name.

    Parameters
    ----------
    uri
        Such as ``"postgresql://user:password@host/database"``, or an `EnvSecret` or `BlockSecret`.
    table
        ``"name"`` or ``"schema.name"``.
    key
        The column that identifies a row. It needs a primary key or a unique index of its own.
    state
        The store in which the builder remembers what the table holds. Each sink needs its own.
    model
        A pydantic model class. A missing table is created from it, and only the columns that it
        names are ever written.
    column_types
        The SQL types of some of the model's fields, such as ``{"embedding": "vector(384)"}``.
    """

    def __init__(
        self,
        uri: Secret,
        table: str,
        *,
        key: str = "id",
        state: StateStore,
        model: type[BaseModel] | None = None,
        column_types: Mapping[str, str] | None = None,
    ) -> None:
        self._table = tables.table_name(table)
        self.uri = uri
        self.table = table
        self.key = key
        self.state = state
        self.model = model
        self.column_types = dict(column_types or {})
        models.check_model(model, key, self.column_types)
        self._database = PostgresDatabase(uri, table)
        self._generation = LIVE

    @property
    def name(self) -> str:
        return generation_name(self.table, self._generation)

    @property
    def _server(self) -> PostgresDatabase:
        return self._database

    def generations(self) -> TableGenerations:
        fields = list(self.model.model_fields) if self.model else None
        return TableGenerations(self._database, self.table, self.key, fields, self._on_generation)

    def _on_generation(self, number: int) -> Self:
        twin = copy.copy(self)
        twin._generation = number
        twin._table = tables.table_name(self.table, number)
        return twin

    # The table

    def _exists(self) -> bool:
        with self._database.transaction() as connection:
            return bool(tables.columns_of(connection, self._table))

    def _columns(self, connection: Connection | None = None) -> dict[str, Column]:
        """Return the columns that are the builder's, as the table has them now."""
        if connection is None:
            with self._database.transaction() as own:
                return self._columns(own)
        columns = tables.columns_of(connection, self._table)
        if not columns:
            raise StoreConfigurationError(
                f"{self._database.address} has no table {self.name!r}. Create it, or give the "
                "sink a pydantic model as model=."
            )
        wanted = list(self.model.model_fields if self.model else columns)
        for name in (self.key, *wanted):
            if name not in columns:
                raise StoreConfigurationError(
                    f"{self.table} has no column {name!r} (its columns: {', '.join(columns)}). "
                    "Add it, or correct the sink's key= or model=."
                )
        return {name: columns[name] for name in wanted}

    def begin_writing(self) -> None:
        if self.model and not self._exists():
            with self._database.transaction(writes=True) as connection:
                models.create_table(
                    connection, self._table, self.model, self.key, self.column_types
                )
        with self._database.transaction() as connection:
            self._columns(connection)
            indexes = tables.unique_indexes(connection, self._table)
        if not any(index.serves_upserts and index.columns == [self.key] for index in indexes):
            statement = sql.SQL("CREATE UNIQUE INDEX ON {} ({})")
            raise StoreConfigurationError(
                f"{self.table} does not keep its key {self.key!r} unique. Run "
                f"{statement.format(self._table, sql.Identifier(self.key)).as_string()}"
            )

    # Writing

    def put(self, rows: Sequence[Encoded]) -> None:
        documents = from_bsons(row.data for row in rows)
        # A column that a row lacks gets its default, so each set of fields needs its own statement.
        by_fields = defaultdict[frozenset[str], list[int]](list)
        for position, document in enumerate(documents):
            by_fields[frozenset(document)].append(position)

        refused: dict[int, str] = {}
        try:
            with self._database.transaction(writes=True) as connection:
                columns = self._columns(connection)
                for fields, positions in by_fields.items():
                    if unknown := fields - columns.keys():
                        refused |= dict.fromkeys(positions, self._no_column_for(min(unknown)))
                    else:
                        alike = as_parameter([documents[position] for position in positions])
                        connection.execute(self._upsert(fields, columns), [alike])
        except BadValue as error:
            is_lone_duplicate = len(rows) == 1 and error.code == UNIQUE_VIOLATION
            reason = self._as_duplicate(error) if is_lone_duplicate else str(error)
            raise InvalidDocument(reason) from None
        if refused:
            raise Refused(refused)

    def _no_column_for(self, field: str) -> str:
        place = self.model.__name__ if self.model else self.table
        return f"{place} has no column {field!r}. Add one, or leave that field out of the result."

    def _upsert(self, fields: Collection[str], columns: dict[str, Column]) -> sql.Composed:
        given = [column for column in columns.values() if column.name in fields]
        replaced = [
            sql.SQL("{0} = excluded.{0}").format(sql.Identifier(column.name))
            for column in columns.values()
            if column.name != self.key and (column.name in fields or not column.is_automatic)
        ]
        action: sql.Composable = sql.SQL("NOTHING")
        if replaced:
            action = sql.SQL("UPDATE SET {}").format(sql.SQL(", ").join(replaced))
        return sql.SQL(
            "INSERT INTO {table} AS held ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {rows} "
            "ON CONFLICT ({key}) DO {action}"
        ).format(
            table=self._table,
            names=listed(column.name for column in given),
            rows=given_rows(given),
            key=sql.Identifier(self.key),
            action=action,
        )

    def _as_duplicate(self, error: BadValue) -> str:
        """Name the unique columns, so that the run can remove an orphan that is in the way."""
        with self._database.transaction() as connection:
            for index in tables.unique_indexes(connection, self._table):
                if index.name == error.constraint:
                    return Duplicate.of(index.columns, str(error))
        return str(error)

    def delete(self, keys: Sequence[Any]) -> None:
        column = self._columns()[self.key]
        statement = sql.SQL("DELETE FROM {} WHERE {}")
        statement_for_keys = statement.format(self._table, tables.is_among_given(column))
        values = tables.possible_values(self._database, column, keys)
        try:
            with self._database.transaction(writes=True) as connection:
                connection.execute(statement_for_keys, [values])
        except BadValue as error:
            raise StoreConfigurationError(f"{self.table} refuses a deletion: {error}") from None

    # Reading

    def count_rows(self) -> int:
        if not self._exists():
            return 0
        [(count,)] = self._database.fetch(sql.SQL("SELECT count(*) FROM {}").format(self._table))
        return int(count)

    def read_rows(self) -> Iterator[Document]:
        if not self._exists():
            return
        statement = sql.SQL("SELECT to_json(held.*) FROM (SELECT {} FROM {}) AS held")
        query = statement.format(listed(self._columns()), self._table)
        for (document,) in self._database.stream(query):
            yield document

    def as_read(self, rows: Sequence[Encoded]) -> list[Document]:
        documents = [row.document for row in rows]
        if not self._exists():
            return documents
        statement = sql.SQL("SELECT to_json(given.*) FROM {}")
        query = statement.format(given_rows(self._columns().values()))
        converted = [row for (row,) in self._database.fetch(query, as_parameter(documents))]
        # A field whose column was dropped stays, and so shows as a difference.
        return [given | row for given, row in zip(documents, converted, strict=True)]

    def fields_with_defaults(self) -> list[str]:
        columns = self._columns().values() if self._exists() else ()
        return [column.name for column in columns if column.has_default]
