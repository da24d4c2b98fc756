"""The connections to one PostgreSQL database, and its errors as ours."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from prefect_builders import limits
from prefect_builders.errors import (
    InvalidDocument,
    StoreConfigurationError,
    StoreError,
    StoreUnavailable,
)
from prefect_builders.stores.secrets import Secret, redact, remember, reveal

Connection = psycopg.Connection[tuple[Any, ...]]
Statement = sql.SQL | sql.Composed

CONNECT_SECONDS = 10
MAX_MESSAGE_LENGTH = 500
# These are the beginnings of SQLSTATEs, from the appendix "Error Codes" of PostgreSQL's manual.
_TRANSIENT = ("08", "25P03", "40", "53", "55006", "55P03", "57", "58")
_READ_ONLY = "25006"
_OF_A_ROW = ("21", "22", "23", "44", "54000", "P0")
# libpq gives no SQLSTATE for a failed login.
_WRONG_LOGIN = re.compile(r"authentication failed|does not exist|pg_hba\.conf|no password supplied")
# Digests and JSON are made from the text of values, which must not depend on a login's settings.
_SETTINGS = (
    "SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'; SET LOCAL extra_float_digits = 3; "
    "SET LOCAL bytea_output = 'hex'; SET LOCAL intervalstyle = 'postgres'"
)


class PostgresDatabase:
    """Lends each transaction a connection of its own, so threads and open cursors do not meet.

    Statements have PostgreSQL's own placeholders, such as `$1`, so a `%` in a name is only text.
    `user` is the table's name, for messages.
    """

    def __init__(self, uri: Secret, user: str) -> None:
        self._uri = uri
        self._user = user
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._address = ""
        weakref.finalize(self, _close_all, self._idle)
        remember(uri)

    def __reduce__(self) -> tuple[Any, ...]:
        return PostgresDatabase, (self._uri, self._user)

    @property
    def address(self) -> str:
        """The server and the database, without the login."""
        if not self._address:
            given = self._options()
            host = given.get("host") or given.get("service") or os.environ.get("PGHOST", "")
            port = given.get("port") or os.environ.get("PGPORT", 5432)
            database = given.get("dbname") or os.environ.get("PGDATABASE") or given.get("user", "")
            self._address = f"postgresql://{host}:{port}/{database}"
        return self._address

    def _options(self) -> dict[str, Any]:
        uri = reveal(self._uri)
        remember(uri)
        try:
            if isinstance(uri, str) and uri.startswith(("postgresql://", "postgres://")):
                options = conninfo_to_dict(uri)
                # A bare @ in the password would put the rest of it into the host's name.
                if "@" not in f"{options.get('host')}{options.get('port')}{options.get('dbname')}":
                    return options
        except psycopg.Error:
            pass  # Its message may quote the password.
        raise StoreConfigurationError(
            f"the URI for {self._user} is not like postgresql://user:password@host/database. "
            "Special characters in the password must be percent-encoded."
        )

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[Connection]:
        """Give a connection inside a transaction, which the server keeps read-only by default."""
        try:
            connection = self._borrow()
            try:
                connection.read_only = not writes
                with connection.transaction():
                    connection.execute(_SETTINGS)
                    yield connection
            finally:
                self._give_back(connection)
        except psycopg.Error as error:
            raise self._translated(error, writes) from None

    def fetch(self, statement: Statement, *values: Any) -> list[tuple[Any, ...]]:
        """Return the few rows of a query."""
        with self.transaction() as connection:
            return connection.execute(statement, values).fetchall()

    def stream(self, statement: Statement, *values: Any) -> Iterator[tuple[Any, ...]]:
        """Yield the rows of a query, of which only a page is in memory."""
        with self.transaction() as connection:
            for page in pages_of(connection, statement, values):
                yield from page

    def close(self) -> None:
        with self._lock:
            _close_all(self._idle)

    def _borrow(self) -> Connection:
        while connection := self._take_idle():
            try:
                connection.execute("")  # The server may have been restarted meanwhile.
            except psycopg.OperationalError:
                connection.close()
            else:
                return connection
        defaults = {"connect_timeout": CONNECT_SECONDS, "application_name": "prefect-builders"}
        options: dict[str, Any] = defaults | self._options() | {"client_encoding": "UTF8"}
        # A pooler such as PgBouncer may not keep prepared statements.
        return psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **options
        )

    def _take_idle(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _give_back(self, connection: Connection) -> None:
        if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.close()
            return
        with self._lock:
            self._idle.append(connection)

    def _translated(self, error: psycopg.Error, writes: bool) -> StoreError:
        code = error.sqlstate or ""
        parts = [error.diag.message_primary or str(error), error.diag.message_detail or ""]
        reason = " ".join(redact(". ".join(filter(None, parts))).split())[:MAX_MESSAGE_LENGTH]
        if code.startswith(_OF_A_ROW):
            return BadValue(reason, code, error.diag.constraint_name)
        is_lost = not code and isinstance(error, psycopg.OperationalError)
        is_on_standby = writes and code == _READ_ONLY
        if (
            code.startswith(_TRANSIENT)
            or is_on_standby
            or (is_lost and not _WRONG_LOGIN.search(reason))
        ):
            self.close()  # After a failover, the other connections lead to the wrong server too.
            return StoreUnavailable(f"{self._user} is unavailable: {reason}")
        return StoreConfigurationError(f"cannot use {self._user}: {reason}")


class BadValue(InvalidDocument):
    """The server has blamed one of a statement's values, and has undone the statement."""

    def __init__(self, reason: str, code: str = "", constraint: str | None = None) -> None:
        super().__init__(reason)
        self.code = code
        self.constraint = constraint


def pages_of(
    connection: Connection, statement: Statement, values: Sequence[Any]
) -> Iterator[list[tuple[Any, ...]]]:
    """Yield the rows of a query from a cursor on the server, a page at a time."""
    with psycopg.RawServerCursor(connection, "rows") as cursor:
        cursor.execute(statement, values)
        while page := cursor.fetchmany(limits.FETCH_BATCH):
            yield page


def _close_all(connections: list[Connection]) -> None:
    while connections:
        connections.pop().close()
