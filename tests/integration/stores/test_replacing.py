"""Reading a target's documents in order to compare them, and replacing them cheaply."""

from prefect_builders.stores.documents.encoding import from_bson
from prefect_builders.stores.documents.values import equality_key


def test_encoded_documents_are_found_by_their_exact_keys(any_store):
    store = any_store("items", key="k")
    keys = [1, "1", 2.5, {"a": 1}]
    store.update([{"n": n, "k": key} for n, key in enumerate([*keys, "other"])])
    found = store.fetch_encoded([*keys, "absent"])
    assert [from_bson(found[equality_key(key)])["n"] for key in keys] == [0, 1, 2, 3]
    assert len(found) == len(keys)


def test_a_replacement_is_no_retryable_write(replicated, replica_set):
    store = replicated("items", key="k")
    store.update([{"k": k, "a": 0} for k in range(3)])
    store.put([store.encode({"k": k, "a": 1}) for k in range(3)])
    assert store.distinct("a") == [1]
    with replica_set.client() as client:
        updates = {"ns": store._collection.full_name, "op": "u"}
        entries = list(client.local["oplog.rs"].find(updates))
    assert ["txnNumber" in entry for entry in entries] == [False] * 3
