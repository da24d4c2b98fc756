"""One SQLite database, in a file or in memory: its format, its transactions and its errors."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from prefect_builders.errors import (
    FileReplaced,
    StoreConfigurationError,
    StoreError,
    StoreUnavailable,
)
from prefect_builders.stores.local.sqlite_file import OpenFile

APPLICATION_ID = 0x50424C44  # "PBLD"
BUSY_SECONDS = 60
TRANSIENT = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_IOERR", "SQLITE_FULL", "SQLITE_PROTOCOL")

DOCUMENTS = (
    "CREATE TABLE collections (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
    "CREATE TABLE documents"
    " (id INTEGER PRIMARY KEY AUTOINCREMENT, collection INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX documents_by_collection ON documents (collection)",
    "CREATE TABLE indexes (id INTEGER PRIMARY KEY, collection INTEGER NOT NULL,"
    " fields TEXT NOT NULL, is_unique INTEGER NOT NULL, UNIQUE (collection, fields))",
    "CREATE TABLE entries (index_id INTEGER, token, document INTEGER,"
    " PRIMARY KEY (index_id, token, document)) WITHOUT ROWID",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
CHANGE_LOG = (
    "ALTER TABLE collections ADD COLUMN writes INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE collections ADD COLUMN mark INTEGER NOT NULL DEFAULT 0",
    "UPDATE collections SET mark = random()",  # These have a past that the log does not tell.
    "CREATE TABLE changes (collection INTEGER NOT NULL, writes INTEGER NOT NULL,"
    " mark INTEGER NOT NULL, ids BLOB NOT NULL, PRIMARY KEY (collection, writes))",
    *(
        f"CREATE TRIGGER count_{write} AFTER {write} ON documents BEGIN"
        f" UPDATE collections SET writes = writes + 1 WHERE id = {row}.collection; END"
        for write, row in (("insert", "new"), ("update", "new"), ("delete", "old"))
    ),
)
# What leads from each format to the next. A file is brought up to date when it is first written.
MIGRATIONS = (DOCUMENTS, CHANGE_LOG)
FORMAT = len(MIGRATIONS)


class SQLiteDatabase:
    """A connection that opens on first use and that threads take turns on."""

    def __init__(self, path: Path | None = None, image: bytes | None = None) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._version = 0
        self._file: OpenFile | None = None
        self._frozen: tuple[int, ...] | None = None  # See `_frozen_state`.
        self._closer: Callable[[], object] | None = None
        if image:
            self._open().deserialize(image)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection | None]:
        """Yield the connection, or None while nothing was ever written."""
        with self._lock, self._translated():
            if self._frozen and self._frozen != self._frozen_state():
                self.close()
            absent = self._connection is None and (self.path is None or not self.path.exists())
            written = not absent and self._format_of(self._open())
            if self._file:
                self._file.note_log()
            yield self._connection if written else None
            if self._frozen and self._frozen != self._frozen_state():
                raise StoreUnavailable(f"{self.path} was written to while it was being read")

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection | None]:
        """Yield a connection to the file as it is now, which sees no write during the block."""
        with self._lock:
            self.follow_path()
            with self.reading() as connection, connection or nullcontext():
                if connection:
                    connection.execute("BEGIN")
                yield connection

    def is_current(self) -> bool:
        """Return whether the file has today's format, which it gets at its next write."""
        with self.snapshot() as connection:
            return connection is None or self._version == FORMAT

    def follow_path(self) -> None:
        """Let go of a file that was deleted. Raise `FileReplaced` if another is in its place."""
        with self._lock, self._translated():
            file = self._file
            is_gone = file and (file.has_left_its_path() or file.was_overwritten())
            if not is_gone:
                return
            self.close()
            if self.path and self.path.exists():
                raise FileReplaced(
                    f"{self.path} was replaced while it was open. The old file's log may have "
                    "damaged the new one. Stop all that uses it, delete any -wal and -shm files "
                    "beside it, put the new file in place again, and start again."
                )

    def rest(self) -> None:
        """Say that the file stays open but idle, which is when it might be copied over."""
        with self._lock, self._translated():
            if self._file and self._connection and not self._connection.in_transaction:
                self._file.rest()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, inside a transaction that no other process writes during."""
        with self._lock, self._translated():
            self.follow_path()
            if self.path and self._connection is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = self._open()
            if self._format_of(connection) < FORMAT:
                self._migrate(connection)
            if self._file:
                self._file.note_log()
                self._file.note_write()
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection

    def scrub(self) -> bool:
        """Rewrite the file without the bytes of deleted rows. Return False if it cannot be written.

        The change log is emptied too, as it names deleted documents. Writers wait meanwhile.
        """
        if not (
            self.path and os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)
        ):
            return False
        with self._lock, self._translated():
            with self.writing() as connection:
                connection.execute("DELETE FROM changes")
            connection.execute("VACUUM")
            is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise StoreUnavailable(
                f"another program keeps reading {self.path}, so its log may hold deleted bytes. "
                "Try again when that has ended."
            )
        return True

    def close(self) -> None:
        """Close a file. A database in memory stays open, since closing would empty it."""
        with self._lock:
            if self.path and self._connection:
                if self._file:
                    self._file.withdraw_log()
                if self._closer:
                    self._closer()
                self._connection = None
                self._version = 0
                self._frozen = None
                self._file = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path:
            return SQLiteDatabase, (self.path,)
        with self.reading() as connection:
            return SQLiteDatabase, (None, connection.serialize() if connection else None)

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            self._frozen = self._frozen_state()
            address = self.path.as_uri() if self.path else ":memory:"
            if self._frozen:
                address += "?immutable=1"
            self._connection = sqlite3.connect(
                address,
                timeout=BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            self._closer = weakref.finalize(self, self._connection.close)
            if self.path and not self._frozen:  # A frozen file has no log.
                self._file = OpenFile(self.path, self._connection)
        return self._connection

    def _frozen_state(self) -> tuple[int, ...] | None:
        """Return the version of a file that must be read without locks, and None for any other.

        SQLite keeps its locks in files beside the database, which a read-only folder lacks unless
        a writer is at work.
        """
        if self.path is None or os.access(self.path.parent, os.W_OK, effective_ids=True):
            return None
        if Path(f"{self.path}-wal").exists() or not self.path.exists():
            return None
        found = self.path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns

    def _format_of(self, connection: sqlite3.Connection) -> int:
        """Return the version of the file's format, or 0 while the file is empty."""
        if self._version == FORMAT:
            return FORMAT
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise StoreConfigurationError(
                f"{self.path} is another program's SQLite database. Give the store its own file."
            )
        if version > FORMAT:
            raise StoreConfigurationError(
                f"{self.path} has format {version}, and this version reads up to {FORMAT}. "
                "Upgrade prefect-builders."
            )
        self._version = version if tables else 0
        return self._version

    def _migrate(self, connection: sqlite3.Connection) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # SQLite does not wait its turn for this statement.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            # Asked again, because another process may have come first.
            for statements in MIGRATIONS[self._format_of(connection) :]:
                for statement in statements:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            transient = getattr(error, "sqlite_errorname", "").startswith(TRANSIENT)
            kind: type[StoreError] = StoreUnavailable if transient else StoreConfigurationError
            raise kind(f"cannot use {self.path or 'the memory store'}: {error}") from error
