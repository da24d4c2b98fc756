"""Real maggma: its builders under our flow, its stores under our builders, and what it built."""

import logging
import time

import pytest
from maggma import builders, stores

from prefect_builders import BuildFailed, builder_flow
from prefect_builders.stores import MemoryStore
from tests.support import maggma_builders
from tests.support.shop import Multiply, Sum, column, contents, docs, edit


@pytest.fixture(autouse=True)
def root_logger():
    """maggma's `run` adds a handler to the root logger and sets its level."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    yield
    root.setLevel(level)
    root.handlers[:] = handlers


@pytest.fixture
def theirs(mongod, database):
    made = []

    def make(name, kind=stores.MongoStore, **options):
        made.append(kind(database, name, mongod.host, mongod.port, **options))
        return made[-1]

    yield make
    for store in made:
        if store._coll is not None:
            store.close()


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize("habit", maggma_builders.ALL)
def test_the_flow_gives_what_a_serial_run_gives(mongo, theirs, habit):
    mongo("source", key="k").update(docs(100))
    mongo("lookup", key="k").update([{"k": 0, "n": "even"}, {"k": 1, "n": "odd"}])

    def made(target):
        given = theirs("source", key="k"), theirs("lookup", key="k"), theirs(target)
        return habit(*given, query={"k": {"$gte": 10}})

    made("serial").run(logging.ERROR)
    key = "task_id" if habit is maggma_builders.Grouped else "k"
    expected = contents(mongo("serial", key=key))
    assert len(expected) >= 2
    for chunks in (1, 3, 100):
        assert builder_flow(made(f"in{chunks}"), chunks=chunks, workers=1 + (chunks == 3))().ok
        assert contents(mongo(f"in{chunks}", key=key)) == expected


@pytest.mark.usefixtures("prefect")
def test_memory_stores_and_state_set_after_construction_survive():
    source, lookup, target = (stores.MemoryStore(key="k") for _ in range(3))
    for store, documents in [(source, docs(4)), (lookup, [{"k": g, "n": -g} for g in (0, 1)])]:
        store.connect()
        store.update(documents)
    builder_flow(maggma_builders.StateFromGetItems(source, lookup, target))()
    assert [column(target, "n")[k] for k in range(4)] == [0, -1, 0, -1]
    builder = maggma_builders.Plain(source, lookup, target := MemoryStore())
    builder.offset = 500
    builder_flow(builder, workers=1)()
    assert column(target, "a")[0] == 501


@pytest.mark.usefixtures("prefect")
def test_their_timeouts_and_failures_count_and_are_retried(mongo, theirs, calls):
    class Fragile(builders.MapBuilder):
        def unary_function(self, item):
            first = calls.add(item["k"]) == 1
            time.sleep(3600 * (first and item["k"] == 1))
            return {"a": 1 / (not first or item["k"] != 2)}

    mongo("source", key="k").update(docs())
    given = theirs("source", key="k"), theirs("target", key="k")
    flow = builder_flow(Fragile(*given, timeout=1), workers=1)
    with pytest.raises(BuildFailed) as caught:
        flow()
    assert sorted(failure.key for failure in caught.value.report.failures) == [1, 2]
    assert (flow().failed_earlier, flow(retry_failed=True).built) == (2, 2)


@pytest.mark.usefixtures("prefect")
def test_their_builders_keep_orphans_and_go_by_dates_as_in_maggma(mongo, theirs):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    builder = maggma_builders.Mapped(theirs("source", key="k"), None, theirs("target"))
    flow = builder_flow(builder, workers=1)
    assert flow().built == 6
    before = contents(target)
    source.remove_docs({"k": 0})
    source.update(docs()[1] | {"a": 50})
    assert flow().ok
    assert contents(target) == before


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize("kind", [stores.MongoStore, stores.GridFSStore, stores.MemoryStore])
def test_our_builders_on_their_stores(theirs, kind):
    local = kind is stores.MemoryStore
    source, target = (kind(key="k") if local else theirs(name, kind, key="k") for name in "st")
    source.connect()
    source.update(docs())
    builder = Multiply(source, target, delete_orphans=True)
    assert builder_flow(builder, workers=1)().built == 6
    source.connect()
    source.remove_docs({"k": 0})
    source.update({"k": 1, "a": 50, "last_updated": docs()[0]["last_updated"].replace(year=2021)})
    report = builder.run()
    assert (report.built, report.unchanged, report.deleted) == (1, 4, 1)
    target.connect()
    assert column(target, "a") == {1: 100, 2: 6, 3: 8, 4: 10, 5: 12}


def test_a_collection_that_maggma_mapped_is_adopted(mongo, theirs):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    edit(source, 5, a=None)
    maggma_builders.Mapped(theirs("source", key="k"), None, theirs("target")).run(logging.CRITICAL)
    assert Multiply(target, mongo("downstream", key="k")).run().left_out == 1
    edit(source, 1, a=10)
    source.remove_docs({"k": 0})
    report = Multiply(source, target, delete_orphans=True).run(max_failures=1)
    assert (report.built, report.unchanged, report.failed, report.deleted) == (1, 3, 1, 1)
    assert [failure.key for failure in Multiply(source, target).failures()] == [5]
    assert any(index.get("unique") for index in target._collection.index_information().values())
    assert Multiply(source, target).run().unchanged == 4
    assert Multiply(source, target, multiplier=3).run().built == 4
    assert {"state", "_bt", "_process_time"} <= set(target.query_one({"k": 2}))
    assert {"state", "error", "_bt"} <= set(target.query_one({"k": 5}))


def test_a_builder_with_a_query_leaves_what_another_could_have_built(mongo, theirs):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    maggma_builders.Mapped(theirs("source", key="k"), None, theirs("target")).run(logging.CRITICAL)
    source.remove_docs({"k": 0})
    assert Multiply(source, target, query={"g": 0}, delete_orphans=True).run().unchanged == 2
    assert target.count({"_build.orphaned": None}) == 6


def test_a_group_with_a_query_leaves_their_other_groups(mongo, theirs):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update([doc | {"g": doc["k"] % 3} for doc in docs()])
    grouped = maggma_builders.Grouped(theirs("source", key="k"), None, theirs("target", key="k"))
    grouped.run(logging.ERROR)
    Sum(source, target, query={"g": 0}).run()
    live = target.query({"_build.orphaned": None})
    assert sorted(sorted(doc["ks"]) for doc in live) == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("key", ["k", "g"])
def test_their_group_documents_are_replaced(mongo, theirs, key):
    source, target = mongo("source", key="k"), mongo("target", key=key)
    source.update([doc | {"g": (doc["k"] + 1) % 3 * 2} for doc in docs()])
    maggma_builders.Grouped(theirs("source", key="k"), None, theirs("target", key=key)).run(
        logging.ERROR
    )
    Sum(source, target).run()
    assert sorted((doc["g"], doc["sum"]) for doc in target.query()) == [(0, 9), (2, 5), (4, 7)]
