"""Shards that roll back, and shards whose disks are restored. mongos tells of neither."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from maggma import stores as maggma
from pymongo.errors import PyMongoError

from prefect_builders import CopyBuilder, Lookup, MapBuilder
from prefect_builders.engine.door import define
from prefect_builders.engine.local import run_chunks
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import start
from prefect_builders.errors import StoreUnavailable
from prefect_builders.stores import MongoStore
from prefect_builders.stores.feed import PositionLost
from prefect_builders.stores.maggma.adapter import as_store
from prefect_builders.stores.mongo import current, shards
from tests.support.clusters import FAIL_POINTS, ShardedCluster, fail_point
from tests.support.commands import Commands
from tests.support.servers import wait_for


def held(store):
    return {doc["k"]: doc["a"] for doc in store.query()}


@contextmanager
def rolled_back(shard):
    """The shard's writes in this block are undone at its end. Its primary then leads again."""
    primary = shard.primary()
    others = [member for member in shard.members if member is not primary]
    with primary.client(directConnection=True) as client:

        def rollbacks():
            with suppress(PyMongoError):  # while it rolls back
                return client.local["system.rollback.id"].find_one()["rollbackId"]
            return 0

        before = rollbacks()
        with ExitStack() as stack:
            for member in others:
                stack.enter_context(fail_point(member, "stopReplProducer"))
            yield
            shard.elect(others[0])
        wait_for(lambda: rollbacks() > before)
    shard.elect(primary)
    shard.primary()


def is_waiting(shard):
    """Whether a client of the router has been waiting on the shard for a second."""
    stuck = {"clientMetadata.mongos": {"$exists": True}, "secs_running": {"$gte": 1}}
    with shard.primary().client(directConnection=True) as client:
        return client.admin.command("currentOp", **stuck)["inprog"]


class TestRollback:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, needs_mongod, tmp_path_factory):
        with ShardedCluster(tmp_path_factory.mktemp("three"), *FAIL_POINTS, sizes=[3]) as cluster:
            with cluster.shards[0].client() as client:
                config = client.admin.command("replSetGetConfig")["config"]
                config["settings"]["catchUpTimeoutMillis"] = 0  # as if the old primary were cut off
                client.admin.command("replSetReconfig", config | {"version": config["version"] + 1})
            yield cluster

    @pytest.fixture
    def on(self, cluster, request):
        with ExitStack() as stack:

            def make(collection, kind=MongoStore, **options):
                place = (request.node.name[5:40], collection, cluster.host, cluster.port)
                store = kind(*place, key="k", mongoclient_kwargs={"w": 1, **options})
                stack.callback(as_store(store).close)
                return store

            yield make

    def test_no_run_reads_a_write_that_is_then_undone(self, cluster, on, sqlite):
        """Each run has taken its positions when the write comes, and has yet to read."""
        shard, ours, theirs = cluster.shards[0], on("source"), on("source", maggma.MongoStore)
        ours.update([{"k": 1, "a": "kept", "last_updated": 1}])
        orders = sqlite("orders", key="k")
        orders.update([{"k": 1, "last_updated": 1}])

        def declared(order, found):
            return {"a": found["a"]}

        def undeclared(order):
            return {"a": theirs.query_one()["a"]}

        lookups = {"found": Lookup(on("source"), on="k")}
        builders = [
            CopyBuilder(ours, sqlite("a", key="k")),
            CopyBuilder(on("source", maggma.MongoStore), sqlite("b", key="k")),
            MapBuilder.from_function(declared, orders, sqlite("c", key="k"), lookups=lookups),
            MapBuilder.from_function(undeclared, orders, sqlite("d", key="k")),
        ]
        with ExitStack() as stack, cluster.client(w=1) as hasty:
            runs = [
                stack.enter_context(start(define(b), Options(workers=1), Setting()))
                for b in builders
            ]
            for run in runs:
                run.connect()
                run.prechunk()
            threads = stack.enter_context(ThreadPoolExecutor(len(runs)))
            with rolled_back(shard):
                hasty[ours.database].source.update_one({}, {"$set": {"a": "undone"}})
                chunks = [threads.submit(run_chunks, run) for run in runs]
                wait_for(lambda: sum(c.done() for c in chunks) + len(is_waiting(shard)) >= 4)
            for run, chunk in zip(runs, chunks, strict=True):
                chunk.result()
                assert run.finalize().ok
        assert held(ours) == {1: "kept"}
        assert [held(builder.target) for builder in builders] == [{1: "kept"}] * 4

    def test_a_later_batch_of_a_scan_has_no_write_that_is_then_undone(self, cluster, on):
        store = on("items")
        store.update([{"k": k, "a": "kept"} for k in range(6)])
        scan = store.query(batch_size=2)
        found = [next(scan)]
        with rolled_back(cluster.shards[0]), cluster.client(w=1) as hasty:
            hasty[store.database].items.update_many({}, {"$set": {"a": "undone"}})
            found += scan
        assert [doc["a"] for doc in found] == ["kept"] * 6

    def test_a_shard_without_a_majority_is_not_awaited_for_ever(self, cluster, on, monkeypatch):
        shard, store = cluster.shards[0], on("items")
        store.update({"k": 1, "a": 0})
        with ExitStack() as stack:
            stack.enter_context(monkeypatch.context()).setattr(current, "MAJORITY_SECONDS", 0.3)
            for member in set(shard.members) - {shard.primary()}:
                stack.enter_context(fail_point(member, "stopReplProducer"))
            with pytest.raises(StoreUnavailable):
                store.update({"k": 1, "a": 1})
            for read in (store.query_one, store.count, lambda: list(store.scan("k", []))):
                with pytest.raises(StoreUnavailable, match="interrupted"):
                    read()
        assert held(store) == {1: 1}

    def test_waiting_for_a_majority_computes_nothing_of_a_view(self, cluster, on):
        store = on("items")
        store.update([{"k": 0}, {"k": 1}])
        fails_for_zero = [{"$set": {"a": {"$divide": [1, "$k"]}}}]
        store._collection.database.create_collection(
            "view", viewOn="items", pipeline=fails_for_zero
        )
        assert [doc["a"] for doc in on("view").query({"k": 1})] == [1]

    @pytest.mark.parametrize("kind", [MongoStore, maggma.MongoStore])
    def test_a_hasty_write_is_seen_and_ours_are_not_hasty(self, cluster, on, kind):
        commands = Commands()
        store = on("items", kind, event_listeners=[commands], wTimeoutMS=60_000)
        as_store(store).connect()
        store.update({"k": 1, "a": 0})
        (sent,) = commands.named("update")
        assert sent["writeConcern"] == {"w": "majority", "wtimeout": 60_000}
        items = store._collection
        with cluster.client(w=1) as hasty:
            for a in range(20):
                hasty[items.database.name].items.update_one({}, {"$set": {"a": a}})
                assert held(store) == {1: a}
        items.aggregate([{"$out": "copy"}])
        items.watch().close()
        assert items.database.copy.count_documents({}) == 1


