"""Noticing that the file under an open SQLite connection was deleted, replaced or overwritten.

SQLite keeps recent writes in a write-ahead log beside the file, and finds that log by name alone.
Whoever next opens a new file at the same path therefore takes the old file's log for its own, and
corrupts it. So a connection that has lost its file must take the log away with it.
"""

from __future__ import annotations

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LOG_SUFFIXES = ("-wal", "-shm")


class _Resting(NamedTuple):
    """A file that holds all of its log. Nothing in SQLite writes to it before the next commit."""

    commits: int
    size_and_time: tuple[int, int] | None


class OpenFile:
    """The file, and the files of its log, that one connection has open."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._path = path
        self._connection = connection
        self._inode = _inode_of(path)
        self._log_inodes: dict[Path, int] = {}
        self._resting: _Resting | None = None

    def note_log(self) -> None:
        """Remember which log is ours. SQLite opens it at the connection's first statement."""
        if len(self._log_inodes) == len(LOG_SUFFIXES):
            return
        found = {}
        for suffix in LOG_SUFFIXES:
            file = Path(f"{self._path}{suffix}")
            inode = _inode_of(file)
            if inode is not None:
                found[file] = inode
        if not self.has_left_its_path():
            self._log_inodes = found

    def note_write(self) -> None:
        """Take note of our own commit, which SQLite's `data_version` does not count."""
        self._resting = None

    def rest(self) -> None:
        """Copy the log into the file, so that `was_overwritten` can tell. It holds up no writer."""
        if self.has_left_its_path():
            return
        with suppress(sqlite3.Error):  # As for a file that we may only read.
            commits = self._commits()
            if self._resting and self._resting.commits == commits:
                return
            if self._checkpoint("PASSIVE"):
                self._resting = _Resting(commits, _size_and_time(self._path))

    def has_left_its_path(self) -> bool:
        """Return whether the open file was deleted, moved or replaced by a rename."""
        return _inode_of(self._path) != self._inode

    def was_overwritten(self) -> bool:
        """Say whether a program other than SQLite, such as `cp`, has written to the idle file."""
        if self._resting is None or self._resting.size_and_time == _size_and_time(self._path):
            return False
        try:
            return self._commits() == self._resting.commits
        except sqlite3.DatabaseError:  # The copy may be only half done.
            return True

    def withdraw_log(self) -> None:
        """Before closing, leave no log of ours beside a file that is not ours.

        The log's writes go into our own file first, which may only have been moved aside.
        """
        with suppress(sqlite3.Error):
            if self.has_left_its_path():
                if self._own_log_files() and self._checkpoint("FULL"):
                    for file in self._own_log_files():
                        file.unlink(missing_ok=True)
            elif self.was_overwritten():
                self._checkpoint("TRUNCATE")  # It has nothing to copy, and empties the log.

    def _own_log_files(self) -> list[Path]:
        """Return all the files of the log, or none if any at its path has become another's."""
        found = {file: _inode_of(file) for file in self._log_inodes}
        return list(found) if found == self._log_inodes else []

    def _commits(self) -> int:
        """Return a number that changes when another connection commits."""
        return int(self._connection.execute("PRAGMA data_version").fetchone()[0])

    def _checkpoint(self, mode: str) -> bool:
        """Copy the log into the file, and say whether the file now holds all of it."""
        busy, logged, copied = self._connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        return not busy and logged == copied


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns
