"""A bounded log of the documents written to each collection of a SQLite database.

Triggers count a collection's writes, whoever makes them. That count and a random mark, which each
of our transactions renews, name a state of the collection. An entry of the log lists the `_id`s
that lead from one state to the next. So a file that was restored or replaced lacks the state that
a reader remembers, and a write by another program leaves a gap.
"""

import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import order_key
from prefect_builders.stores.feed import Changes, Feed, Position, PositionLost
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase

POLL_SECONDS = 0.01
KIND = "sqlite/1"


class LogState(NamedTuple):
    """The number of writes that a collection has had, and its random mark."""

    writes: int
    mark: int


UNWRITTEN = LogState(0, 0)
OWN = "collection = (SELECT id FROM collections WHERE name = ?)"
REPLACED = PositionLost("its file was restored or replaced, or has been pruned")
TRIMMED = PositionLost(f"its log keeps only the last {limits.KEPT_WRITES:,} writes")
BYPASSED = PositionLost("another program wrote to its file")


@contextmanager
def logged(connection: sqlite3.Connection, name: str) -> Iterator[list[Any]]:
    """Give a list for the `_id` of each row that a transaction writes, and then log that list."""
    before = _state(connection, name)
    ids: list[Any] = []
    yield ids
    if not ids:
        return
    sql = "UPDATE collections SET mark = ? WHERE name = ?"
    connection.execute(sql, (secrets.randbits(63), name))
    if len(ids) <= limits.KEPT_WRITES:
        sql = "INSERT INTO changes SELECT id, ?, ?, ? FROM collections WHERE name = ?"
        connection.execute(sql, (*before, to_bson({"ids": ids}), name))
    sql = f"DELETE FROM changes WHERE {OWN} AND writes < ?"
    connection.execute(sql, (name, before.writes + len(ids) - limits.KEPT_WRITES))


@dataclass(frozen=True)
class ChangeLog(Feed):
    """The feed of one collection."""

    database: SQLiteDatabase
    name: str

    def now(self) -> Position:
        with self.database.snapshot() as connection:
            state = _state(connection, self.name)
        return _position(state, state)

    def read(self, position: Position, limit: int, seconds: float = 30) -> Changes | PositionLost:
        with self.database.snapshot() as connection:
            if lost := self._check(connection, position):
                return lost
            last = _state(connection, self.name)
            ids: dict[Any, Any] = {}
            expected = LogState(*position["at"]).writes
            for state, written in self._entries(connection, expected):
                if state.writes != expected:
                    return BYPASSED
                if len(ids) > limit:
                    return Changes(list(ids.values()), _position(state, last), complete=False)
                ids.update(zip(map(order_key, written), written, strict=True))
                expected += len(written)
        if expected != last.writes:
            return BYPASSED
        return Changes(list(ids.values()), _position(last, last))

    def confirm(self, position: Position) -> Position | PositionLost:
        with self.database.snapshot() as connection:
            lost = self._check(connection, position)
            return lost or {**position, "seen": list(_state(connection, self.name))}

    def wait(self, position: Position, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self.database.rest()
        while self.now()["at"] == position.get("at"):
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _check(
        self, connection: sqlite3.Connection | None, position: Position
    ) -> PositionLost | None:
        """Say why the collection's history does not pass through `position`, if it does not."""
        if position.get("kind") != KIND:
            return PositionLost("it was another kind of store")
        last = _state(connection, self.name)
        sql = f"SELECT 1 FROM changes WHERE {OWN} AND writes = ? AND mark = ?"
        for writes, mark in {tuple(position["at"]), tuple(position["seen"])} - {last}:
            if connection and connection.execute(sql, (self.name, writes, mark)).fetchone():
                continue
            if mark == last.mark and writes < last.writes:
                return BYPASSED
            return TRIMMED if writes < last.writes - limits.KEPT_WRITES else REPLACED
        return None

    def _entries(
        self, connection: sqlite3.Connection | None, first: int
    ) -> Iterator[tuple[LogState, list[Any]]]:
        if connection:
            sql = f"SELECT writes, mark, ids FROM changes WHERE {OWN} AND writes >= ? ORDER BY 1"
            with closing(connection.execute(sql, (self.name, first))) as rows:
                for writes, mark, data in rows:
                    yield LogState(writes, mark), from_bson(data)["ids"]


def _state(connection: sqlite3.Connection | None, name: str) -> LogState:
    sql = "SELECT writes, mark FROM collections WHERE name = ?"
    row = connection.execute(sql, (name,)).fetchone() if connection else None
    return LogState(*row) if row else UNWRITTEN


def _position(at: LogState, seen: LogState) -> Position:
    return {"kind": KIND, "at": list(at), "seen": list(seen)}
