"""Builders on replica sets and on a sharded cluster, with members that lag, die and refuse."""

import uuid
from contextlib import ExitStack
from datetime import datetime

import pytest
from maggma import stores as maggma

from prefect_builders import Builder, CopyBuilder, FlatMapBuilder, GroupBuilder
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import MongoURIStore
from prefect_builders.stores.mongo import connector
from tests.support.clusters import FAIL_POINTS, ReplicaSet, ShardedCluster, fail_point
from tests.support.commands import Commands

THEN, NOW = datetime(2024, 1, 1), datetime(2024, 1, 2)


def documents(at=THEN):
    return [{"k": k, "region": f"{k % 3} {at:%d}", "last_updated": at} for k in range(10)]


class Twice(FlatMapBuilder):
    def unary_function(self, item):
        return [{"region": item["region"]}] * 2


class Count(GroupBuilder):
    def unary_function(self, items):
        return {"n": len(items)}


class Newer(Builder):
    def get_items(self):
        [source], [target] = self.sources, self.targets
        return source.query({"k": {"$in": target.newer_in(source, exhaustive=True)}}, {"_id": 0})

    def update_targets(self, items):
        self.targets[0].update(items)


@pytest.fixture
def name():
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture
def on(name):
    """Makes stores in this test's database: `on(cluster, "items", readPreference="nearest")`."""
    with ExitStack() as stack:

        def make(cluster, collection, key="k", **options):
            uri = getattr(cluster, "uri", f"mongodb://{cluster.host}:{cluster.port}")
            store = MongoURIStore(uri, collection, name, key=key, mongoclient_kwargs=options)
            stack.callback(store.close)
            return store

        yield make


class TestThreeMembers:
    @pytest.fixture(scope="class")
    @classmethod
    def replicas(cls, needs_mongod, tmp_path_factory):
        with ReplicaSet(tmp_path_factory.mktemp("three"), *FAIL_POINTS, size=3) as replicas:
            with replicas.client(w=3) as client:
                client.ready.ready.insert_one({})
            yield replicas

    @pytest.fixture
    def secondaries(self, replicas):
        primary = replicas.primary()
        return [member for member in replicas.members if member is not primary]

    def test_a_chain_sees_its_own_writes_while_members_lag(self, replicas, secondaries, on, name):
        options = {"readPreference": "secondaryPreferred", "readConcernLevel": "majority", "w": 1}
        a, b, c = (on(replicas, each, **options) for each in "abc")
        theirs = [
            maggma.MongoStore(name, each, uri=replicas.uri, key="k", mongoclient_kwargs=options)
            for each in "cd"
        ]
        with ExitStack() as stack:
            for member in secondaries:
                stack.enter_context(fail_point(member, "rsSyncApplyStop"))
            for at in (THEN, NOW):
                a.update(documents(at))
                for builder in (CopyBuilder(a, b), CopyBuilder(b, c), Newer(*theirs)):
                    builder.run()
                assert on(replicas, "d").count({"last_updated": at}) == 10

    @pytest.mark.parametrize("code", [365, 202, 16500, 424242])
    def test_a_refused_write_is_not_the_documents_fault(self, replicas, on, code):
        store = on(replicas, "items", retryWrites=False)
        store.prepare([])
        fault = {"failCommands": ["insert", "update"], "errorCode": code}
        with fail_point(replicas.primary(), "failCommand", **fault):
            for new in (True, False):
                with pytest.raises(StoreUnavailable):
                    store.put([store.encode({"k": 1})], new=new)

    def test_nor_is_an_error_that_is_given_for_each_document(self, replicas, on):
        source, target = on(replicas, "source"), on(replicas, "target")
        source.update(documents())
        target.prepare([])
        with fail_point(replicas.primary(), "failAllInserts"), pytest.raises(StoreUnavailable):
            target.put([target.encode({"k": 1})], new=True)
        with fail_point(replicas.primary(), "failAllInserts"), pytest.raises(StoreUnavailable):
            CopyBuilder(source, target).run()
        report = CopyBuilder(source, target).run()
        assert (report.built, report.failed, target.count()) == (10, 0, 10)

    def test_an_election_at_the_start_is_waited_out(self, replicas, secondaries, on, monkeypatch):
        monkeypatch.setattr(connector, "CONNECT_SECONDS", 1)
        on(replicas, "source", w=3).update(documents())
        for member in secondaries:
            with member.client(directConnection=True) as client:
                client.admin.command("replSetFreeze", 3)
        with replicas.primary().client(directConnection=True) as client:
            client.admin.command("replSetStepDown", 3, secondaryCatchUpPeriodSecs=1, force=True)
        assert CopyBuilder(on(replicas, "source"), on(replicas, "target")).run().built == 10

    def test_it_builds_while_a_member_is_down(self, replicas, secondaries, on, name):
        class Own(maggma.MongoStore):
            pass

        source, target = on(replicas, "source"), on(replicas, "target")
        theirs = Own(name, "theirs", uri=replicas.uri, key="k")
        for store in (source, target, on(replicas, "theirs")):  # an empty one is indexed at once
            store._collection.insert_many(documents())
        replicas.kill(secondaries[0])
        for each in (target, theirs):
            assert CopyBuilder(source, each).run(take_over=True).built == 10
        assert "builders_k_1" in target._collection.index_information()


