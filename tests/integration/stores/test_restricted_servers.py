"""Builders on servers that allow less than a plain mongod, and in folders that allow no writing."""

import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import dns.resolver
import pytest
from pymongo.server_api import ServerApi

from prefect_builders import CopyBuilder, FlatMapBuilder, GroupBuilder
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import MongoStore, MongoURIStore, SQLiteStore
from prefect_builders.stores.mongo import login
from tests.support.commands import Commands
from tests.support.servers import Mongod

THEN, NOW = datetime(2024, 1, 1), datetime(2024, 1, 2)


class Twice(FlatMapBuilder):
    def unary_function(self, item):
        return [{"n": 1}, {"n": 2}]


class Count(GroupBuilder):
    def unary_function(self, items):
        return {"n": len(items)}


def test_a_server_that_cannot_sort_much(needs_mongod, tmp_path):
    with Mongod(tmp_path) as server, server.client() as client:
        limits = {"internalQueryMaxBlockingSortMemoryUsageBytes": 2000}
        if client.server_info()["versionArray"] >= [6]:
            limits["allowDiskUseByDefault"] = False
        for name, value in limits.items():
            client.admin.command({"setParameter": 1, name: value})
        client.shop.source.insert_many({"k": -k, "last_updated": THEN} for k in range(500))
        client.shop.create_collection("view", viewOn="source", pipeline=[])
        view, target = (
            MongoStore("shop", n, server.host, server.port, key="k") for n in ("view", "b")
        )
        with pytest.raises(StoreConfigurationError, match="Sort exceeded memory limit"), view:
            list(view.query(sort={"k": 1}))
        assert [CopyBuilder(view, target).run().built for _ in range(2)] == [500, 0]


def test_the_strict_stable_api(mongo):
    options = {"key": "k", "mongoclient_kwargs": {"server_api": ServerApi("1", strict=True)}}
    source, copies, pairs, counts = (mongo(name, **options) for name in "abcd")
    for at, size in ((THEN, 10), (NOW, 9)):
        source.remove_docs({})
        source.update([{"k": k, "odd": k % 2, "last_updated": at} for k in range(size)])
        CopyBuilder(source, copies, delete_orphans=True).run()
        Twice(source, pairs, delete_orphans=True).run()
        Count(source, counts, ["odd"]).run()
    assert (copies.distinct("k"), pairs.count(), counts.distinct("n")) == ([*range(9)], 18, [4, 5])
    assert any(index.get("unique") for index in copies._collection.list_indexes())


def test_a_standalone_server_gives_columns_straight_from_their_index(mongo):
    commands = Commands()
    store = mongo("items", key="k", mongoclient_kwargs={"event_listeners": [commands]})
    store.update([{"k": "x"}, {"k": 2, "a": {"b": {"c": 1}}}, {"k": 1, "a": {"b": THEN}}])
    store._collection.create_index(["k", "a.b"])
    assert list(store.columns(["k", "a.b"])) == [[[1, 2, "x"], [THEN, {"c": 1}, None]]]
    assert "returnKey" in str(commands.sent)


@pytest.mark.parametrize("server", ["mongo", "replicated"])
def test_nothing_is_sent_that_imitations_of_mongodb_refuse(request, server):
    """They all pose as a replica set or a router. The strict Stable API refuses as much."""
    options = {"event_listeners": [commands := Commands()]}
    options |= {"server_api": ServerApi("1", strict=True)} if server == "mongo" else {}
    store = request.getfixturevalue(server)("items", key="k", mongoclient_kwargs=options)
    for _ in range(2):
        assert list(store.scan("k", [], {"n": 1})) == list(store.columns(["k", "a.b"])) == []
        store.prepare(["k", "a.b"])
        store.put([store.encode({"k": 1})], new=True)
        store.update({"k": 2, "n": 2}, key="n")
        assert store.replace_if({"k": 1}, {})
        assert len(list(store.fetch([1, 2]))) == 2
        store.delete([1, 2])
    assert not [word for word in ("collation", "returnKey") if word in str(commands.sent)]


@pytest.mark.parametrize(
    ("fault", "error", "lookups"),
    [
        (dns.exception.Timeout, StoreUnavailable, 3),
        (dns.resolver.NXDOMAIN, StoreConfigurationError, 1),
    ],
)
def test_dns_is_asked_again_only_if_it_gave_no_answer(monkeypatch, fault, error, lookups):
    asked = []

    def resolve(name, kind, **_):
        asked.append(kind)
        raise fault

    monkeypatch.setattr(dns.resolver, "resolve", resolve)
    monkeypatch.setattr(login, "DNS_PAUSES", (0, 0))
    with pytest.raises(error, match="DNS"):
        MongoURIStore("mongodb+srv://db.shop.invalid/shop", "items").connect()
    assert asked.count("SRV") == lookups


READER = """
import os, sys
from prefect_builders import CopyBuilder
from prefect_builders.stores import MemoryStore, SQLiteStore
builder = CopyBuilder(SQLiteStore(sys.argv[1], "items", key="k"), MemoryStore(key="k"))
CopyBuilder(builder.target, MemoryStore(key="k")).run()  # imports all, while it may
if os.geteuid() == 0:  # root may write anywhere
    os.seteuid(65534)
for _ in sys.stdin:
    print(builder.run().built, builder.source.count(), flush=True)
"""


def test_a_sqlite_source_in_a_read_only_folder():
    def add(keys):
        folder.chmod(0o755)
        with SQLiteStore(folder / "shop?.db", "items", key="k") as store:
            store.update([{"k": k, "last_updated": THEN} for k in keys])
        folder.chmod(0o555)
        print(file=reader.stdin, flush=True)
        return reader.stdout.readline().split()

    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to others
        folder = Path(name)
        command = [sys.executable, "-c", READER, folder / "shop?.db"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as reader:
            assert add(range(3)) == ["3", "3"]
            assert add(range(3, 5)) == ["2", "5"]
        assert [path.name for path in folder.iterdir()] == ["shop?.db"]
