"""`OpenSearchSink` on a real server. All such tests are here, so that only one is started."""

import json
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import httpx
import pytest
from bson import ObjectId

from prefect_builders import CopyBuilder
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.errors import ConfigurationError, StoreUnavailable
from prefect_builders.stores import Encoded, MemoryStore, OpenSearchSink
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.testing import SinkContract
from tests.support.erasing import check_erasure

MAPPINGS = {"mappings": {"properties": {"n": {"type": "integer"}}}}


@pytest.fixture
def http(opensearch):
    with httpx.Client(base_url=opensearch.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def sink(opensearch):
    sink = OpenSearchSink(opensearch.url, uuid.uuid4().hex, state=MemoryStore(), body=MAPPINGS)
    yield sink
    sink.close()


def held(http, sink):
    """What a search finds now, without a refresh."""
    hits = http.get(f"/{sink.index}/_search?size=1000").json()["hits"]["hits"]
    return {hit["_id"]: hit["_source"] for hit in hits}


def copier(sink, *documents):
    source = MemoryStore(key=sink.key)
    source.update(documents)
    return CopyBuilder(source, sink)


class TestContract(SinkContract):
    @pytest.fixture(autouse=True)
    def _client(self, http):
        self.http = http

    def read(self, sink):
        self.http.post(f"/{sink.index}/_refresh")
        return held(self.http, sink).values()


def test_a_refused_document_fails_alone_and_the_rest_can_be_searched_at_once(sink, http):
    odd = '"}}\n{"delete":{"_id":"1"}}\n/?#'
    good = [{"id": "1", "n": 1}, {"id": odd, "text": odd}]
    bad = [{"id": "2", "n": "many"}, {"id": "x" * 513}, {"id": ""}, {"id": "3", "_index": "other"}]
    report = copier(sink, *good, *bad).run()
    errors = {failure.key: failure.error for failure in report.failures}
    assert set(errors) == {document["id"] for document in bad}
    assert "mapper_parsing_exception" in errors["2"]
    assert held(http, sink) == {document["id"]: document for document in good}


def test_mongodbs_own_key_and_types(sink, http):
    sink.key = "_id"
    document = {"_id": ObjectId("0" * 24), "at": datetime(2024, 1, 2), "photo": b"\xff"}
    builder = copier(sink, document)
    builder.run()
    assert held(http, sink) == {"0" * 24: {"at": "2024-01-02T00:00:00+00:00", "photo": "/w=="}}
    assert verify(builder).differing == 0


def test_drift_is_found_and_mended_and_a_deleted_index_comes_back(sink, http):
    builder = copier(sink, *({"id": n, "n": n} for n in range(3)))
    builder.plan()
    assert http.head(f"/{sink.index}").status_code == 404
    builder.run()
    right = held(http, sink)
    http.put(f"/{sink.index}/_doc/0", json={"id": 0, "n": 5})
    http.put(f"/{sink.index}/_doc/theirs", json={"id": 1})
    http.delete(f"/{sink.index}/_doc/2?refresh")
    found = {each.key: each.kind for each in verify(builder).differences}
    assert found == {0: "differs", 2: "missing", "theirs": "extra"}
    assert builder.run(full=True).ok
    assert held(http, sink) == right

    http.delete(f"/{sink.index}")
    assert builder.run().ok
    assert held(http, sink) == right
    assert http.get(f"/{sink.index}").json()[sink.index]["mappings"]["properties"]["n"] == {
        "type": "integer"
    }


def test_real_429s_are_waited_out(sink, http):
    def rejections():
        [node] = http.get("/_nodes/stats/thread_pool").json()["nodes"].values()
        return node["thread_pool"]["write"]["rejected"]

    def put(first):
        keys = range(first, first + 200)
        sink.put([Encoded(key, to_bson({"id": key, "n": key})) for key in keys])

    sink.begin_writing()
    before = rejections()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, range(0, 3_200, 200)))
    sink.end_writing()
    assert rejections() > before
    assert sink.count_rows() == 3_200


def test_a_blocked_index_fails_the_run_and_not_its_items(sink, http):
    builder = copier(sink, {"id": 1})
    builder.run()
    http.put(f"/{sink.index}/_settings", json={"index.blocks.write": True})
    builder.source.update({"id": 2})
    with pytest.raises(ConfigurationError, match="cluster_block_exception"):
        builder.run()


@pytest.mark.parametrize("index", ["a,b", "logs-*", "_all", "A", "a/b", "", "<a-{now/d}>"])
def test_a_name_that_is_not_one_index_is_refused(opensearch, index):
    with pytest.raises(ConfigurationError, match="one index"):
        OpenSearchSink(opensearch.url, index, state=MemoryStore())


def test_an_outage_is_transient_and_shows_no_password(dead_port, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"http://user:hunter%402@127.0.0.1:{dead_port}"
    sink = OpenSearchSink(url, "items", state=MemoryStore())
    with pytest.raises(StoreUnavailable) as caught:
        copier(sink, {"id": 1}).run()
    shown = [str(caught.value), caplog.text, repr(sink), sink.identity, json.dumps(sink.as_dict())]
    assert "hunter" not in "".join(shown)


def test_a_release_can_change_the_mappings_and_keeps_other_aliases(sink, http):
    builder = copier(sink, {"id": 1, "n": 1})
    builder.run()
    http.put(f"/{sink.index}/_alias/also-{sink.index}")
    sink.body = {"mappings": {"properties": {"n": {"type": "keyword"}}}}
    builder = CopyBuilder(builder.source, sink, version=2)
    builder.run(stage=True)
    assert builder.publish().ok
    [live] = http.get(f"/also-{sink.index}").json().values()
    assert live["mappings"]["properties"]["n"] == {"type": "keyword"}
    assert set(live["aliases"]) == {sink.index, f"also-{sink.index}"}

    through_alias = OpenSearchSink(sink.url, f"also-{sink.index}", state=MemoryStore())
    with pytest.raises(ConfigurationError, match="it is an alias"):
        CopyBuilder(builder.source, through_alias).run(stage=True)


def test_prune_and_retire_reach_every_generation(opensearch, http, tmp_path, monkeypatch):
    index = uuid.uuid4().hex
    sink = f"OpenSearchSink({opensearch.url!r}, {index!r}, key='id', state=state)"
    check_erasure(sink, lambda: http.get(f"/{index}*/_search").text, tmp_path, monkeypatch)