def test_writes_wait_for_the_journal_beside_an_arbiter(needs_mongod, tmp_path, on):
    commands = Commands()
    with ReplicaSet(tmp_path, size=2, arbiters=1) as replicas:
        for options in ({}, {"w": 0}):
            with on(replicas, "items", event_listeners=[commands], **options) as store:
                store.update({"k": 1})
    assert [sent["writeConcern"] for sent in commands.named("update")] == [{"j": True}] * 2


class TestSharded:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, needs_mongod, tmp_path_factory):
        with ShardedCluster(tmp_path_factory.mktemp("sharded")) as cluster:
            yield cluster

    @pytest.fixture
    def source(self, cluster, on, name):
        cluster.shard(name, "source", {"_id": "hashed"})
        source = on(cluster, "source")
        source._collection.insert_many(documents())
        return source

    def test_a_run_plans_from_the_change_stream_of_an_idle_cluster(self, cluster, source, on):
        builder = CopyBuilder(source, on(cluster, "target"))
        builder.run()
        source._collection.update_many({"k": {"$lt": 3}}, {"$set": {"region": "quiet"}})
        source.remove_docs({"k": 9})
        plan = builder.plan()
        assert plan.method == "read the change feeds: 4 changed documents"
        assert (plan.to_build, plan.unchanged, plan.counts["orphan"]) == (3, 6, 1)

    @pytest.mark.parametrize(("key", "way"), [("k", "hashed"), ("k", 1), ("_id", "hashed")])
    def test_a_target_sharded_on_its_key(self, cluster, source, on, name, key, way):
        builders = [
            (CopyBuilder, {}, 9),
            (Twice, {}, 18),
            (Count, {"grouping_properties": ["region"]}, 3),
        ]
        for at in (THEN, NOW):
            for kind, options, count in builders:
                cluster.shard(name, kind.__name__, {key: way})
                target = on(cluster, kind.__name__, key)
                report = kind(source, target, delete_orphans=True, **options).run()
                assert report.failed == 0
                if at == NOW:
                    assert target.count() == target.count({"last_updated": NOW}) == count
            source.remove_docs({"k": 9})
            for doc in documents(NOW):
                source._collection.update_many({"k": doc["k"]}, {"$set": doc})

    @pytest.mark.parametrize(
        ("key", "shard_key"),
        [
            ("k", {"region": 1}),
            ("k", {"_id": "hashed"}),
            ("k", {"k": 1, "a": 1}),
            ("_id", {"k": 1}),
        ],
    )
    def test_any_other_is_refused_before_a_write(self, cluster, source, on, name, key, shard_key):
        cluster.shard(name, "target", shard_key)
        target = on(cluster, "target", key)
        for kind in (CopyBuilder, Twice):
            with pytest.raises(
                StoreConfigurationError, match=f'sharded on .* {{"{key}": "hashed"}}'
            ):
                kind(source, target).run()
        assert target.count() == 0
        assert sorted(target._collection.database.list_collection_names()) == ["source", "target"]
