"""What the engine asks of a store, on every back end and on a user's own subclass."""

import pickle
import re
import uuid
from datetime import datetime

import bson
import pytest

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores import MemoryStore, Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.encoding import MAX_BYTES, Refused, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import equality_keys, order_key

KEYS = [None, -1.5, 1, 2**40, "", "B", "a", {"$gt": 0}, {"a": 1}, b"x", uuid.UUID(int=1)]
KEYS += [bson.ObjectId(), True, datetime(2024, 1, 1)]


class Minimal(Store):
    """Only what maggma requires of a subclass."""

    name = "minimal"

    def __init__(self, label, **kwargs):
        self.label, self.inner = label, MemoryStore()
        super().__init__(**kwargs)

    def connect(self, force_reset=False):
        self.inner.connect()

    def close(self):
        self.inner.close()

    def count(self, criteria=None):
        return self.inner.count(criteria)

    def query(self, criteria=None, properties=None, sort=None, skip=0, limit=0):
        return self.inner.query(criteria, properties, sort, skip=skip, limit=limit)

    def update(self, docs, key=None):
        self.inner.update(docs, key or self.key)

    def remove_docs(self, criteria):
        self.inner.remove_docs(criteria)

    def ensure_index(self, key, unique=False):
        return self.inner.ensure_index(key, unique)


def put(store, docs, **options):
    store.put([store.encode(doc) for doc in docs], **options)


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


def check_keys_of_every_type(store, field):
    store.key = field
    keys = [key for key in KEYS if field != "_id" or key != {"$gt": 0}]
    docs = [{"a": {"b": key}} if "." in field else {field: key} for key in reversed(keys)]
    store.prepare([field, "n"])
    put(store, docs, new=True)
    put(store, [doc | {"n": 1} for doc in docs], new=True)
    put(store, [doc | {"n": 2} for doc in docs])
    found = [(order_key(get_path(doc, field)), doc["n"]) for doc in store.scan(field, ["n"])]
    assert found == [(order_key(key), 2) for key in keys]
    for key in keys:
        [(doc, data)] = store.fetch([key, key, "absent", re.compile(".*")])
        assert order_key(get_path(doc, field)) == order_key(key)
        assert data == to_bson(doc)
    store.delete([*keys[:-2], re.compile(".*")])
    assert store.count() == 2


@pytest.mark.parametrize("field", ["k", "a.b", "_id"])
def test_keys_of_every_type_are_data(store, field):
    check_keys_of_every_type(store, field)


def test_a_users_subclass_needs_only_the_public_methods():
    store = Minimal("one", key="k")
    check_keys_of_every_type(store, "k")
    assert (store.exists(), store.shared, store.networked) == (True, False, False)
    assert store.sibling("ledger", "id") is store.sibling("ledger", "id")
    assert store.identity != Minimal("one").identity
    twin = Minimal.from_dict(store.as_dict())
    assert (twin.label, twin.key) == ("one", "k")


def test_overridden_methods_are_not_bypassed(make):
    plain = make("items", key="k")

    class Stamping(type(plain)):
        def update(self, docs, key=None):
            super().update([doc | {"written": True} for doc in docs], key)

        def query(self, *args, **kwargs):
            return (doc | {"read": True} for doc in super().query(*args, **kwargs))

    plain.__class__ = Stamping
    put(plain, [{"k": 1}])
    assert [(doc["written"], doc["read"]) for doc, _ in plain.fetch([1])] == [(True, True)]
    assert [doc["read"] for doc in plain.scan("k", [])] == [True]


@pytest.mark.parametrize("indexed", [False, True])
def test_scan_orders_lists_as_whole_values(store, indexed):
    values = [3, "x", [], [1, 9], [2], [2, 0]]
    store.update([{"k": k, "g": g} for k, g in reversed(list(enumerate(values)))] + [{"k": -1}])
    if indexed:
        store.prepare(["g", "k"], unique=False)
    assert [doc["k"] for doc in store.scan("g", ["k"])] == [-1, 0, 1, 2, 3, 4, 5]
    assert [doc["k"] for doc in store.scan("g.0", ["k", "g"], {"k": {"$in": [3, 4]}})] == [3, 4]


def test_fetch_and_delete_match_whole_keys(store):
    docs = [{"n": 0, "k": 1}, {"n": 1, "k": 1.0}, {"n": 2, "k": [1, 2]}, {"n": 3}]
    store.update([doc | {"a": {"b": 1, "c": 2}} for doc in docs], key="n")
    assert sorted(doc["n"] for doc, _ in store.fetch([1, None])) == [0, 1]
    assert [doc["n"] for doc, _ in store.fetch([[1, 2]])] == [2]
    [(doc, _)] = store.fetch([1], {"n": 1, "k": {"$gt": 0}}, ["a", "a.b"])
    assert doc.keys() - {"_id"} == {"k", "a"}
    store.delete([1, None])
    assert sorted(store.distinct("n")) == [2, 3]
    store.delete([[1, 2]])
    assert store.distinct("n") == [3]


