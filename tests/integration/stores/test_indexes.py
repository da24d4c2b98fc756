"""A run leaves the application's collections alone, and needs no index on them."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pymongo
import pytest
from maggma import stores as maggma

from prefect_builders import CopyBuilder, Lookup, MapBuilder, limits
from prefect_builders.stores.finder import KeyFinder
from tests.support.servers import wait_for
from tests.support.shop import THEN, column, docs, edit
from tests.support.templates import KINDS, MAKERS, Group, Map


def indexes(store):
    return sorted(store._collection.index_information())


def fill(store, count):
    store._collection.insert_many(docs(count))  # `update` would make an index
    return store


def buyer(order, customer):
    return {"buyer": customer and customer["a"]}


def orders_with_buyers(orders, customers, target):
    lookups = {"customer": Lookup(customers, on="k")}
    return MapBuilder.from_function(buyer, orders, target, lookups=lookups)


@pytest.fixture
def small_pages(monkeypatch):
    for name in ("SOURCE_PAGE", "KEYS_PER_PAGE", "BUNDLE_DOCUMENTS", "LOOKUP_PAGE_ITEMS"):
        monkeypatch.setattr(limits, name, 20)
    monkeypatch.setattr(limits, "CHUNK_DOCUMENTS", 40)
    monkeypatch.setattr(limits, "LARGE_COLLECTION", 50)
    # The guard against a shrinking input counts it as often as that is cheap, which blurs ratios.
    monkeypatch.setattr(limits, "COUNTED_PER_CHANGE", 1)


def examined(store, action):
    """The number of the store's documents that the server examines during `action`."""
    database = store._collection.database
    database.create_collection("system.profile", capped=True, size=50_000_000)
    database.command("profile", 2)
    action()
    database = store._collection.database  # a run closes the store
    database.command("profile", 0)
    entries = database["system.profile"].find({"ns": store.name})
    total = sum(entry.get("docsExamined", 0) for entry in entries)
    database.drop_collection("system.profile")
    return total


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_beside_the_applications_open_transaction(replica_set, replicated, kind):
    source, target = fill(replicated("source", key="k"), 6), replicated("target", key="k")
    with replica_set.client() as client, client.start_session() as session:
        session.start_transaction()
        client[source.database].source.insert_one({"k": 9, "a": 1, "g": 0}, session=session)
        builder = MAKERS[kind](source, target)
        assert builder.run().ok  # building an index would wait for the transaction
        session.commit_transaction()
    assert indexes(source) == ["_id_"]


def test_the_applications_writes_and_indexes_work_after_a_run(replicated):
    orders, customers = (fill(replicated(name, key="k"), 6) for name in ("orders", "customers"))
    views, groups = replicated("views", key="k"), replicated("groups", key="group")
    builder = orders_with_buyers(orders, customers, views)
    builder.run()
    builder.ensure_indexes()
    by_two = Group(orders, groups)
    by_two.grouping_properties = ["a", "g"]
    by_two.run()
    assert indexes(orders) == indexes(customers) == ["_id_"]
    orders._collection.insert_one({"k": 7, "a": [1, 2], "g": [3, 4]})
    for store in (orders, customers):
        store._collection.create_index("k", unique=True)


@pytest.mark.parametrize("unique", [False, True])
def test_a_reader_can_make_the_usual_index_on_a_target(mongo, unique):
    built, written = mongo("built", key="k"), mongo("written", key="k")
    Map(fill(mongo("source", key="k"), 6), built).run()
    written.update(docs())
    for target in (built, written):
        assert target._collection.create_index("k", unique=unique) == "k_1"


def test_no_index_is_made_through_a_maggma_store(mongo, mongod, database):
    class Own(maggma.MongoStore):
        pass

    source = fill(mongo("source", key="k"), 6)
    own = Own(database, "source", mongod.host, mongod.port, key="k")
    for number, each in enumerate([own, maggma.AliasingStore(own, {}, key="k")]):
        assert CopyBuilder(each, mongo(f"target{number}", key="k")).run().built == 6
    assert indexes(source) == ["_id_"]


