"""A real mongod that is made to answer as busy servers, Atlas and MongoDB's imitations do."""

import socket
from types import SimpleNamespace

import dns.name
import dns.resolver
import pytest
from pymongo import compression_support
from pymongo.change_stream import ChangeStream
from pymongo.database import Database
from pymongo.errors import OperationFailure

from prefect_builders import CopyBuilder
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import MongoStore, MongoURIStore
from prefect_builders.stores.feed import NoFeed, PositionLost
from tests.support.clusters import FAIL_POINTS, fail_point
from tests.support.servers import Mongod


class TestErrors:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, needs_mongod, tmp_path_factory):
        with Mongod(tmp_path_factory.mktemp("failing"), *FAIL_POINTS) as server:
            yield server

    @pytest.fixture
    def store(self, server):
        with MongoStore("shop", "items", server.host, server.port, key="k") as store:
            store.update({"k": 1})
            yield store

    @pytest.mark.parametrize(
        "fault",
        [
            *({"errorCode": code} for code in (402, 407, 433, 449, 450, 453, 239, 10045600)),
            {"errorCode": 424242, "errorLabels": ["SystemOverloadedError"]},
            {"errorCode": 424242, "errorLabels": ["RetryableError"]},
        ],
        ids=str,
    )
    def test_overload_and_resharding_are_worth_a_retry(self, server, store, fault):
        with fail_point(server, "failCommand", failCommands=["find"], **fault):
            with pytest.raises(StoreUnavailable):
                store.query_one()
            with pytest.raises(StoreUnavailable):
                store.may_hold("a")  # It does without what a server refuses for good.

    @pytest.mark.parametrize("command", ["find", "update"])
    def test_what_atlas_refuses_is_not(self, server, store, command):
        with (
            fail_point(server, "failCommand", failCommands=[command], errorCode=8000),
            pytest.raises(StoreConfigurationError),
        ):
            store.put([store.encode({"k": 1})])


def test_a_missing_compressor_is_only_a_warning(mongod, database, monkeypatch):
    monkeypatch.setattr(compression_support, "_have_snappy", lambda: False)
    uri = f"mongodb://{mongod.host}:{mongod.port}/{database}?compressors=snappy,zlib"
    with pytest.warns(UserWarning, match="snappy"), MongoURIStore(uri, "items") as store:
        assert store.count() == 0


def test_cosmos_db_is_reached_through_dns(mongod, database, monkeypatch):
    """Both kinds of name look-up are replaced, so that every name leads to the local server."""
    node = dns.name.from_text("node.shop.mongocluster.cosmos.azure.com")
    look_up = socket.getaddrinfo

    def resolve(name, kind, **_):
        if kind != "SRV":
            raise dns.resolver.NoAnswer
        return [SimpleNamespace(target=node, port=mongod.port)]

    def look_up_here(host, *arguments, **options):
        return look_up(mongod.host, *arguments, **options)

    monkeypatch.setattr(dns.resolver, "resolve", resolve)
    monkeypatch.setattr(socket, "getaddrinfo", look_up_here)
    uri = f"mongodb+srv://shop.mongocluster.cosmos.azure.com/{database}?tls=false"
    with pytest.warns(UserWarning, match="CosmosDB"), MongoURIStore(uri, "items") as store:
        assert store.count() == 0


def with_hello(change):
    def alter(monkeypatch):
        command = Database.command

        def altered(database, name, *arguments, **options):
            reply = command(database, name, *arguments, **options)
            return change(reply) if name == "hello" else reply

        monkeypatch.setattr(Database, "command", altered)

    return alter


def with_token(token):
    real = ChangeStream.resume_token.fget
    altered = property(lambda stream: real(stream) and token)  # A new stream has none to send.
    return lambda monkeypatch: monkeypatch.setattr(ChangeStream, "resume_token", altered)


@pytest.mark.parametrize(
    ("alter", "part"),
    [
        (with_hello(lambda hello: hello | {"lastWrite": {"lastWriteDate": 1}}), "hello"),
        (with_hello(lambda hello: hello | {"topologyVersion": None}), "hello"),
        (with_token({"_data": b"\x01binary"}), "resume token"),
        (with_token({"_data": "015daf94f600000002010000000200009025"}), "resume token"),
        (with_token({"position": 7}), "resume token"),
    ],
)
def test_a_reply_of_unknown_shape_means_no_feed(replicated, sqlite, monkeypatch, alter, part):
    source = replicated("source", key="k")
    source.update([{"k": k, "last_updated": 1} for k in range(3)])
    builder = CopyBuilder(source, sqlite("copy", key="k"))
    builder.run()
    feed = source.feed()
    position = feed.now()
    source.update({"k": 1, "last_updated": 2})

    alter(monkeypatch)
    assert source.feed() == NoFeed(f"its server's {part} is not like MongoDB's")
    assert isinstance(feed.read(position, 10), PositionLost)
    assert builder.run().built == 1


def test_a_server_without_the_hello_command_is_scanned(mongo, monkeypatch):
    def refuse(hello):
        raise OperationFailure("no such command: 'hello'", code=59)

    with_hello(refuse)(monkeypatch)
    source = mongo("source", key="k")
    source.update({"k": 1})
    assert isinstance(source.feed(), NoFeed)
    assert CopyBuilder(source, mongo("copy", key="k")).run().built == 1


def test_an_event_of_unknown_shape_loses_the_position(replicated, monkeypatch):
    store = replicated("items", key="k")
    feed = store.feed()
    position = feed.now()
    store.update({"k": 1})
    monkeypatch.setattr(ChangeStream, "try_next", lambda stream: {"operationType": "insert"})
    assert feed.wait(position, 1)
    assert "change event" in feed.read(position, 10).reason
