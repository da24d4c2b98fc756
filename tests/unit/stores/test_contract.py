"""maggma's interface, on every back end. Real mongod passing it makes it the reference."""

import copy
import pickle
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import bson
import numpy as np
import pydantic
import pytest
from monty.serialization import dumpfn, loadfn

from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores import Sort
from prefect_builders.stores.documents.encoding import Refused

DAY = datetime(2024, 1, 1)
NO_ID = {"_id": 0}
PETS = [
    {"k": 1, "kind": "cat", "age": 3, "home": {"city": "Oslo"}, "tags": ["a", "b"]},
    {"k": 2, "kind": "dog", "age": 1, "home": {"city": "Rome"}, "tags": ["b"]},
    {"k": 3, "kind": "cat", "age": 2, "home": None, "tags": []},
    {"k": 4, "age": True},
]


class Pet(pydantic.BaseModel):
    k: int
    age: int


class Adults:
    def __init__(self, strict):
        self.strict = strict

    def is_valid(self, doc):
        return doc["age"] > 1

    def validation_errors(self, doc):
        return ["too young"]


@pytest.fixture
def pets(store):
    store.update(PETS)
    return store


def keys(docs):
    return [doc["k"] for doc in docs]


def test_criteria(pets):
    for criteria, expected in [
        ({"age": 1}, [2]),
        ({"age": True}, [4]),
        ({"age": np.int64(3)}, [1]),
        ({"home.city": None}, [3, 4]),
        ({"tags": "b"}, [1, 2]),
        ({"k": {"$in": {1, 3.0}}, "age": {"$gt": 2}}, [1]),
        ({"$and": [{"k": {"$in": [1, 2]}}, {"k": 2}]}, [2]),
        ({"$or": [{"k": 1}, {"age": 1}]}, [1, 2]),
        ({"kind": re.compile("^C", re.I)}, [1, 3]),
        ({"kind": {"$regex": "^D", "$options": "i"}}, [2]),
        ({"$expr": {"$gt": ["$k", {"$add": [1, 2]}]}}, [4]),
    ]:
        assert sorted(keys(pets.query(criteria))) == expected, criteria
        assert pets.count(criteria) == len(expected)


def test_bad_arguments_are_configuration_errors(pets):
    for arguments in [
        {"criteria": {"k": {"$nope": 1}}},
        {"criteria": {"k": {"$in": 1}}},
        {"criteria": {"$or": []}},
        {"criteria": {"k": {"$regex": "("}}},
        {"criteria": {"k": object()}},
        {"criteria": "k"},
        {"properties": {"k": 1, "age": 0}},
        {"sort": {"k": 2}},
        {"skip": -1},
        {"hint": {"age": 1}},
    ]:
        with pytest.raises(StoreConfigurationError):
            list(pets.query(**arguments))
    with pytest.raises(StoreConfigurationError, match="needs criteria"):
        pets.remove_docs(None)
    assert pets.count() == 4


def test_properties_sort_skip_and_limit(pets):
    found = pets.query(
        {"kind": {"$exists": True}}, ["k"], {"age": Sort.Descending}, skip=1, limit=1
    )
    assert [doc.keys() - {"_id"} == {"k"} and doc["k"] for doc in found] == [3]
    assert keys(pets.query(sort={"kind": 1, "k": -1})) == [4, 3, 1, 2]
    assert pets.query_one({"k": 1}, {"home.city": 1, "_id": 0}) == {"home": {"city": "Oslo"}}
    assert pets.query_one({"k": 1}, ["home", "home.city"])["home"] == {"city": "Oslo"}
    assert pets.query_one({"k": 1}, {"tags": {"$slice": -1}})["tags"] == ["b"]
    assert pets.query_one({"k": 9}) is None


