"""Builders agree with the server on what is equal, what matches and what differs."""

import json
import math
import uuid
from datetime import datetime

import bson
import pytest
from bson.raw_bson import RawBSONDocument

from prefect_builders import CopyBuilder, FlatMapBuilder, GroupBuilder
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores import JSONStore, MemoryStore
from prefect_builders.stores.documents.encoding import Refused

THEN, NOW = datetime(2024, 1, 1), datetime(2024, 1, 2)
CASELESS = {"locale": "en", "strength": 2}


class Twice(FlatMapBuilder):
    def unary_function(self, item):
        return [{"n": 1}, {"n": 2}]


class Count(GroupBuilder):
    def unary_function(self, items):
        return {"n": len(items)}


def create(store, **options):
    store._collection.database.create_collection(store.collection_name, **options)
    return store


def sizes(target):
    return sorted(doc["n"] for doc in target.query())


@pytest.mark.parametrize("as_view", [False, True])
def test_a_query_follows_the_collation_and_keys_do_not(mongo, as_view):
    base = mongo("base", key="k")
    if as_view:
        source = create(mongo("view", key="k"), viewOn="base", pipeline=[], collation=CASELESS)
    else:
        source = create(base, collation=CASELESS)
    lands = {"a": "de", "B": "DE", "A": "De", "b": "fr"}
    base.update([{"k": k, "land": land, "last_updated": THEN} for k, land in lands.items()])
    for number, query in enumerate([{"land": "de"}, {"land": {"$ne": "de"}}, {"k": "a"}, None]):
        target = create(mongo(f"target{number}", key="k"), collation=CASELESS)
        wanted = sorted(doc["k"] for doc in source.query(query))
        built = [CopyBuilder(source, target, query=query).run().built for _ in range(2)]
        assert built == [[3, 1, 2, 4][number], 0]
        assert sorted(doc["k"] for doc in target.query()) == wanted


def test_a_collated_target_is_never_read_whole_for_one_key(mongo):
    source, target = MemoryStore(key="k"), create(mongo("target", key="k"), collation=CASELESS)
    keys = [f"{letter}{n}" for letter in "aA" for n in range(100)]
    source.update([{"k": k, "last_updated": THEN} for k in keys])
    builder = Twice(source, target, delete_orphans=True)
    builder.run()
    source.update({"k": "a1", "last_updated": NOW})
    source.remove_docs({"k": "A2"})
    target._collection.database.command("profile", 2)
    assert builder.run().built == 1
    database = target._collection.database
    database.command("profile", 0)
    assert target.count() == 398
    sweeps = database.system.profile.find({"ns": target.name, "docsExamined": {"$gt": 50}})
    assert [op for op in sweeps if op["op"] != "query" or "$in" in str(op["command"])] == []


def test_a_collated_id_is_not_taken_for_another(mongo):
    store = create(mongo("items", key="_id"), collation=CASELESS)
    store.prepare(["_id"])
    store.put([store.encode({"_id": "a"})], new=True)
    with pytest.raises(Refused):
        store.put([store.encode({"_id": "A"})], new=True)
    store.delete(["A"])
    assert list(store.query()) == [{"_id": "a"}]


def test_a_uuid_in_a_query_follows_the_clients_representation(mongo):
    source = mongo("source", key="k", mongoclient_kwargs={"uuidRepresentation": "pythonLegacy"})
    source._collection.insert_one({"k": 1, "owner": uuid.UUID(int=1)})
    query = {"owner": uuid.UUID(int=1)}
    assert (
        CopyBuilder(source, MemoryStore(key="k"), query=query).run().built
        == source.count(query)
        == 1
    )


@pytest.mark.parametrize(
    "times",
    [
        (bson.Timestamp(1700000000, 1), bson.Timestamp(1700000000, 2)),
        ("2024-01-01T00:00:00.0001Z", "2024-01-01T00:00:00.0009Z"),
        ("2024-01-01T00:00:00.000000001", "2024-01-01T00:00:00.000000002"),
        (1700000000.0001, 1700000000.0009),
    ],
)
def test_a_revision_loses_no_precision(mongo, times):
    source, target, groups, earlier = (mongo(name, key="k") for name in "abcd")
    earlier.update({"k": 1, "last_updated": times[0]})
    for n, time in enumerate(times):
        source.update({"k": 1, "n": n, "last_updated": time})
        for builder in (CopyBuilder(source, target), Count(source, groups, ["k"])):
            assert [builder.run().built for _ in range(2)] == [1, 0]
    assert earlier.newer_in(source, exhaustive=True) == [1]