@pytest.mark.parametrize("new", [False, True])
def test_put_writes_the_rows_that_are_not_refused(store, new):
    store.prepare([])
    store.ensure_index("email", unique=True)
    put(store, [{"k": 0, "email": "a"}, {"k": 1, "email": "b"}])
    docs = [{"k": 1, "email": "c"}, {"k": 2, "email": "d"}, {"k": 3, "email": "a"}]
    with pytest.raises(Refused) as refusal:
        put(store, docs, new=new)
    assert list(pickle.loads(pickle.dumps(refusal.value)).reasons) == [2]
    assert sorted(store.distinct("email")) == ["a", "c", "d"]


def test_rewriting_keeps_each_id_and_reports_a_refusal(store):
    store.ensure_index("email", unique=True)
    put(store, [{"k": 0, "email": "a"}, {"k": 1, "email": "b"}])
    ids = {doc["k"]: doc.get("_id") for doc in store.query()}
    put(store, [{"k": 1, "email": "c"}, {"k": 0, "email": "d"}])
    with pytest.raises(Refused) as refusal:
        put(store, [{"k": 0, "email": "e"}, {"k": 1, "email": "e"}])
    assert list(refusal.value.reasons) == [1]
    found = {doc["k"]: (doc.get("_id"), doc["email"]) for doc in store.query()}
    assert found == {0: (ids[0], "e"), 1: (ids[1], "c")}


def test_the_deepest_document_is_stored(store):
    for new in (True, False):
        store.prepare([])
        put(store, [{"k": 1, **nested(180)}], new=new)
    assert pickle.loads(pickle.dumps(store)).count({"k": 1}) == 1


@pytest.mark.parametrize(
    ("doc", "reason"),
    [
        ({"k": 1, **nested(181)}, "nested more than 180"),
        ({"k": 1, "a": b"x" * (MAX_BYTES - 30)}, "limit is 16 MB"),
        ({"k": [1]}, "is a list"),
        ({"k": 1, "_id": [1]}, "_id is a list"),
        ({"k": 1, "_id": {"$a": 1}}, "_id has a field"),
    ],
)
def test_encode_refuses_what_mongodb_would(doc, reason):
    with pytest.raises(InvalidDocument, match=reason):
        MemoryStore(key="k").encode(doc)


def test_reading_creates_nothing(store, tmp_path):
    ledger = store.sibling("ledger", "id")
    for empty in (store, ledger):
        empty.connect_without_creating()
        empty.connect()
        empty.delete([1])
        assert [*empty.scan("k", []), *empty.fetch([1]), *empty.query({"k": 1})] == []
        assert empty.exists() == isinstance(store, MemoryStore)
    assert list(tmp_path.iterdir()) == []


def test_a_sibling_is_a_lasting_collection_of_its_own(store):
    store.sibling("ledger", "id").update({"id": 1})
    assert store.sibling("ledger", "id").count() == 1
    assert store.sibling("ledger", "id").identity != store.identity
    assert store.count() == 0


def test_pages_hold_every_document_once_and_stay_small(store):
    docs = [{"k": k, "text": "x" * (50_000 if k % 500 == 7 else k % 90)} for k in range(2_345)]
    put(store, docs, new=True)
    pages = list(store.fetch_pages([doc["k"] for doc in docs]))
    found = [pair for page in pages for pair in zip(*page, strict=True)]
    assert sorted(doc["k"] for doc, _ in found) == list(range(2_345))
    assert all(doc == bson.decode(data) for doc, data in found)
    assert max(sum(map(len, page.encoded[:-1])) for page in pages) < limits.DECODED_PAGE_BYTES


def test_key_lists_stay_far_below_the_limit_of_a_query():
    keys = [f"{n:1000}" for n in range(5000)]
    lists = list(key_lists(keys + keys))
    assert [key for some in lists for key in some] == keys
    assert max(len(to_bson({"": some})) for some in lists) < MAX_BYTES / 4


def test_equality_keys_are_equal_where_order_keys_are():
    numbers = [1, 1.0, True, bson.Int64(1), bson.Decimal128("1"), 0.1, bson.Decimal128("0.1")]
    values = [*numbers, "1", b"1", None, [1], {"a": 1}, float("nan"), bson.Decimal128("NaN")]
    keys = list(zip(equality_keys(values), map(order_key, values), strict=True))
    assert len({own for own, _ in keys}) == len({order for _, order in keys}) == len(set(keys))
    assert equality_keys([1, "1"]) == equality_keys([1.0, "1"])