def test_a_restored_shard_is_noticed_with_the_read_role(
    needs_mongod, tmp_path, sqlite, monkeypatch
):
    (key := tmp_path / "key").write_text("shared0secret")
    key.chmod(0o600)
    with ShardedCluster(tmp_path, "--keyFile", key) as cluster, ExitStack() as stack:
        with cluster.client() as client:
            client.admin.command("createUser", "root", pwd="pw", roles=["root"])
        root = stack.enter_context(cluster.client(username="root", password="pw"))
        watch = {"resource": {"db": "db", "collection": "a"}, "actions": ["find", "changeStream"]}
        root.db.command("createRole", "watcher", privileges=[watch], roles=[])
        for role in ("watcher", "read"):
            root.db.command("createUser", role, pwd="pw", roles=[role])
        source, less = (
            stack.enter_context(MongoStore("db", "a", cluster.host, cluster.port, u, "pw", key="k"))
            for u in ("read", "watcher")
        )
        before_the_database = source.feed().now()
        root.admin.command("shardCollection", "db.a", key={"_id": "hashed"})
        root.db.a.insert_many([{"_id": k, "k": k, "a": 0, "last_updated": 1} for k in range(20)])
        assert not isinstance(source.feed().confirm(before_the_database), PositionLost)
        assert "collStats" in less.feed().reason

        shard = cluster.shards[1]
        data, backup = tmp_path / "s1" / "member0" / "data", tmp_path / "backup"
        member = shard.kill()
        shutil.copytree(data, backup)
        shard.restart(member)
        shard.primary()
        builder = CopyBuilder(source, sqlite("copy", key="k"))
        root.db.a.update_many({}, {"$set": {"a": 1}})
        builder.run()
        assert builder.plan().method == "read the change feeds: 0 changed documents"

        shard.kill()
        shutil.rmtree(data)
        backup.rename(data)
        shard.restart(member)
        shard.primary()
        method = builder.plan().method
        builder.run()
        assert held(builder.target) == held(source)
        assert builder.plan().method == "read the change feeds: 0 changed documents"
        assert set(held(source).values()) == {0, 1}
        assert "restore" in method

        from_before = source.feed().now() | {"primary": [None, None]}  # which named no shards
        assert isinstance(source.feed().read(from_before, 10), PositionLost)
        position = source.feed().now()
        monkeypatch.setattr(shards, "NEW_ID", {"$unknownBefore83": {}})
        assert source.feed().confirm(position)["primary"] == position["primary"]
