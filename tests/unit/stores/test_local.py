import copy
import sqlite3
from contextlib import closing

import bson
import pytest

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import MemoryStore, SQLiteStore
from prefect_builders.stores.local import sqlite_collection, sqlite_database
from prefect_builders.stores.local.sqlite_indexes import token


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.db"


def test_memory_stores_are_never_mistaken_for_each_other():
    one, other = MemoryStore(key="k"), MemoryStore(key="k")
    one.update({"k": 1})
    snapshot = copy.deepcopy(one)
    one.update({"k": 2})
    assert (one.count(), other.count(), snapshot.count()) == (2, 0, 1)
    assert len({one, other, snapshot}) == 3


def test_identity_is_the_resolved_path(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert SQLiteStore("test.db", "a").identity == SQLiteStore(path, "a").identity
    assert SQLiteStore(path, "a").identity != SQLiteStore(path, "A").identity


def test_names_stay_text(path):
    store = SQLiteStore(path, "a'; DROP TABLE documents; --", key="b\"' ?")
    store.update({"b\"' ?": "'"})
    assert store.count({store.key: "'"}) == 1
    assert SQLiteStore(path, "a").count() == 0


@pytest.mark.parametrize(
    ("statement", "problem"),
    [("PRAGMA user_version = 3", "Upgrade"), ("PRAGMA application_id = 0", "another program's")],
)
def test_files_of_other_formats_are_refused_untouched(path, statement, problem):
    with SQLiteStore(path, "a", key="k") as store:
        store.update({"k": 1})
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    before = path.read_bytes()
    with pytest.raises(StoreConfigurationError, match=problem):
        store.update({"k": 2})
    store.close()
    assert path.read_bytes() == before


def test_a_file_that_is_no_database(path):
    path.write_text("name,age\n" * 100)
    with pytest.raises(StoreConfigurationError, match=r"test\.db: file is not a database"):
        SQLiteStore(path, "a").connect()


def test_a_locked_file_is_a_transient_error_and_can_be_read(path, monkeypatch):
    monkeypatch.setattr(sqlite_database, "BUSY_SECONDS", 0.01)
    store = SQLiteStore(path, "a", key="k")
    store.update({"k": 1})
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert store.count({"k": 1}) == 1
        with pytest.raises(StoreUnavailable, match="locked"):
            store.update({"k": 2})


def test_index_tokens_are_part_of_the_file_format():
    assert [token(value) for value in (1.0, "a", bson.ObjectId("0" * 24))] == [1, "a", bytes(12)]
    assert (
        token({"a": [True, None, 0.5, bson.Decimal128("0.10")]}).hex()
        == "2506da7de70ff99daec3e1d054d5dd12"
    )


def test_lookups_and_upserts_read_only_their_own_documents(monkeypatch):
    store = MemoryStore(key="k")
    docs = [{"k": n, "a": 0, "b": n, "c": n} for n in range(300)]
    for key in ("k", ["a", "b"]):
        store.update(docs, key)
    store.key = "c"
    store.count({"c": 0})
    decoded, decode = [], sqlite_collection.from_bson
    monkeypatch.setattr(sqlite_collection, "from_bson", lambda d: decoded.append(d) or decode(d))
    for criteria in (
        {"c": 1},
        {"k": {"$in": [1]}, "a": 0},
        {"$and": [{"a": 0}, {"c": {"$eq": 1}}]},
    ):
        assert store.count(criteria) == 1
    store.update(docs[5], ["a", "b"])
    store.delete([7])
    assert len(decoded) < 10