def test_another_builders_target_is_indexed_for_its_followers(replicated):
    source, middle = fill(replicated("source", key="k"), 6), replicated("middle", key="k")
    Map(source, middle).run()
    Group(middle, replicated("groups", key="group"), by="g").run()
    assert "builders_g_1__id_1" in indexes(middle)


@pytest.mark.parametrize("kind", [*KINDS, "look-up"])
def test_without_an_index_the_cost_grows_linearly(mongo, small_pages, kind):
    def cost(count):
        store = fill(mongo(f"source{count}", key="k"), count)
        target = mongo(f"target{count}", key="k")
        if kind == "look-up":
            builder = orders_with_buyers(
                fill(mongo(f"orders{count}", key="k"), count), store, target
            )
        else:
            builder = MAKERS[kind](store, target, delete_orphans=True)
        total = examined(store, builder.run)
        store.remove_docs({"k": {"$mod": [4, 0]}})
        total += examined(store, builder.run)
        assert builder.plan().to_build == builder.plan().to_delete == 0
        return total

    small, large = cost(400), cost(1200)
    assert large <= 3.2 * small


def test_a_look_up_without_an_index_finds_the_same(mongo, small_pages):
    orders, customers = (fill(mongo(name, key="k"), 200) for name in ("orders", "customers"))
    customers._collection.update_one({"k": 150}, {"$set": {"k": [150.0, "other"]}})
    customers.remove_docs({"k": 160})
    orders_with_buyers(orders, customers, target := mongo("target", key="k")).run()
    assert column(target, "buyer") == {k: k + 1 for k in range(200)} | {160: None}


def test_a_document_that_is_loaded_again_after_the_pass_is_found(mongo, small_pages):
    store = fill(mongo("source", key="k"), 100)
    finder = KeyFinder(store)

    def fetch(*keys):
        return [doc["a"] for page in finder.fetch_pages(keys, None, None) for doc in page.documents]

    for _ in range(limits.UNINDEXED_QUERIES + 1):
        assert fetch(1) == [2]
    assert examined(store, lambda: fetch(1, "absent")) <= 2
    store.remove_docs({"k": 1})
    store._collection.insert_one({"k": 1, "a": 50, "last_updated": THEN})
    assert fetch(1) == [50]
    store._collection.insert_one({"k": "new", "a": 60, "last_updated": THEN})
    finder.forget()
    assert fetch("new") == [60]


def test_a_run_says_once_which_index_to_make(mongo, small_pages, caplog):
    source, target = fill(mongo("source", key="k"), 100), mongo("target", key="k")
    with caplog.at_level(logging.WARNING):
        Map(source, target).run()
        assert caplog.text.count('db.getCollection("source").createIndex({"k": 1, "_id": 1})') == 1
        caplog.clear()
        source._collection.create_index(["k", "_id"])
        edit(source, 1, a=5)
        assert Map(source, target).run().built == 1
    assert "createIndex" not in caplog.text


def test_a_reader_is_not_held_up_while_the_target_is_indexed(replica_set, replicated):
    source, target = fill(replicated("source", key="k"), 6), replicated("target", key="k")
    Map(source, target).run()
    target._collection.drop_indexes()
    with (
        replica_set.client() as client,
        client.start_session() as session,
        ThreadPoolExecutor(1) as threads,
    ):
        read = client[target.database].target
        session.start_transaction()
        read.find_one(session=session)
        run = threads.submit(Map(source, target, factor=2).run)
        waiting = {"command.createIndexes": "target"}
        wait_for(lambda: client.admin.command("currentOp", 1, **waiting)["inprog"])
        with pymongo.timeout(20):
            assert len(list(read.find())) == 6
        session.commit_transaction()
        assert run.result().ok
