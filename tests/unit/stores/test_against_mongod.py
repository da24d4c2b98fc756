"""Random documents and queries, on which a local store must agree with real mongod."""

import random
from datetime import datetime
from uuid import UUID

import bson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import order_key

SCALARS = [None, True, False, 0, 1, 1.0, -3, 2.5, bson.Int64(2), bson.Decimal128("2.50")]
SCALARS += [float("nan"), float("inf"), "", "a", "B", "é", b"a", UUID(int=1), datetime(2024, 1, 1)]
SCALARS += [bson.ObjectId(b"0" * 12), bson.Timestamp(1, 1)]
PATHS = ["a", "b", "a.a", "a.b", "a.b.a"]


def value(rng, depth=2):
    roll = rng.random() if depth else 0
    if roll < 0.45:
        return rng.choice(SCALARS[: rng.choice([6, len(SCALARS)])])
    if roll < 0.75:
        return {name: value(rng, depth - 1) for name in rng.sample("ab", rng.randint(0, 2))}
    return [value(rng, depth - 1) for _ in range(rng.randint(0, 3))]


def condition(rng, depth=1):
    def some():
        return [value(rng, 1) for _ in range(rng.randint(0, 3))]

    choices = [
        lambda: {rng.choice(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]): value(rng, 1)},
        lambda: {rng.choice(["$in", "$nin", "$all"]): some()},
        lambda: {"$exists": rng.random() < 0.5},
        lambda: {"$size": rng.randint(0, 2)},
        lambda: {"$type": rng.choice(["null", "number", "array", "object", "int", "bool", 2])},
        lambda: {"$regex": "^[a-b]", "$options": rng.choice(["", "i"])},
        lambda: {"$mod": [2, rng.choice([-1, 0, 1])]},
    ]
    if depth:
        choices += [
            lambda: {"$not": condition(rng, 0)},
            lambda: {"$elemMatch": condition(rng, 0)},
            lambda: {"$elemMatch": {rng.choice("ab"): condition(rng, 0)}},
            lambda: condition(rng, 0) | condition(rng, 0),
        ]
    return rng.choice(choices)()


def criteria(rng, depth=1):
    if depth and rng.random() < 0.2:
        return {rng.choice(["$and", "$or", "$nor"]): [criteria(rng, 0), criteria(rng, 0)]}
    path = rng.choice([*PATHS, "a.0", "a.1.b"])
    return {path: value(rng, 1) if rng.random() < 0.25 else condition(rng)}


@pytest.fixture
def stores(mongo):
    rng = random.Random(0)
    docs = [
        {"_id": n, **{f: value(rng, 3) for f in "ab" if rng.random() < 0.9}} for n in range(200)
    ]
    stores = [mongo("random", key="_id"), MemoryStore(key="_id"), MemoryStore(key="_id")]
    for path in [*PATHS, "a.0"]:
        stores[2].ensure_index(path)
    for store in stores:
        store.update(docs)
    return stores


def test_matching(stores):
    @settings(max_examples=400)
    @given(st.integers(0, 2**32))
    def agree(seed):
        query = criteria(random.Random(seed))
        expected, *others = ({doc["_id"] for doc in store.query(query)} for store in stores)
        for found in others:
            disputed = [stores[0].query_one({"_id": n}) for n in sorted(found ^ expected)[:3]]
            assert found == expected, f"{query} on {disputed}"

    agree()


@pytest.mark.parametrize("path", PATHS)
def test_sorting_projecting_and_distinct(stores, path):
    mongo, local, _ = stores
    for arguments in [
        {"sort": {path: 1, "_id": 1}},
        {"sort": {path: -1, "_id": 1}, "limit": 50},
        {"properties": [path]},
        {"properties": {path: 0}},
    ]:
        ours, theirs = (list(map(repr, store.query(**arguments))) for store in (local, mongo))
        assert ours == theirs, arguments
    assert set(map(order_key, local.distinct(path))) == set(map(order_key, mongo.distinct(path)))
    scans = [[order_key(get_path(doc, path)) for doc in store.scan(path, [])] for store in stores]
    assert scans[0] == scans[1] == sorted(order_key(get_path(doc, path)) for doc in mongo.query())


def test_order_key_is_mongodbs_order(mongo):
    values = [*SCALARS, bson.MinKey(), bson.MaxKey(), bson.Regex("a", "i"), bson.Regex("a")]
    values += [2**53 + 1, float(2**53), bson.Decimal128("0.1"), 0.1, bson.Decimal128("-Infinity")]
    values += ["\U0001f600", "\uffff", "a\0", b"", b"zz", bson.Binary(b"a", 5), bson.Code("f")]
    values += [datetime(1900, 1, 1), bson.DatetimeMS(2**60), {"b": 1}, {"a": "x"}, [[]], [None]]
    store = mongo("values", key="n")
    store.update([{"n": n, "v": {"whole": v}} for n, v in enumerate(values)])
    expected = [doc["n"] for doc in store.query(sort={"v": 1, "n": 1})]
    assert sorted(range(len(values)), key=lambda n: order_key(values[n])) == expected