def test_distinct_and_groupby(pets):
    assert sorted(pets.distinct("tags")) == ["a", "b"]
    assert pets.distinct("home.city", {"kind": "dog"}, all_exist=True) == ["Rome"]
    with pytest.raises(StoreConfigurationError, match="1 documents lack 'kind'"):
        pets.distinct("kind", all_exist=True)
    groups = pets.groupby("kind", properties=["k"], sort={"age": 1})
    assert [(shared, keys(docs)) for shared, docs in groups] == [
        ({}, [4]),
        ({"kind": "cat"}, [3, 1]),
        ({"kind": "dog"}, [2]),
    ]
    groups = pets.groupby(["kind", "home.city"], None, {"kind": 0}, {"k": 1}, skip=1, limit=1)
    assert [shared for shared, _ in groups] == [{"kind": "dog", "home": {"city": "Rome"}}]


def test_update_replaces_and_leaves_its_input_alone(pets):
    before, doc = pets.query_one({"k": 1}).get("_id"), {"k": 1.0, "age": 9}
    pets.update(doc)
    assert doc == {"k": 1.0, "age": 9}
    assert list(pets.query({"k": 1}, NO_ID)) == [doc]
    assert pets.query_one({"k": 1}).get("_id") == before
    pets.update(iter([{"k": True}, {"k": 5, "n": 1}, {"k": 5, "n": 2}]))
    assert pets.count() == 6
    assert pets.query_one({"k": 5})["n"] == 2


def test_update_on_other_fields(pets):
    pets.update(
        [{"k": 7, "kind": "cat", "age": 3}, {"k": 8, "kind": "cat", "age": 8}], ["kind", "age"]
    )
    pets.update({"k": 9, "home": {"city": "Rome"}}, key="home.city")
    pets.update({"k": 10, "kind": None}, key="kind")
    assert sorted(keys(pets.query())) == [3, 4, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("doc", "reason"),
    [
        ({"id": 1}, r"no key field 'k' \(its fields: id\)"),
        ({"k": 1, "a": {"b": [object()]}}, "'a.b.0' holds a value of type object"),
        ({"k": 1, "$set": 1}, r"starts with \$"),
        (None, "must be a dict"),
    ],
)
def test_one_bad_document_stops_the_whole_update(store, doc, reason):
    with pytest.raises(InvalidDocument, match=f"document 2: .*{reason}"):
        store.update([{"k": 0}, doc])
    assert store.count() == 0


def test_bson_types_come_back(store):
    doc = {
        "k": uuid.uuid4(),
        "values": [bson.ObjectId(), DAY, b"\0", bson.Decimal128("1.10"), 2**40, 1.0, "é", None],
        "rare": [bson.Timestamp(1, 2), bson.Binary(b"a", 128), float("inf"), bson.Int64(1)],
        "old": datetime(1900, 1, 1),
    }
    store.update(doc)
    for reader in (store, pickle.loads(pickle.dumps(store))):
        found = reader.query_one({"k": doc["k"]}, NO_ID)
        assert found == doc
        assert type(found["rare"][3]) is bson.Int64
        assert type(found["values"][5]) is float


def test_dates_are_naive_utc_milliseconds(store):
    noon = datetime(2024, 1, 1, 12, 0, 0, 123456, timezone(timedelta(hours=2)))
    store.update({"k": 1, "at": noon})
    assert store.query_one({"at": noon.astimezone(UTC)})["at"] == datetime(
        2024, 1, 1, 10, 0, 0, 123000
    )


def test_remove_docs(pets):
    pets.remove_docs({"kind": "cat"})
    assert keys(pets.query({"k": {"$in": [1, 2, 3, 4]}})) == [2, 4]
    pets.remove_docs({})
    assert pets.count() == 0


def test_indexes(pets):
    assert pets.ensure_index("tags")
    assert not pets.ensure_index("kind", unique=True)
    assert pets.ensure_index("age")
    assert pets.ensure_index("age", unique=True)
    with pytest.raises(Refused, match="duplicate key") as refusal:
        pets.update([{"k": 5, "age": 5, "tags": ["b"]}, {"k": 6, "age": 1}])
    assert list(refusal.value.reasons) == [1]
    pets.update({"k": 1, "age": 3, "tags": ["c"]})
    assert sorted(keys(pets.query({"tags": "b"}, hint={"tags": 1}))) == [2, 5]


