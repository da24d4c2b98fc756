"""A table's generations, which are tables beside it.

A swap moves the differing rows into the live table, in one transaction. Renaming would be quicker,
but the views, grants, triggers and foreign keys would stay with the old table.
"""

from __future__ import annotations

from collections.abc import Callable

from psycopg import sql

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.generations import Generations, numbers_among
from prefect_builders.stores.postgres import tables
from prefect_builders.stores.postgres.database import BadValue, Connection, PostgresDatabase
from prefect_builders.stores.postgres.tables import columns_of, listed
from prefect_builders.stores.seams import BaseSink

LONGEST_NAME = 48
"""The bytes in a table's name that leave room for a generation's suffix, within the limit of 63."""
_DELETE_OTHERS = sql.SQL("""
    DELETE FROM {live} AS held
    WHERE NOT EXISTS (SELECT FROM {new} AS given WHERE given.{key} = held.{key})
""")
# Rows are compared as text, because some types have no test of equality.
_UPSERT_DIFFERING = sql.SQL("""
    INSERT INTO {live} AS held ({given}) OVERRIDING SYSTEM VALUE SELECT {given} FROM {new}
    ON CONFLICT ({key}) DO UPDATE SET ({replaced}) = ROW({theirs})
    WHERE ROW({ours})::text <> ROW({theirs})::text
""")


class TableGenerations(Generations[BaseSink]):
    """`fields` are the columns that the builder writes, or None for all. `opener` is `open`."""

    def __init__(
        self,
        database: PostgresDatabase,
        table: str,
        key: str,
        fields: list[str] | None,
        opener: Callable[[int], BaseSink],
    ) -> None:
        self._database = database
        self._table = table
        self._bare_name = table.split(".", 1)[-1]
        self._live = tables.table_name(table)
        self._key = key
        self._fields = fields
        self._opener = opener

    def _name(self, number: int) -> sql.Identifier:
        return tables.table_name(self._table, number)

    def check(self) -> None:
        refusal = f"{self._table} cannot be staged, because"
        if len(self._bare_name.encode()) > LONGEST_NAME:
            raise StoreConfigurationError(f"{refusal} its name is over {LONGEST_NAME} bytes long.")
        with self._database.transaction() as connection:
            columns = self._own_columns(connection, self._live)
        if not (columns or self._fields):
            raise StoreConfigurationError(
                f"{refusal} it does not exist. Create it, or give model=."
            )
        for column in columns:
            if column.is_numbered and column.name != self._key:
                raise StoreConfigurationError(
                    f"{refusal} its rows would get new numbers in {column.name!r}. Give the sink "
                    "a model= that leaves out that column, or run without staging."
                )

    def _own_columns(self, connection: Connection, table: sql.Identifier) -> list[tables.Column]:
        """Return the columns of a table that the builder can write."""
        columns = [each for each in columns_of(connection, table).values() if not each.is_generated]
        return [each for each in columns if self._fields is None or each.name in self._fields]

    def numbers(self) -> list[int]:
        query = "SELECT DISTINCT relname FROM pg_class WHERE starts_with(relname, $1)"
        with self._database.transaction() as connection:
            names = [name for (name,) in connection.execute(query, [self._bare_name])]
            in_any_schema = numbers_among(names, self._bare_name)
            return [each for each in in_any_schema if columns_of(connection, self._name(each))]

    def open(self, number: int) -> BaseSink:
        return self._opener(number)

    def create(self, number: int, *, empty: bool) -> None:
        new = self._name(number)
        if not self._is_live_there():
            self.open(number).begin_writing()
            return
        with self._database.transaction(writes=True) as connection:
            like = sql.SQL("CREATE TABLE {} (LIKE {} INCLUDING ALL)")
            connection.execute(like.format(new, self._live))
            if not empty:
                columns = columns_of(connection, self._live).values()
                names = listed(each.name for each in columns if not each.is_generated)
                copy = sql.SQL("INSERT INTO {0} ({1}) OVERRIDING SYSTEM VALUE SELECT {1} FROM {2}")
                connection.execute(copy.format(new, names, self._live))

    def match_live(self, number: int) -> list[str]:
        with self._database.transaction() as connection:
            staged = columns_of(connection, self._name(number))
            live = columns_of(connection, self._live)
        dropped = [name for name in staged if live and name not in live]
        return [f"the table no longer has the column {name!r}." for name in dropped]

    def keep_live(self, number: int) -> None:
        if self._is_live_there():
            self.create(number, empty=False)

    def _is_live_there(self) -> bool:
        with self._database.transaction() as connection:
            return bool(columns_of(connection, self._live))

    def swap(self, incoming: int, outgoing: int) -> None:
        new = self._name(incoming)
        try:
            with self._database.transaction(writes=True) as connection:
                if not columns_of(connection, new):
                    return
                if columns_of(connection, self._live):
                    self._move_rows(connection, new)
                else:
                    rename = sql.SQL("ALTER TABLE {} RENAME TO {}")
                    connection.execute(rename.format(new, sql.Identifier(self._bare_name)))
        except BadValue as error:
            raise StoreConfigurationError(f"{self._table} refuses the release: {error}") from None

    def _move_rows(self, connection: Connection, new: sql.Identifier) -> None:
        replaced = [column.name for column in self._own_columns(connection, self._live)]
        available = columns_of(connection, new)  # A column that it lacks gets its default.
        names = {"live": self._live, "new": new, "key": sql.Identifier(self._key)}
        connection.execute(_DELETE_OTHERS.format(**names))
        changeable = [name for name in replaced if name != self._key] or [self._key]
        upsert = _UPSERT_DIFFERING.format(
            given=listed(name for name in replaced if name in available),
            replaced=listed(changeable),
            ours=sql.SQL(", ").join(sql.Identifier("held", name) for name in changeable),
            theirs=sql.SQL(", ").join(sql.Identifier("excluded", name) for name in changeable),
            **names,
        )
        connection.execute(upsert)
        connection.execute(sql.SQL("DROP TABLE {}").format(new))

    def drop(self, number: int) -> None:
        with self._database.transaction(writes=True) as connection:
            connection.execute(sql.SQL("DROP TABLE IF EXISTS {}").format(self._name(number)))
