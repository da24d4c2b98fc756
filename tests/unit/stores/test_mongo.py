import copy
import gc
import inspect
import json
import pickle
import threading
from datetime import UTC, datetime

import pytest
from monty.json import MontyDecoder

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import MongoStore, MongoURIStore
from prefect_builders.stores.documents.encoding import MAX_BYTES, Refused
from prefect_builders.stores.mongo import connector, private
from tests.support.commands import Commands
from tests.support.servers import wait_for

CASELESS = {"locale": "en", "strength": 2}
SPEC_OF_0_1_0 = """
{"@module": "prefect_builders.stores", "@class": "MongoStore", "database": "shop",
"collection_name": "items", "host": "db", "port": 27017, "username": "ann",
"password": {"@module": "prefect_builders.stores", "@class": "BlockSecret",
"slug": "secret/shop"}, "ssh_tunnel": null, "safe_update": false, "auth_source": null,
"mongoclient_kwargs": {}, "default_sort": null, "uri": null, "credentials": null, "key": "k",
"last_updated_field": "last_updated"}
"""


@pytest.fixture
def commands():
    return Commands()


@pytest.fixture
def store(mongo, commands):
    return mongo("items", key="k", mongoclient_kwargs={"event_listeners": [commands]})


def put(store, docs, **options):
    store.put([store.encode(doc) for doc in docs], **options)


def test_one_collection_has_one_identity():
    same = [
        MongoStore("shop", "items"),
        MongoStore("shop", "items", "127.0.0.1", key="other"),
        MongoURIStore("mongodb://ann:pw-one@LOCALHOST:27017/shop?w=1", "items"),
        MongoStore.from_uri("mongodb://localhost/admin", "items", "shop"),
    ]
    assert {store.identity for store in same} == {"mongodb://localhost:27017/shop/items"}
    assert MongoStore("shop", "items", port=1) not in same


def test_an_unreachable_server(dead_port, monkeypatch):
    monkeypatch.setattr(connector, "CONNECT_SECONDS", 0.1)
    with pytest.raises(StoreUnavailable, match=rf"shop\.items: cannot reach .*:{dead_port}"):
        MongoStore("shop", "items", "127.0.0.1", dead_port).count()


def test_bad_addresses_and_options(dead_port):
    uri = f"mongodb://127.0.0.1:{dead_port}"
    for arguments, problem in [
        ({"database": None, "uri": uri}, "no database"),
        ({"collection_name": None}, "not a name"),
        ({"uri": uri, "port": 1}, "not both"),
        ({"uri": f"{uri}/?tsl=true"}, "Unknown option"),
        ({"uri": uri, "mongoclient_kwargs": {"colour": 1}}, "colour"),
        ({"password": "pw-two"}, "needs a username"),
    ]:
        with pytest.raises(StoreConfigurationError, match=problem):
            MongoStore(**{"database": "shop", "collection_name": "items", **arguments}).connect()


def test_settings_files(tmp_path):
    path = tmp_path / "db.json"
    path.write_text(json.dumps({"database": "shop", "collection": "a", "port": 1, "aliases": {}}))
    store = MongoStore.from_db_file(path, key="k")
    assert (store.identity, store.key) == ("mongodb://localhost:1/shop/a", "k")
    path = tmp_path / "my_launchpad.yaml"
    path.write_text("name: fw\nhost: db\nport: 2\nusername: null\nlogdir: null\n")
    assert MongoStore.from_launchpad_file(path, "a").identity == "mongodb://db:2/fw/a"
    path.write_text("host: mongodb://db:3/fw\nuri_mode: true\n")
    assert MongoStore.from_launchpad_file(path, "a").identity == "mongodb://db:3/fw/a"
    path.write_text("password: [pw-three")
    with pytest.raises(StoreConfigurationError, match="valid JSON or YAML"):
        MongoStore.from_db_file(path)


def test_from_collection_borrows_the_client(mongod, database, store):
    with mongod.client() as client:
        with MongoStore.from_collection(client[database].items, key="k") as borrowed:
            borrowed.update({"k": 1})
            borrowed.sibling("ledger", "id").update({"id": 1})
        assert (borrowed.identity, borrowed.shared) == (store.identity, False)
        assert client[database]["items.ledger"].count_documents({}) == 1
        assert copy.deepcopy(borrowed).count() == 1
        with pytest.raises(StoreConfigurationError, match="another process"):
            pickle.loads(pickle.dumps(borrowed)).count()


def test_a_tunnel_is_started_and_stopped(mongod, database, dead_port):
    events = []

    class Tunnel:
        local_address = (mongod.host, mongod.port)

        def start(self):
            events.append("start")

        def stop(self):
            events.append("stop")

    with MongoStore(database, "items", port=dead_port, ssh_tunnel=Tunnel()) as store:
        assert store.count() == 0
    assert events == ["start", "stop"]