def test_nor_does_one_from_a_json_file(tmp_path):
    path, target = tmp_path / "source.jsonl", MemoryStore(key="k")
    builder = CopyBuilder(JSONStore(path, key="k"), target)
    for n in (1, 9):
        path.write_text(json.dumps({"k": 1, "n": n, "last_updated": f"2024-01-01T00:00:00.000{n}"}))
        assert [builder.run().built for _ in range(2)] == [1, 0]
    assert target.query_one()["n"] == 9


@pytest.mark.parametrize("dated", [True, False])
def test_bad_text_fails_only_its_own_document(mongo, dated):
    source = with_latin_1(mongo("source", key="k"), "city")
    source.last_updated_field = "last_updated" if dated else "none"
    copies, groups = mongo("copies", key="k"), mongo("groups", key="k")
    for builder, built in ((CopyBuilder(source, copies), 49), (Count(source, groups, ["city"]), 1)):
        report = builder.run()
        assert (report.built, report.failed) == (built, 1)
        assert "with k '7' holds text that is not valid UTF-8" in report.summary()
    with pytest.raises(InvalidDocument, match="unicode_decode_error_handler"):
        list(source.query())


def test_nan_is_one_key_and_one_group(any_store):
    source, copies, pairs, texts = (any_store(name, key="k") for name in "abcd")
    values = any_store("e", key="name")
    names = {math.nan: math.nan, 1: float("nan"), 2: bson.Decimal128("NaN"), 3: "x", 4: None}
    builders = [CopyBuilder(source, copies), Twice(source, pairs)]
    builders += [Count(source, texts, ["name"]), Count(source, values, ["name"])]
    for at in (THEN, NOW):
        source.update(
            [{"k": k, "name": name, "at": at, "last_updated": at} for k, name in names.items()]
        )
        assert [builder.run().built for builder in builders] == [5, 5, 3, 3]
    assert [builder.run().built for builder in builders] == [0] * 4
    assert (copies.count(), pairs.count()) == (5, 10)
    assert sizes(texts) == sizes(values) == [1, 1, 3]


def test_two_documents_with_the_key_nan_share_it(mongo):
    source = mongo("source", key="k")
    source._collection.insert_many({"k": k, "last_updated": THEN} for k in (math.nan, math.nan, 1))
    report = CopyBuilder(source, MemoryStore(key="k")).run()
    assert (report.built, report.failed) == (1, 1)
    assert "several documents" in report.summary()


def test_a_path_leads_into_a_dbref(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="group")
    owners = [bson.DBRef("users", k % 3) for k in range(5)]
    source.update(
        [{"k": k, "owner": o, "all": [o], "last_updated": THEN} for k, o in enumerate(owners)]
    )
    for criteria in ({"owner.$id": 1}, {"all.$id": 1}, {"all": {"$elemMatch": {"$id": 1}}}):
        assert source.count(criteria) == 2
    assert source.distinct("owner.$ref") == ["users"]
    assert source.query_one({"k": 1}, ["owner.$id"])["owner"] == {"$id": 1}
    builder = Count(source, target, ["owner.$id"], projection=["k"])
    assert [builder.run().built for _ in range(2)] == [3, 0]
    assert sizes(target) == [1, 2, 2]


def with_latin_1(store, field):
    docs = [{"k": f"{k}", "city": "Bonn", "last_updated": THEN} for k in range(50)]
    docs[7][field] = "K?ln"
    encoded = (bson.encode(doc).replace(b"K?ln", b"K\xf6ln") for doc in docs)
    store._collection.insert_many(map(RawBSONDocument, encoded))
    return store


def test_the_clients_handler_for_bad_text_is_honoured(mongo):
    options = {"unicode_decode_error_handler": "ignore"}
    source, target = mongo("source", key="k", mongoclient_kwargs=options), mongo("target", key="k")
    assert CopyBuilder(with_latin_1(source, "city"), target).run().built == 50
    assert target.distinct("city") == ["Bonn", "Kln"]


def test_a_key_with_bad_text_is_named(mongo):
    with pytest.raises(InvalidDocument, match=r"the key 'K.ln' is not valid UTF-8"):
        CopyBuilder(with_latin_1(mongo("source", key="k"), "k"), MemoryStore(key="k")).run()


def test_legacy_uuids_pass_through_json_files(mongo, tmp_path):
    ids = [bson.Binary(bytes(16), 3), uuid.UUID(int=0)]
    source, back = mongo("source", key="k"), mongo("back", key="k")
    source.update([{"k": k, "last_updated": THEN} for k in ids])
    files = (JSONStore(tmp_path / "copy.json", read_only=False, key="k") for _ in range(2))
    assert [CopyBuilder(source, file).run().built for file in files] == [2, 0]
    CopyBuilder(JSONStore(tmp_path / "copy.json", key="k"), back).run()
    assert [doc["k"] for doc in back.query(sort={"k": 1})] == ids
