"""What every feed must do, and the ways in which each loses a position."""

import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import bson
import pytest
from maggma.stores import MongoStore as MaggmaMongoStore
from pymongo import WriteConcern

from prefect_builders import limits
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore, SQLiteStore
from prefect_builders.stores.feed import Changes, NoFeed, PositionLost
from prefect_builders.stores.maggma.adapter import as_store
from tests.support.clusters import FAIL_POINTS, ReplicaSet, fail_point
from tests.support.servers import wait_for

FORMAT_1 = Path(__file__).parents[2] / "data" / "sqlite_format_1.db"


@pytest.fixture(params=["memory", "sqlite", "replicated"])
def make(request):
    return MemoryStore if request.param == "memory" else request.getfixturevalue(request.param)


def write(store, *ids):
    store.update([{"_id": id, "k": str(id), "nonce": bson.ObjectId()} for id in ids])


def stored(feed, position=None):
    return bson.decode(bson.encode(feed.confirm(position or feed.now())))


def lost(feed, position):
    answer = feed.read(position, 100)
    assert isinstance(answer, PositionLost)
    return answer.reason


def test_inserts_edits_and_deletes_since_a_position(make):
    store, other = make("items", key="k"), make("others", key="k")
    write(store, 1, 2, 3)
    feed = store.feed()
    position = stored(feed)
    write(store, 2, {"a": [4]}, 2)
    write(other, 9)
    store.remove_docs({"k": "3"})
    changes = feed.read(position, 100)
    assert sorted(changes.ids, key=str) == [2, 3, {"a": [4]}]
    assert changes.complete
    write(other, 10)
    assert feed.read(stored(feed, changes.position), 100).ids == []


def test_a_position_from_before_the_collection(make):
    store = make("items", key="k")
    position = stored(store.feed())
    assert store.feed().read(position, 0).ids == []
    write(store, 1)
    assert store.feed().read(position, 100).ids == [1]


def test_pages_leave_nothing_out(make):
    store = make("items", key="k")
    feed = store.feed()
    changes, pages = Changes([], feed.now(), complete=False), []
    for start in range(0, 30, 3):
        write(store, start, start + 1, start + 2)
    while not changes.complete:
        changes = feed.read(changes.position, 4)
        pages.append(changes.ids)
    assert sorted(id for page in pages for id in page) == list(range(30))
    assert max(map(len, pages)) <= 7


def test_waiting_for_a_change(make):
    store, other = make("items", key="k"), make("others", key="k")
    write(store, 1)
    feed = store.feed()
    position = feed.read(feed.now(), 100).position
    write(other, 1)
    assert not feed.wait(position, 0.05)
    writer = threading.Timer(0.05, write, (store, 2))
    writer.start()
    assert feed.wait(position, 60)
    writer.join()


def test_a_position_of_another_kind(sqlite, replicated):
    local, remote = sqlite("a").feed(), replicated("a").feed()
    assert "another" in lost(local, remote.now())
    assert "another" in lost(remote, local.now())


def test_stores_without_a_feed_say_why(mongo, replicated, tmp_path):
    class Filtered(MemoryStore):
        def query(self, *args, **kwargs):
            return super().query(*args, **kwargs)

    view = replicated("view")
    view._collection.database.create_collection("view", viewOn="items", pipeline=[])
    for store, why in [
        (mongo("a"), "replica set"),
        (view, "view"),
        (JSONStore(tmp_path / "a.json"), "JSON"),
        (Filtered(), "Filtered"),
    ]:
        assert why in store.feed().reason


def test_maggmas_store_has_one(replica_set, replicated):
    ours = replicated("items", key="k")
    theirs = MaggmaMongoStore(ours.database, "items", replica_set.host, replica_set.port, key="k")
    with as_store(theirs) as store:
        position = store.feed().now()
        write(ours, 1)
        assert store.feed().read(position, 10).ids == [1]


@pytest.mark.parametrize("existed", [True, False])
@pytest.mark.parametrize("event", ["drop", "rename away", "rename onto", "drop database"])
def test_mongodb_loses_a_position_with_the_collection(replicated, event, existed):
    store, other = replicated("items", key="k"), replicated("others", key="k")
    if existed:
        write(store, 1)
    position = stored(store.feed())
    write(store, 2)
    write(other, 3)
    collection = store._collection
    {
        "drop": collection.drop,
        "rename away": lambda: collection.rename("old"),
        "rename onto": lambda: other._collection.rename("items", dropTarget=True),
        "drop database": lambda: collection.database.command("dropDatabase"),
    }[event]()
    assert "dropped" in lost(store.feed(), position)


