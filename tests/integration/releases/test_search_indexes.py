"""Search indexes, of which a real mongod learns from a stand-in for its search service."""

import socketserver
import struct
import threading
from contextlib import contextmanager

import bson
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.stores import MongoStore
from tests.support.servers import Mongod
from tests.support.shop import docs
from tests.support.templates import Map, total

HEADER = struct.Struct("<iiii")
OP_MSG = 2013
BEFORE_THE_BODY = bytes(5)
"""A message's flags, and the kind of its first section."""


@contextmanager
def search_service(indexed):
    """Yield the address of a service that lists one index for each collection in `indexed`."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while header := self.rfile.read(HEADER.size):
                length, request_id, _, _ = HEADER.unpack(header)
                body = self.rfile.read(length - HEADER.size)[len(BEFORE_THE_BODY) :]
                command = next(bson.decode_iter(body))
                found = [{"name": "default"}] if command.get("manageSearchIndex") in indexed else []
                cursor = {"id": bson.Int64(0), "ns": "shop.target", "firstBatch": found}
                hello = {"isWritablePrimary": True, "minWireVersion": 0, "maxWireVersion": 99}
                reply = BEFORE_THE_BODY + bson.encode({"ok": 1, "cursor": cursor, **hello})
                self.wfile.write(
                    HEADER.pack(HEADER.size + len(reply), 0, request_id, OP_MSG) + reply
                )

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.usefixtures("needs_mongod")
def test_a_search_index_stops_a_release_and_is_named_by_a_rollback(tmp_path):
    indexed = set()
    with (
        search_service(indexed) as address,
        Mongod(
            tmp_path,
            f"--setParameter=searchIndexManagementHostAndPort={address}",
            "--setParameter=skipAuthenticationToSearchIndexManagementServer=true",
        ) as server,
        MongoStore("shop", "source", server.host, server.port, key="k") as source,
        MongoStore("shop", "target", server.host, server.port, key="k") as target,
    ):
        source.update(docs())
        Map(source, target).run()
        new = Map(source, target, 2)
        assert new.run(stage=True).ok
        indexed.add("target")
        with pytest.raises(ConfigurationError, match="because it has search indexes"):
            new.run(stage=True)
        with pytest.raises(ConfigurationError, match="it has search indexes"):
            new.publish()
        assert total(target) == 21
        indexed.clear()
        assert new.publish().ok
        indexed.add("target")
        assert "it has search indexes" in new.rollback().release