def test_an_id_cannot_change(store):
    store.update({"k": 1, "_id": "a"})
    with pytest.raises(Refused, match="immutable"):
        store.update({"k": 1, "_id": "b"})
    store.update({"k": 1, "n": 2})
    assert store.query_one() == {"_id": "a", "k": 1, "n": 2}


def test_last_updated_and_newer_in(make):
    old, new = make("old", key="k"), make("new", key="id", last_updated_field="meta.at")
    assert old.last_updated == datetime.min
    old.update([{"k": 1, "last_updated": DAY}, {"k": 2, "last_updated": DAY.replace(day=5)}])
    new.update(
        [{"id": k, "meta": {"at": DAY.replace(day=day)}} for k, day in enumerate([9, 3, 5, 1])]
    )
    assert old.last_updated == DAY.replace(day=5)
    assert old.newer_in(new) == [0]
    assert old.newer_in(new, {"id": 1}) == []
    assert sorted(old.newer_in(new, exhaustive=True)) == [0, 1, 3]
    old.last_updated_field = "modified"
    with pytest.raises(StoreConfigurationError, match="no document has the field 'modified'"):
        _ = old.last_updated


def test_times_as_text(make):
    text = make("text", key="k", last_updated_type="isoformat")
    text.update(
        [{"k": 1, "last_updated": "2019-9-3"}, {"k": 2, "last_updated": "2019-11-3T19:09:45"}]
    )
    assert text.last_updated == datetime(2019, 11, 3, 19, 9, 45)
    dates = make("dates", key="k")
    dates.update({"k": 1, "last_updated": datetime(2019, 10, 1)})
    assert dates.newer_in(text) == [2]


def test_validators(make, caplog):
    store = make("items", key="k", validator=Pet)
    store.update(Pet(k=1, age=2))
    with pytest.raises(InvalidDocument, match="not a valid Pet: age: Field required"):
        store.update({"k": 2})
    store.validator = Adults(strict=True)
    with pytest.raises(InvalidDocument, match="too young"):
        store.update(PETS[1:3])
    store.validator = Adults(strict=False)
    store.update(PETS[1:3])
    assert keys(store.query()) == [1, 3]
    assert "too young" in caplog.text


def test_a_closed_store_reconnects_with_its_data(pets):
    pets.close()
    pets.close()
    assert pets.count() == 4
    with pets as same:
        same.connect(force_reset=True)
        assert same.count() == 4


def test_copies_keep_the_data_and_what_was_assigned(pets):
    pets.key, pets.note = "age", "kept"
    for twin in (pickle.loads(pickle.dumps(pets)), copy.copy(pets), copy.deepcopy(pets)):
        assert (twin.key, twin.note, twin.count()) == ("age", "kept", 4)
        twin.close()
    assert copy.copy(pets) == pets


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_monty_round_trip(make, tmp_path, suffix):
    store = make("items", key="k", last_updated_type="isoformat")
    store.key = "assigned"
    dumpfn(store.as_dict() if suffix == "yaml" else store, tmp_path / f"spec.{suffix}")
    loaded = loadfn(tmp_path / f"spec.{suffix}")
    loaded = type(store).from_dict(loaded) if isinstance(loaded, dict) else loaded
    assert (type(loaded), loaded.key, loaded.name) == (type(store), "assigned", store.name)
    assert loaded.as_dict() == store.as_dict()


def test_threads_share_a_store(store):
    def work(k):
        store.update({"k": k})
        return store.count({"k": k})

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(20))) == [1] * 20


def test_writing_while_reading(store):
    store.update([{"k": k} for k in range(1200)])
    reader = store.query()
    seen = keys([next(reader)])
    store.update([{"k": k, "again": True} for k in range(1200)])
    assert seen + keys(reader) == list(range(1200))


def test_unknown_arguments_are_refused(make):
    with pytest.raises(TypeError, match="colour"):
        make("items", colour="red")
    with pytest.raises(StoreConfigurationError, match="validator must be"):
        make("items", validator=dict)
    with pytest.raises(StoreConfigurationError, match="last_updated_type"):
        make("items", last_updated_type="epoch")
