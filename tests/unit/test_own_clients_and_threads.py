"""A read that cannot be tracked stops the builder, in any thread and through any client."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pymongo
import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.stores import MemoryStore, SQLiteStore


@pytest.fixture
def stores():
    source = MemoryStore(key="k")
    source.update([{"k": k} for k in range(3)])
    return source, MemoryStore(key="k")


READS = [
    lambda db: db.rates.find_one()["rate"],
    lambda db: len(list(db.rates.aggregate([]))),
    lambda db: db.rates.count_documents({}),
    lambda db: db.command({"count": "rates"})["n"],
    lambda db: ThreadPoolExecutor(1).submit(db.rates.estimated_document_count).result(),
]


@pytest.mark.parametrize("read", READS)
def test_a_read_through_an_own_client_is_stopped_with_the_remedy(read, stores, mongo):
    (rates := mongo("rates", key="k")).update({"k": 0, "rate": 2})
    address, database = (rates.host, rates.port), rates.database

    def convert(doc):
        with pymongo.MongoClient(*address) as client:
            try:
                return {"a": read(client[database])}
            except Exception:  # noqa: BLE001
                return {"a": 0}

    with pytest.raises(ConfigurationError, match=r"\.rates through a MongoDB client.*Lookup"):
        MapBuilder.from_function(convert, *stores).run()
    assert stores[1].count() == 0
    assert MapBuilder.from_function(convert, *stores, untracked=["pymongo"]).run().built == 3


def test_an_own_client_may_write_and_a_tracked_stores_collection_may_be_read(stores, mongo):
    (rates := mongo("rates", key="k")).update({"k": 0, "rate": 2})

    def convert(doc):
        collection = rates._collection
        collection.database.command("ping")
        collection.database.audit.insert_one({"k": doc["k"]})
        return {"a": collection.find_one()["rate"]}

    builder = MapBuilder.from_function(convert, *stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    rates.update({"k": 0, "rate": 3})
    builder.run()
    assert stores[1].distinct("a") == [3]


def in_an_executor(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def in_a_thread_pool(call):
    with ThreadPool(1) as pool:
        return pool.apply(call)


def in_a_thread(call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def rates_file(sqlite):
    (rates := sqlite("rates", key="k")).update({"k": 0, "rate": 2})
    return str(rates.path)


def rate_in(path):
    with SQLiteStore(path, "rates") as rates:
        return rates.query_one()["rate"]


@pytest.mark.parametrize("elsewhere", [in_an_executor, in_a_thread_pool, in_a_thread])
def test_the_guard_holds_in_the_threads_that_the_code_starts(elsewhere, stores, rates_file):
    def convert(doc):
        return {"a": elsewhere(lambda: rate_in(rates_file))}

    with pytest.raises(ConfigurationError, match="cannot be tracked"):
        MapBuilder.from_function(convert, *stores).run()
    assert stores[1].count() == 0


def test_the_guard_holds_in_a_thread_that_was_there_before(stores, rates_file):
    calls, answers = queue.Queue(), queue.Queue()
    server = threading.Thread(target=lambda: [answers.put(c()) for c in iter(calls.get, None)])
    server.start()

    def convert(doc):
        calls.put(lambda: rate_in(rates_file))
        return {"a": answers.get()}

    try:
        with pytest.raises(ConfigurationError, match="cannot be tracked"):
            MapBuilder.from_function(convert, *stores, untracked=["calls", "answers"]).run()
    finally:
        calls.put(None)
        server.join()
    assert stores[1].count() == 0


def test_the_applications_own_threads_may_read_during_a_run(stores, rates_file):
    running, has_read = threading.Event(), threading.Event()

    def application():
        running.wait()
        rate_in(rates_file)
        has_read.set()

    def convert(doc):
        running.set()
        return {"a": has_read.wait(30)}

    (thread := threading.Thread(target=application)).start()
    report = MapBuilder.from_function(convert, *stores, untracked=["running", "has_read"]).run()
    thread.join()
    assert (report.built, stores[1].distinct("a")) == (3, [True])
