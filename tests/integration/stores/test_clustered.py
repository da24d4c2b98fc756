"""Clustered collections, where MongoDB answers `$in` on `_id` by reading all that lies between."""

from contextlib import contextmanager
from datetime import datetime

import pytest
from bson import ObjectId

from prefect_builders import CopyBuilder, limits

CLUSTERED = {"clusteredIndex": {"key": {"_id": 1}, "unique": True}}


def clustered(store, documents=(), **options):
    database = store._collection.database
    database.create_collection(store.collection_name, **CLUSTERED, **options)
    if documents:
        store._collection.insert_many(documents)
    return store


@contextmanager
def examined(store):
    """Gives a list that afterwards holds how many documents each operation has examined."""
    counts = []
    store._collection.database.command("profile", 2)
    yield counts
    database = store._collection.database  # A run closes the store's earlier client.
    database.command("profile", 0)
    operations = database.system.profile.find({"ns": store._collection.full_name})
    counts += [operation.get("docsExamined", 0) for operation in operations]


@pytest.mark.parametrize("query", [None, {"n": {"$gte": 0}}, {"_id": {"$gte": 0}}])
def test_a_rerun_examines_what_changed(replicated, sqlite, query):
    documents = [{"_id": n, "n": n, "last_updated": 1} for n in range(1000)]
    source = clustered(replicated("source", key="_id"), documents)
    builder = CopyBuilder(source, sqlite("copy", key="_id"), query=query)
    builder.run()
    for edited in (1, 997):
        source._collection.update_one({"_id": edited}, {"$set": {"n": 5000}})
    with examined(source) as counts:
        assert builder.run().built == 2
    assert 0 < sum(counts) < 50
    assert builder.target.distinct("_id", {"n": 5000}) == [1, 997]


def test_deleting_examines_what_is_deleted(mongo):
    store = clustered(mongo("items", key="_id"), [{"_id": n} for n in range(1000)])
    with examined(store) as counts:
        store.delete([1, 997])
    assert 0 < sum(counts) < 10
    assert store.count() == 998


@pytest.mark.parametrize("at_once", [1, 3, 1000])
def test_any_ids_are_found_once_and_the_query_holds(mongo, monkeypatch, at_once):
    monkeypatch.setattr(limits, "CLUSTERED_SEEKS", at_once)
    ids = [None, 1, 2.5, "a", "A", ObjectId(), datetime(2024, 1, 1), {"a": 1}, b"x", True]
    documents = [{"_id": id_, "n": n} for n, id_ in enumerate(ids)]
    store = clustered(mongo("items", key="_id"), documents)
    asked = [*ids, 1.0, "absent"]
    assert sorted(doc["n"] for doc in store.by_id(asked)) == list(range(len(ids)))
    odd = {"$or": [{"n": {"$mod": [2, 1]}}, {"n": -1}]}
    assert sorted(doc["n"] for doc, _ in store.fetch(asked, odd)) == [1, 3, 5, 7, 9]


def test_ids_that_a_collation_holds_equal_find_their_document_once(mongo, monkeypatch):
    monkeypatch.setattr(limits, "CLUSTERED_SEEKS", 1)
    caseless = {"locale": "en", "strength": 2}
    store = clustered(mongo("items", key="_id"), [{"_id": "a"}], collation=caseless)
    assert [doc for doc, _ in store.fetch(["a", "A"])] == [{"_id": "a"}]
