"""All that a function is given counts, with a change feed or without one."""

import logging

import bson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_builders import MapBuilder
from prefect_builders.engine.template import planning
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore
from prefect_builders.stores.documents import raw_fields
from tests.support.shop import THEN, Multiply, Sum, column, docs
from tests.support.templates import Group, total


def edit_quietly(store, key, **changes):
    store.update(store.query_one({"k": key}) | changes)


def test_an_edit_that_leaves_the_date_alone_is_built(make, pair):
    make(*pair).run()
    edit_quietly(pair[0], 2, a=103)
    assert make(*pair).run().ok
    assert total(pair[1]) == 121
    assert make(*pair).plan().to_build == 0


@pytest.mark.parametrize("settings", [{}, {"query": {"g": 0}}, {"projection": ["a"]}])
def test_only_the_edited_document_is_built(mongo, settings):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    Multiply(source, target, **settings).run()
    edit_quietly(source, 2, a=50)
    plan = Multiply(source, target, **settings).plan()
    assert plan.samples == {"changed": [2]}
    assert plan.method.startswith("scanned by content")


def test_the_user_can_vouch_for_the_dates(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    Multiply(source, target).run()
    edit_quietly(source, 2, a=50)
    plan = Multiply(source, target, compare_content=False).plan()
    assert (plan.to_build, plan.method[:23]) == (0, "scanned by last_updated")


def test_an_edit_of_a_json_file(tmp_path, sqlite):
    path, target = tmp_path / "source.jsonl", sqlite("target", key="k")
    for a in (1, 5):
        path.write_text(f'{{"k": 1, "a": {a}, "last_updated": "2020-01-01"}}')
        assert Multiply(JSONStore(path, key="k"), target).run().built == 1
    assert column(target, "a") == {1: 10}


def test_an_edit_behind_a_view(replicated, replica_set):
    orders, prices, target = (replicated(name, key="k") for name in ("orders", "prices", "target"))
    orders.update({"k": 1, "last_updated": THEN})
    prices.update({"k": 1, "a": 1})
    joined = {"from": "prices", "localField": "k", "foreignField": "k", "as": "price"}
    stages = [{"$lookup": joined}, {"$set": {"a": {"$sum": "$price.a"}}}]
    orders._collection.database.create_collection("view", viewOn="orders", pipeline=stages)
    with MongoStore(orders.database, "view", uri=replica_set.uri, key="k") as view:
        Multiply(view, target).run()
        edit_quietly(prices, 1, a=5)
        assert Multiply(view, target).run().built == 1
    assert column(target, "a") == {1: 10}


def test_a_slow_comparison_says_so(mongo, monkeypatch, caplog):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    monkeypatch.setattr(planning, "SLOW_COMPARISON_SECONDS", 0)
    with caplog.at_level(logging.WARNING):
        Multiply(source, target, compare_content=False).run()
        assert "slow to plan" not in caplog.text
        Multiply(source, target).run()
    assert "give compare_content=False" in caplog.text


class Ids(Group):
    def unary_function(self, items):
        return {"origin": items[0]["_id"]}


@pytest.mark.parametrize("projection", [None, ["a"]])
@pytest.mark.parametrize("grouped", [False, True])
def test_ids_follow_a_source_that_is_loaded_again(pair, grouped, projection):
    source, target = pair
    if grouped:
        builder = Ids(source, target, projection=projection)
    else:
        builder = MapBuilder.from_function(
            lambda doc: {"origin": doc["_id"]}, source, target, projection=projection
        )
    builder.run()
    source.remove_docs({})
    source.update(docs())
    assert builder.run().built == 6
    assert target.distinct("origin") == source.distinct("_id")


def test_a_store_in_memory_gives_a_key_the_same_id_each_time(sqlite):
    def run(documents):
        source = MemoryStore(key="k")
        source.update(documents)
        return Multiply(source, sqlite("target", key="k")).run().built

    assert [run(docs()), run(docs()[::-1])] == [6, 0]


def test_the_times_of_an_upstream_build_are_given_only_if_they_count(pair, store):
    def seen(doc):
        return {"seen": sorted({"_bt", "_process_time", "_build"} & set(doc))}

    Multiply(*pair).run()
    hidden = MapBuilder.from_function(seen, pair[1], store("hidden", key="k"))
    asked = MapBuilder.from_function(seen, pair[1], store("asked", key="k"), projection=["_bt"])
    hidden.run(), asked.run()
    assert (hidden.target.query_one()["seen"], asked.target.query_one()["seen"]) == ([], ["_bt"])
    pair[1].update([doc | {"_bt": THEN} for doc in pair[1].query()])
    assert (hidden.run().built, asked.run().built) == (0, 6)


def test_grouping_by_the_first_of_a_list_that_may_be_empty(store):
    source, target = store("source", key="k"), store("target", key="id")
    source.update([{"k": k, "a": 1} | ({"tags": []} if k % 2 else {}) for k in range(10)])
    source.update({"k": 10, "a": 1, "tags": ["x"]})
    Sum(source, target, by=["tags.0"]).run()
    edit_quietly(source, 0, a=2)
    Sum(source, target, by=["tags.0"]).run()
    assert target.distinct("sum") == [1, 11]


VALUES = st.recursive(
    st.sampled_from(
        [None, 1, 2**40, 1.5, True, "é", "k", b"\0", THEN, bson.ObjectId(), bson.Regex("a", "i")]
    )
    | st.sampled_from([bson.Timestamp(1, 2), bson.Decimal128("1.5"), bson.MinKey(), bson.MaxKey()])
    | st.sampled_from([bson.Code("f"), bson.Code("f", {"k": 1}), bson.Binary(b"ab", 2)]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from(["_id", "k", "kk", "a"]), VALUES), max_size=4))
def test_a_field_that_is_read_from_bytes_is_what_decoding_gives(documents):
    batch = b"".join(map(bson.encode, documents))
    for field in ("_id", "k"):
        found = raw_fields.raw_column(raw_fields.split(batch), field, bson.DEFAULT_CODEC_OPTIONS)
        assert found == [document.get(field) for document in bson.decode_all(batch)]