def test_default_sort_client_options_and_safe_update(mongo, caplog):
    options = {"default_sort": {"k": -1}, "mongoclient_kwargs": {"tz_aware": True}}
    store = mongo("items", key="k", safe_update=True, **options)
    at = datetime(2024, 1, 1, tzinfo=UTC)
    store.update([{"k": 1, "at": at}, {"k": 2, "at": at}, {"k": 3, "at": b"x" * MAX_BYTES}])
    assert [(doc["k"], doc["at"]) for doc in store.query()] == [(2, at), (1, at)]
    assert [doc["k"] for doc in store.scan("k", [])] == [1, 2]
    assert "cannot write document 3" in caplog.text


def test_the_largest_document_is_stored(store):
    store.prepare([])
    row = store.encode({"k": 1, "a": b"x" * (MAX_BYTES - 37)})
    store.put([row], new=True)
    store.put([row])
    assert [len(data) for _, data in store.fetch([1])] == [MAX_BYTES]


def test_distinct_past_16_mb(store):
    store.update([{"k": k, "text": str(k) * 6_000_000} for k in range(3)])
    assert len(store.distinct("text")) == 3


@pytest.mark.parametrize("prepared", [False, True])
def test_keys_are_exact_whatever_the_collation(store, prepared):
    store._collection.database.create_collection("items", collation=CASELESS)
    if prepared:
        store.prepare(["k"])
    put(store, [{"k": k} for k in "aAB"])
    assert [doc["k"] for doc in store.scan("k", [])] == ["A", "B", "a"]
    assert [doc["k"] for doc, _ in store.fetch(["a"])] == ["a"]
    store.delete(["a"])
    assert store.count() == 2


def test_prepare_beside_maggmas_index(store, commands):
    store._collection.create_index("k")
    store.prepare(["k", "last_updated"])
    commands.sent.clear()
    store.prepare(["k", "last_updated"])
    put(store, [{"k": 1}], new=True)
    assert [next(iter(sent)) for sent in commands.sent] == ["listIndexes", "listIndexes", "insert"]
    assert list(store.scan("k", ["last_updated"])) == [{"k": 1, "last_updated": None}]
    assert commands.sent[-1]["hint"] == "builders_k_1_last_updated_1__id_1"


def test_prepare_with_duplicates_keeps_them(store):
    store._collection.insert_many([{"k": 1}, {"k": 1}])
    store.prepare([])
    put(store, [{"k": 1}], new=True)
    assert store.count() == 2
    assert "builders_k_1__id_1" in store._collection.index_information()


@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"hidden": True}, {"partialFilterExpression": {"k": 1}}]
)
def test_scan_passes_over_an_incomplete_index(store, options):
    store._collection.insert_many([{"k": 2}, {"k": 1}, {}])
    store._collection.create_index("k", **options)
    assert [doc.get("k") for doc in store.scan("k", [])] == [None, 1, 2]


def test_a_view_is_read_like_a_collection(store, mongo):
    store.update([{"k": 2}, {"k": 1}])
    store._collection.database.create_collection("view", viewOn="items", pipeline=[])
    view = mongo("view", key="k")
    view.prepare(["k"], unique=False)
    assert [doc["k"] for doc in view.scan("k", [])] == [1, 2]
    assert len(list(view.fetch([1]))) == 1


def test_an_abandoned_scan_frees_its_cursor(store, monkeypatch):
    def open_cursors():
        collection = store._collection
        busy = {"$match": {"ns": collection.full_name, "cursor": {"$exists": True}}}
        admin = collection.database.client.admin
        return list(admin.aggregate([{"$currentOp": {"idleCursors": True}}, busy]))

    monkeypatch.setattr(limits, "SCAN_BATCH", 7)
    store.update([{"k": k, "text": "x" * 400_000} for k in range(100)])  # more than a socket holds
    assert [doc["k"] for doc in store.scan("k", [])] == list(range(100))
    rows = store.scan("k", ["text"])
    next(rows)
    assert open_cursors()
    del rows
    assert wait_for(lambda: not open_cursors())


def test_a_store_that_nobody_closed_lets_go(mongod, database):
    before = set(threading.enumerate())
    assert MongoStore(database, "items", mongod.host, mongod.port).count() == 0
    gc.collect()
    assert wait_for(
        lambda: "mongo-sessions" not in {t.name for t in {*threading.enumerate()} - before}
    )


def test_a_server_side_validator_refuses_single_documents(store):
    store._collection.database.create_collection("items", validator={"n": {"$gt": 0}})
    with pytest.raises(Refused, match="failed validation") as refusal:
        put(store, [{"k": 1, "n": 0}, {"k": 2, "n": 1}])
    assert (list(refusal.value.reasons), store.distinct("k")) == ([0], [2])


def test_may_hold(store):
    store.update([{"k": 1}, {"k": 2}])
    assert not store.may_hold("_build.version")
    store.update({"k": 2, "_build": {}})
    assert store.may_hold("_build.version")
    store.ensure_index("other.field")
    assert store.may_hold("other.field")


def test_pymongo_still_has_the_exit_hook_that_workers_skip():
    assert "atexit.register(_shutdown_resources)" in inspect.getsource(private.monitor)


def test_a_spec_from_0_1_0_loads():
    spec = json.loads(SPEC_OF_0_1_0)
    store = MontyDecoder().process_decoded(spec)
    assert (store.name, store.password.slug, store.key) == ("shop.items", "secret/shop", "k")
    assert store.as_dict() == spec
