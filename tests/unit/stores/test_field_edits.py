"""`edit_fields`: the conditional write by which fields are added to other people's documents."""

import pytest
from bson import Regex

from prefect_builders.stores.documents.field_edits import FieldEdit

ABSENT = object()
VALUES = [ABSENT, None, "a", "A", "$b", ["a"], [], [None], {"$gt": ""}, {"x": 1}, 1, True]


def with_value(key, value):
    return {"k": key, "other": 0} | ({} if value is ABSENT else {"a": value})


def test_an_edit_is_made_only_where_the_compared_fields_are_as_they_were_seen(any_store):
    store = any_store("items", key="k")
    pairs = [(before, after) for before in VALUES for after in VALUES]
    store.update([with_value(key, before) for key, (before, _) in enumerate(pairs)])
    edits = [FieldEdit(seen, ["k", "a"], {"b": "$a"}, []) for seen in store.query()]
    store.update([with_value(key, after) | {"other": 1} for key, (_, after) in enumerate(pairs)])

    assert store.edit_fields(edits) == (len(VALUES), {})
    edited = list(store.query({"b": "$a", "other": 1}))
    assert len(edited) == len(VALUES)
    assert all(pairs[each["k"]][0] is pairs[each["k"]][1] for each in edited)


def test_an_edit_removes_fields_and_inserts_nothing(any_store):
    store = any_store("items", key="k")
    store.update([{"k": key, "a": Regex("^x"), "b": 2} for key in (1, 2)])
    edits = [FieldEdit(seen, ["a"], {}, ["b"]) for seen in store.query()]
    store.remove_docs({"k": 2})
    assert store.edit_fields(edits) == (1, {})
    assert list(store.query({}, {"_id": 0, "a": 0})) == [{"k": 1}]


def test_a_refused_edit_leaves_the_others_made(any_store):
    store = any_store("items", key="k")
    store.update([{"k": key, "slug": key} for key in (1, 2, 3)])
    store.ensure_index("slug", unique=True)
    first, second, _ = store.query(sort={"k": 1})
    made, refused = store.edit_fields(
        [FieldEdit(first, [], {"slug": 3}, []), FieldEdit(second, [], {"slug": 4}, [])]
    )
    assert (made, list(refused)) == (1, [0])
    assert store.distinct("slug") == [1, 3, 4]


def test_a_value_that_fills_a_document_can_be_compared_and_replaced(mongo):
    store = mongo("items", key="_id")
    store.update([{"_id": 1}, {"_id": 2, "a": "x" * 16_000_000}, {"_id": 3}])
    edits = [
        FieldEdit(seen, ["a"], {"a": seen.get("a", "") + "y"}, [])
        for seen in store.query(sort={"_id": 1})
    ]
    assert store.edit_fields(edits) == (3, {})
    assert store.distinct("_id", {"a": {"$regex": "y$"}}) == [1, 2, 3]


@pytest.mark.parametrize("identifier", [1, "one"])
def test_a_change_of_case_is_a_change_under_a_collation(mongo, mongod, database, identifier):
    with mongod.client() as client:
        client[database].create_collection("items", collation={"locale": "en", "strength": 1})
    store = mongo("items", key="_id")
    seen = {"_id": identifier, "name": "tea"}
    store.update(seen | {"name": "Téa"})
    assert store.edit_fields([FieldEdit(seen, ["name"], {"slug": "tea"}, [])]).made == 0
    assert (
        store.edit_fields([FieldEdit(store.query_one(), ["name"], {"slug": "Téa"}, [])]).made == 1
    )
