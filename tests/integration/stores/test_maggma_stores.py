"""Real maggma stores behind `as_store`."""

import pickle
from datetime import datetime

import pytest
from maggma import stores as maggma

from prefect_builders import ConfigurationError, CopyBuilder, MapBuilder
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores import JSONStore, MemoryStore
from prefect_builders.stores.maggma.adapter import as_store, is_store
from prefect_builders.stores.maggma.inspection import portable
from prefect_builders.stores.secrets import redact

DAY = datetime(2024, 1, 1)

# maggma's GridFSStore stamps its files through a deprecated call.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Subclassed(maggma.MongoStore):
    def query(self, *args, **kwargs):
        return (doc | {"seen": True} for doc in super().query(*args, **kwargs))


@pytest.fixture(params=[maggma.MongoStore, maggma.GridFSStore, Subclassed, maggma.MemoryStore])
def foreign(request, mongod, database):
    in_memory = request.param is maggma.MemoryStore
    store = request.param(*(() if in_memory else (database, "items", mongod.host, mongod.port)))
    yield store
    as_store(store).close()


def test_the_engines_calls_follow_the_wrapped_key(foreign):
    store = as_store(foreign)
    store.close()
    foreign.key = "k"
    store.prepare(["k", "last_updated"])
    docs = [{"k": k, "last_updated": DAY, "_build": {"v": k % 2}} for k in (3, 1, 2)]
    for _ in range(2):
        store.put([store.encode(doc) for doc in docs], new=True)
    found = store.scan("k", ["last_updated"], {"_build.v": 1})
    assert [(doc["k"], doc["last_updated"]) for doc in found] == [(1, DAY), (3, DAY)]
    [(doc, _)] = store.fetch([2, 3], {"$or": [{"_build.v": 0}]})
    assert doc.get("seen", False) == isinstance(foreign, Subclassed)
    store.delete([1])
    store.remove_docs({"_build.v": 0})
    store.sibling("ledger", "id").update({"id": 1})
    store.close()
    store.close()
    with store:
        assert (store.exists(), store.distinct("k"), foreign.count()) == (True, [3], 1)
    assert as_store(foreign).sibling("ledger", "id").count() == 1
    assert store.shared == store.networked == (not isinstance(foreign, maggma.MemoryStore))


@pytest.mark.parametrize("kind", [maggma.MongoStore, maggma.GridFSStore])
def test_a_portable_store_keeps_what_was_assigned(kind, mongod, database):
    class Holder:
        def __reduce__(self):
            return portable(foreign)

    foreign = kind(database, "items", mongod.host, mongod.port)
    foreign.key, foreign.last_updated_field = "k", "at"
    with as_store(foreign) as store:
        store.update({"k": 1})
        twins = [pickle.loads(pickle.dumps(Holder())), pickle.loads(pickle.dumps(store)).wrapped]
    for twin in twins:
        with twin:
            assert (type(twin), twin.key, twin.last_updated_field) == (kind, "k", "at")
            assert twin.count() == 1


def test_identity_is_that_of_our_store(mongod, database, mongo):
    ours = mongo("items")
    assert as_store(maggma.MongoStore(database, "items", "localhost", mongod.port)) == ours
    assert as_store(maggma.MemoryStore()) != as_store(maggma.MemoryStore())
    with mongod.client() as client:
        foreign = maggma.MongoStore.from_collection(client[database].items)
        with as_store(foreign) as store:
            store.update({"task_id": 1})
        assert (store.identity, store.shared) == (ours.identity, False)
        assert foreign.count() == ours.count() == 1


@pytest.mark.parametrize("kind", [maggma.MongoStore, maggma.GridFSStore])
def test_a_wrapped_password_is_hidden(kind):
    password = f"pw-of-{kind.__name__}"
    store = as_store(kind.from_uri(f"mongodb://ann:{password}@localhost/shop", "items"))
    assert store.name == "shop.items"
    assert password not in f"{store!r} {store.identity} {store.as_dict()} {redact(password)}"


def test_what_counts_as_a_store():
    ours = MemoryStore()
    assert as_store(ours) is ours
    candidates = (ours, maggma.MemoryStore(), MemoryStore, {})
    assert list(map(is_store, candidates)) == [True, True, False, False]
    with pytest.raises(StoreConfigurationError, match="expected a store, got str"):
        as_store("shop.items")


class Inflate(MapBuilder):
    def unary_function(self, item):
        return {"text": "x" * 17 * 2**20}


def test_gridfs_takes_results_over_16_mb(mongod, database):
    source = MemoryStore(key="k")
    source.update({"k": 1, "last_updated": DAY})
    target = maggma.GridFSStore(database, "large", mongod.host, mongod.port)
    with pytest.raises(StoreConfigurationError, match="Set key="):
        Inflate(source, target).run()
    target.key = "k"
    assert [Inflate(source, target).run().built for _ in range(2)] == [1, 0]
    with target:
        assert len(target.query_one()["text"]) == 17 * 2**20


@pytest.mark.parametrize("kind", [maggma.MongoStore, maggma.GridFSStore, maggma.JSONStore])
def test_siblings_last_and_only_a_write_creates_anything(kind, mongod, database, tmp_path):
    def opened():
        if kind is maggma.JSONStore:
            return as_store(kind(str(tmp_path / "items.json"), read_only=False, key="k"))
        return as_store(kind(database, "items", mongod.host, mongod.port, key="k"))

    store, again = opened(), opened()
    store.connect_without_creating()
    manifest = store.sibling("_manifest", "id")
    with store, mongod.client() as client:
        assert (store.count(), manifest.count()) == (0, 0)
        assert (store.exists(), manifest.exists()) == (False, False)
        assert [*client[database].list_collection_names(), *tmp_path.iterdir()] == []
        store.update({"k": 1})
        with pickle.loads(pickle.dumps(manifest)) as in_a_worker:
            in_a_worker.update({"id": 1})
    with again:
        assert (again.exists(), again.sibling("_manifest", "id").count()) == (True, 1)


@pytest.mark.parametrize("kind", [JSONStore, maggma.JSONStore])
def test_a_run_does_not_create_a_missing_json_source(kind, tmp_path):
    source, target = (kind(str(tmp_path / name), read_only=False) for name in ("a.json", "b.json"))
    with pytest.raises(ConfigurationError, match=r"a\.json"):
        CopyBuilder(source, target).run()
    assert list(tmp_path.iterdir()) == []
    kind(str(tmp_path / "a.json"), read_only=False).connect()
    CopyBuilder(source, target).run()
    assert (tmp_path / "b.json").exists()
