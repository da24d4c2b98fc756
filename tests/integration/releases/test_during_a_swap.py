"""Runs and readers that are at work while a release is published."""

from contextvars import Context
from unittest import mock

import pytest
from bson import MaxKey, MinKey
from pymongo.errors import OperationFailure

from prefect_builders import ConfigurationError, limits
from prefect_builders.engine.options import Options
from prefect_builders.engine.template import bookkeeping
from prefect_builders.engine.template.output_writer import OutputWriter
from prefect_builders.errors import Superseded
from prefect_builders.stores import MongoStore
from prefect_builders.watch.watcher import Watcher
from tests.support.clusters import ShardedCluster
from tests.support.servers import Mongod, wait_for
from tests.support.shop import docs
from tests.support.templates import Map, total

EVERYWHERE = pytest.mark.parametrize("store", ["sqlite", "mongo", "replicated"], indirect=True)


def interrupted(holder, name, interruption):
    """Have something happen after a run's last check, just before its first call of a function."""
    real = getattr(holder, name)

    def late(*arguments, **keywords):
        patch.stop()
        Context().run(interruption)  # as if in another process
        return real(*arguments, **keywords)

    patch = mock.patch.object(holder, name, late)
    patch.start()


def stalled_write_is_refused(source, target, edit):
    old, new = Map(source, target), Map(source, target, 10)
    old.run()
    new.run(stage=True)
    source.update(edit)
    interrupted(OutputWriter, "write", new.publish)
    assert "a later run has built" in old.run().errors[0]
    assert total(target) == 10 * sum(each["a"] for each in source.query())
    assert new.plan().method.endswith((": 0 changed documents", "not part of a replica set"))


@EVERYWHERE
@pytest.mark.parametrize("k", [0, 6], ids=["replacement", "insert"])
def test_a_batch_of_the_old_code_cannot_land_in_the_release(source, target, k):
    stalled_write_is_refused(source, target, {"k": k, "a": 100, "g": 0})


@pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)
def test_the_old_code_cannot_remove_its_orphans_from_the_release(source, target):
    old = Map(source, target, query={"a": {"$lt": 50}}, name="m")
    new = Map(source, target, 10, name="m")
    old.run()
    new.run(stage=True)
    source.update({"k": 0, "a": 100, "g": 0})
    interrupted(bookkeeping, "settle_leftovers", new.publish)
    with pytest.raises(Superseded):
        old.run()
    assert total(target) == 1200


def test_a_query_of_a_sqlite_store_stays_with_the_release_that_it_began_in(
    source, target, monkeypatch
):
    monkeypatch.setattr(limits, "SQLITE_PAGE_ROWS", 1)
    Map(source, target).run()
    new = Map(source, target, 10)
    new.run(stage=True)
    reading = target.query()
    first = next(reading)
    new.publish()
    assert sorted(each["a"] for each in [first, *reading]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.usefixtures("needs_mongod")
def test_a_sharded_target_keeps_its_shard_key_through_a_release(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COPIED_IN_ONE_PART", 1)

    def sharding():
        entry = client.config.collections.find_one("shop.target")
        return entry["key"], len(client.shop.command("collStats", "target")["shards"])

    with ShardedCluster(tmp_path) as cluster, cluster.client() as client:
        cluster.shard("shop", "target", {"k": "hashed"})
        source, target = (
            MongoStore("shop", name, cluster.host, cluster.port, key="k")
            for name in ("source", "target")
        )
        with source, target:
            source.update(docs())
            stalled_write_is_refused(source, target, {"k": 6, "a": 9, "g": 0})
            assert sharding() == ({"k": "hashed"}, 2)
            Map(source, target, 10).rollback()
            assert (total(target), sharding()) == (21, ({"k": "hashed"}, 2))
            assert Map(source, target).run().built == 1
            zones_are_refused(client, source, target)


def zones_are_refused(client, source, target):
    """They would not carry over, whether they came before the staging or after it."""
    new = Map(source, target, 2)
    assert new.run(stage=True).ok
    client.admin.command("addShardToZone", client.config.shards.find_one()["_id"], zone="all")
    everything = {"min": {"k": MinKey()}, "max": {"k": MaxKey()}}
    client.admin.command("updateZoneKeyRange", "shop.target", **everything, zone="all")
    with pytest.raises(ConfigurationError, match="it is sharded into zones"):
        new.publish()
    new.rollback(staged=True)
    with pytest.raises(ConfigurationError, match="because it is sharded into zones"):
        new.run(stage=True)
    assert (total(target), target.generations().numbers()) == (30, [])


def test_a_watch_releases_its_own_code_and_ends_when_that_is_replaced(source, target):
    Map(source, target).run()
    with Watcher(Map(source, target, 2, staged=True), Options(workers=1), 0.1) as watcher:
        wait_for(lambda: watcher.wait(0) or total(target) == 42)
        source.update({"k": 6, "a": 9, "g": 0})
        wait_for(lambda: watcher.wait(0) or total(target) == 60)
        assert Map(source, target, 3, staged=True).run().ok
        source.update({"k": 6, "a": 19, "g": 0})
        with pytest.raises(Superseded):
            watcher.wait(60)
    assert total(target) == 90


@pytest.mark.usefixtures("needs_mongod")
def test_the_role_read_write_is_enough_and_a_cursor_ends_at_the_swap(tmp_path):
    login = {"username": "builder", "password": "secret-word"}
    with Mongod(tmp_path, "--auth") as server:
        with server.client() as client:
            client.admin.command("createUser", "root", pwd="root-word", roles=["root"])
        with server.client(username="root", password="root-word") as client:
            client.shop.command("createUser", "builder", pwd="secret-word", roles=["readWrite"])
            client.shop.create_collection("target", validator={"a": {"$gt": 0}})
            source, target = (
                MongoStore("shop", name, server.host, server.port, key="k", **login)
                for name in ("source", "target")
            )
            with source, target:
                source.update(docs())
                Map(source, target).run()
                cursor = client.shop.target.find(batch_size=2)
                next(cursor)
                assert Map(source, target, 2, staged=True).run().ok
                with pytest.raises(OperationFailure, match="QueryPlanKilled"):
                    list(cursor)
                assert client.shop.target.options() == {"validator": {"a": {"$gt": 0}}}
                Map(source, target).rollback()
                assert total(target) == 21