def test_a_transaction_is_never_split(replicated):
    store = replicated("items", key="k")
    write(store, "first")
    position = store.feed().read(store.feed().now(), 9).position
    with store._collection.database.client.start_session() as session, session.start_transaction():
        store._collection.insert_many([{"_id": n, "k": n} for n in range(20)], session=session)
    assert store.feed().read(position, 1).ids == list(range(20))


def test_a_restart_keeps_a_position_and_a_restored_disk_loses_it(needs_mongod, tmp_path):
    with ReplicaSet(tmp_path) as cluster, MongoStore("db", "a", uri=cluster.uri, key="k") as store:
        data, backup = tmp_path / "member0" / "data", tmp_path / "backup"
        write(store, 1)
        feed = store.feed()
        before = stored(feed)
        member = cluster.kill()
        shutil.copytree(data, backup)
        cluster.restart(member)
        cluster.primary()
        write(store, 2)
        assert isinstance(feed.confirm(before), PositionLost)
        changes = feed.read(before, 10)
        assert changes.ids == [2]
        after = stored(feed, changes.position)

        cluster.kill()
        shutil.rmtree(data)
        backup.rename(data)
        cluster.restart(member)
        cluster.primary()
        write(store, 3)
        assert "restored" in lost(feed, after)
        assert feed.read(before, 10).ids == [3]


def test_a_position_whose_last_write_the_same_process_no_longer_has(replicated):
    """As on a virtual machine that was put back to a snapshot, and has been written since."""
    store = replicated("a", key="k")
    store.update({"k": 0})
    feed = store.feed()
    position = feed.now()
    undone = bson.Timestamp(position["seen"].time, position["seen"].inc + 10**6)
    wait_for(lambda: store.update({"k": 1, "at": time.time()}) or feed.now()["seen"] > undone)
    assert feed.read(position, 10).ids
    assert "restored" in feed.read(position | {"seen": undone}, 10).reason


def test_a_failover_loses_only_a_position_that_saw_what_it_rolled_back(needs_mongod, tmp_path):
    with ReplicaSet(tmp_path, *FAIL_POINTS, size=3) as cluster:
        store = MongoStore("db", "a", uri=cluster.uri, key="k", mongoclient_kwargs={"w": 3})
        write(store, 1)
        feed, primary = store.feed(), cluster.primary()
        before = stored(feed)
        with ExitStack() as stack:
            for member in (member for member in cluster.members if member is not primary):
                stack.enter_context(fail_point(member, "stopReplProducer"))
            hasty = store._collection.with_options(write_concern=WriteConcern(w=1))
            hasty.insert_one({"_id": 2, "k": "2"})
            after = stored(feed)
            cluster.kill(primary)
        cluster.primary()
        assert store.count() == 1
        assert "rolled back" in lost(feed, after)
        assert feed.read(before, 10).ids == []
        store.close()


def test_the_read_role_is_enough_and_less_has_no_feed(needs_mongod, tmp_path):
    (key := tmp_path / "key").write_text("shared0secret")
    key.chmod(0o600)
    with ReplicaSet(tmp_path, "--keyFile", key) as cluster:

        def login(user):
            return MongoStore("db", "a", cluster.host, cluster.port, user, "pw", key="k")

        with cluster.client() as client:
            client.admin.command("createUser", "root", pwd="pw", roles=["root"])
        with cluster.client(username="root", password="pw") as client:
            find = {"resource": {"db": "db", "collection": "a"}, "actions": ["find"]}
            client.db.command("createRole", "finder", privileges=[find], roles=[])
            for role in ("finder", "read"):
                client.db.command("createUser", role, pwd="pw", roles=[role])
            with login("finder") as finder, login("read") as reader:
                assert "privilege" in finder.feed().reason
                position = stored(reader.feed())
                client.db.a.insert_one({"_id": 1})
                assert reader.feed().read(position, 10).ids == [1]
                cluster.restart(cluster.kill())
                cluster.primary()
                assert "may not look" in lost(reader.feed(), position)


def test_an_oplog_that_rolled_over(needs_mongod, tmp_path):
    options = ("--oplogSize", "1", "--syncdelay", "1")
    with ReplicaSet(tmp_path, *options) as rs, MongoStore("db", "a", uri=rs.uri, key="k") as store:
        write(store, 1)
        position, noise = stored(store.feed()), store.sibling("noise", "k")

        def flooded():
            noise.update({"k": 1, "text": str(bson.ObjectId()) * 20_000})
            return isinstance(store.feed().read(position, 10), PositionLost)

        wait_for(flooded)
        assert "oplog" in lost(store.feed(), position)


def test_the_log_is_bounded_for_each_collection(sqlite, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_WRITES", 5)
    busy, quiet = sqlite("busy", key="k"), sqlite("quiet", key="k")
    old, idle = stored(busy.feed()), stored(quiet.feed())
    write(quiet, 1)
    for n in range(20):
        write(busy, n)
    recent = stored(busy.feed())
    write(busy, 1, 2)
    assert "keeps only" in lost(busy.feed(), old)
    assert busy.feed().read(recent, 10).ids == [1, 2]
    assert quiet.feed().read(idle, 10).ids == [1]
    with closing(sqlite3.connect(busy.path)) as connection:
        assert connection.execute("SELECT count(*) FROM changes").fetchone()[0] <= 6


def test_a_restored_or_deleted_file_loses_a_position(sqlite, tmp_path):
    store = sqlite("items", key="k")
    write(store, 1)
    early = store.feed().now()
    store.close()
    shutil.copy(store.path, tmp_path / "backup")
    write(store, 2)
    position, vouching = stored(store.feed()), stored(store.feed(), early)
    store.close()
    shutil.copy(tmp_path / "backup", store.path)
    write(store, 3)
    assert "restored" in lost(store.feed(), position)
    assert "restored" in lost(store.feed(), vouching)
    assert store.feed().read(early, 10).ids == [3]
    for file in tmp_path.glob("test.db*"):
        file.unlink()
    assert "replaced" in lost(store.feed(), early)


@pytest.mark.parametrize("then_we_write", [False, True])
def test_a_write_by_another_program_loses_a_position(sqlite, then_we_write):
    store = sqlite("items", key="k")
    write(store, 1)
    first = stored(store.feed())
    write(store, 2)
    second = stored(store.feed())
    with closing(sqlite3.connect(store.path)) as connection, connection:
        connection.execute("DELETE FROM documents WHERE id = 1")
    if then_we_write:
        write(store, 3)
    assert "another program" in lost(store.feed(), first)
    assert lost(store.feed(), second)
    position = stored(store.feed())
    write(store, 4)
    assert store.feed().read(position, 10).ids == [4]


def test_a_file_of_format_1_is_read_as_it_is_and_migrated_by_a_write(tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    with SQLiteStore(path, "items", key="k") as store:
        unwritten = SQLiteStore(tmp_path / "none.db", "items").feed().now()
        assert [doc["a"] for doc in store.query({"k": {"$in": [0, 2]}})] == [1, 3]
        assert isinstance(store.feed(), NoFeed)
        assert path.read_bytes() == FORMAT_1.read_bytes()
        with SQLiteStore(path, "others", key="k") as other:
            write(other, 1)
        assert lost(store.feed(), unwritten)
        position = stored(store.feed())
        store.update({"k": 1, "a": 20})
        assert store.feed().read(position, 10).ids == ["id1"]
        assert [doc["a"] for doc in store.query()] == [1, 20, 3]


@pytest.mark.parametrize("migrated", [False, True])
def test_a_read_only_file_is_read(tmp_path, migrated, monkeypatch):
    store = SQLiteStore(shutil.copy(FORMAT_1, tmp_path), "items", key="a")
    if migrated:
        store.sibling("other", "k").update({"k": 1})
    store.close()
    # Permissions would not stop root.
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, *a, **k: connect(f"{path}?mode=ro", *a, **k)
    )
    with store:
        assert store.query_one({"a": 2})["k"] == 1
        assert isinstance(store.feed(), NoFeed) != migrated


def test_replace_if(any_store):
    store = any_store("items", key="k")
    assert not store.replace_if({"k": 1, "n": 0}, {})
    assert store.replace_if({"k": 1, "n": 1}, None)
    assert not store.replace_if({"k": 1, "n": 2}, None)
    assert not store.replace_if({"k": 1, "n": 3}, {"n": 2})
    assert not store.replace_if({"k": 2, "n": 3}, {"n": 1})
    assert store.replace_if({"k": 1, "n": 4}, {"n": {"$lt": 2}})
    assert store.replace_if({"k": 1, "n": 4}, {"n": 4})
    store.close()
    assert [(doc["k"], doc["n"]) for doc in store.query()] == [(1, 4)]


@pytest.mark.parametrize("kind", ["sqlite", "mongo"])
def test_replace_if_loses_no_increment_between_connections(request, kind):
    def count(store):
        for _ in range(15):
            while True:
                old = store.query_one({"k": 1})
                if store.replace_if({"k": 1, "n": old["n"] + 1 if old else 1}, old):
                    break

    stores = [request.getfixturevalue(kind)("counter", key="k") for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, stores))
    assert [doc["n"] for doc in stores[0].query()] == [60]
