"""Look-ups with `via`, `sort`, `limit`, `convert` and `required`."""

import json
from datetime import date, datetime

import pytest
from bson import ObjectId
from monty.json import MontyDecoder, MontyEncoder

from prefect_builders import ConfigurationError, CopyBuilder, Lookup, MapBuilder
from prefect_builders.stores import MemoryStore

IDS = [ObjectId(f"65a10000000000000000000{n}") for n in range(3)]


def filled(store, documents):
    store.connect()
    store.update(documents)
    return store


def column(builder, field):
    return [doc.get(field) for doc in builder.target.query(sort={"k": 1})]


def errors(report):
    return {failure.key: failure.error for failure in report.failures}


def names(order, **answers):
    return {name: [doc["name"] for doc in answer] for name, answer in answers.items()}


def test_via_follows_references_to_any_depth_and_through_lists(any_store):
    skus = [["pen"], ["pen", "tea"], ["ink"], []]
    orders = filled(
        any_store("orders", key="k"), [{"k": k, "skus": each} for k, each in enumerate(skus)]
    )
    products = filled(
        any_store("products", key="name"),
        [
            {"name": "pen", "in": "desk"},
            {"name": "ink", "in": "desk"},
            {"name": "tea", "in": "cup"},
        ],
    )
    places = filled(
        any_store("places", key="name"),
        [{"name": "desk", "in": "office"}, {"name": "cup", "in": "attic"}, {"name": "office"}],
    )
    lookups = {
        "a_rooms": Lookup(places, on="in", via="places", many=True),
        "places": Lookup(places, on="in", via="products", many=True, projection=["name"]),
        "products": Lookup(products, on="skus", many=True, projection=["name"]),
    }
    builder = MapBuilder.from_function(names, orders, any_store("views", key="k"), lookups=lookups)
    assert builder.run().built == 4
    assert column(builder, "places") == [["desk"], ["cup", "desk"], ["desk"], []]
    assert column(builder, "a_rooms") == [["office"], ["office"], ["office"], []]

    places.update({"name": "attic"})
    assert builder.plan().notes == ("the look-up 'a_rooms' has another answer for 1 item",)
    assert builder.run().built == 1
    products.update({"name": "ink", "in": "cup"})
    assert builder.run().built == 1
    places.delete(["desk"])
    assert builder.run().built == 2
    assert column(builder, "a_rooms") == [[], ["attic"], ["attic"], []]
    assert builder.process_item({"k": 9, "skus": ["tea"]})["a_rooms"] == ["attic"]


def test_via_can_start_from_an_id_that_the_answer_would_not_show():
    orders = filled(MemoryStore(key="k"), [{"k": 0, "sku": "pen"}])
    products = filled(MemoryStore(key="sku"), [{"_id": IDS[0], "sku": "pen"}])
    reviews = filled(MemoryStore(key="k"), [{"k": 5, "of": IDS[0]}])
    lookups = {
        "product": Lookup(products, on="sku"),
        "review": Lookup(reviews, on="_id", to="of", via="product", projection=["k"]),
    }
    builder = CopyBuilder(orders, MemoryStore(key="k"), lookups=lookups)
    builder.run()
    assert column(builder, "review") == [{"k": 5}]


def test_a_limit_keeps_the_first_of_the_sort_and_ignores_the_rest(any_store):
    customers = filled(any_store("customers", key="k"), [{"k": 0}, {"k": 1}])
    rows = [{"name": f"r{n}", "by": 0, "at": n // 2, "stars": 1} for n in range(8)]
    reviews = filled(any_store("reviews", key="name"), rows)
    declared = {"on": "k", "to": "by", "sort": {"at": -1}, "projection": ["stars"]}
    lookups = {
        "last": Lookup(reviews, **declared, many=True, limit=3),
        "latest": Lookup(reviews, **declared, limit=1),
    }
    builder = CopyBuilder(customers, any_store("views", key="k"), lookups=lookups)

    def last():
        return [review["name"] for review in column(builder, "last")[0]]

    builder.run()
    assert last() == ["r6", "r7", "r4"]
    assert column(builder, "latest") == [{"name": "r6", "stars": 1}, None]

    before = list(builder.target.query())
    reviews.update(rows[5] | {"stars": 5})
    reviews.delete(["r0"])
    assert builder.run().built == 0
    assert list(builder.target.query()) == before

    reviews.delete(["r7"])
    assert builder.run().built == 1
    assert last() == ["r6", "r4", "r5"]
    reviews.update(rows[1] | {"at": 9})
    assert builder.run().built == 1
    assert last() == ["r1", "r6", "r4"]


def test_a_sort_is_that_of_mongodb(mongo):
    values = [2, None, "a", [0, 9], 1.5, True, datetime(2020, 1, 1), {"a": 1}, []]
    rows = [{"name": n, "of": 0, "v": value} for n, value in enumerate(values)]
    others = filled(mongo("others", key="name"), [*rows, {"name": 99, "of": 0}])
    items = filled(mongo("items", key="k"), [{"k": 0}])
    for direction in (1, -1):
        lookups = {"found": Lookup(others, on="k", to="of", many=True, sort={"v": direction})}
        builder = MapBuilder.from_function(names, items, mongo("views", key="k"), lookups=lookups)
        builder.run()
        by_the_server = others.query(sort={"v": direction, "name": 1})
        assert column(builder, "found") == [[doc["name"] for doc in by_the_server]]


def test_references_are_converted_and_a_bad_one_fails_only_its_item(any_store):
    references = [str(IDS[0]), IDS[1], str(IDS[2]), None, "n/a"]
    orders = filled(
        any_store("orders", key="k"), [{"k": k, "by": by} for k, by in enumerate(references)]
    )
    customers = filled(any_store("customers", key="id"), [{"id": id} for id in IDS[:2]])
    lookups = {"customer": Lookup(customers, on="by", convert=ObjectId)}
    builder = CopyBuilder(orders, any_store("views", key="k"), lookups=lookups)
    [(key, error)] = errors(builder.run()).items()
    assert key == 4
    assert "the look-up 'customer' cannot convert the reference 'n/a' (InvalidId" in error
    assert column(builder, "customer")[:4] == [{"id": IDS[0]}, {"id": IDS[1]}, None, None]

    customers.update({"id": IDS[2]})
    orders.update({"k": 4})
    report = builder.run()
    assert (report.ok, report.built) == (True, 2)
    assert column(builder, "customer")[2] == {"id": IDS[2]}


def test_each_path_has_its_own_converter_and_none_matches_nothing():
    def day(text):
        return date.fromisoformat(text) if text else None

    sales = [{"k": 0, "in": "EUR", "on": "2024-01-02"}, {"k": 1, "in": "EUR", "on": ""}]
    rates = [{"k": n, "code": "EUR", "day": datetime(2024, 1, n)} for n in (1, 2)]
    lookup = Lookup(
        filled(MemoryStore(key="k"), rates),
        on=["in", "on"],
        to=["code", "day"],
        convert=[None, day],
        projection=["k"],
    )
    source = filled(MemoryStore(key="k"), sales)
    builder = CopyBuilder(source, MemoryStore(key="k"), lookups={"rate": lookup})
    assert builder.run().ok
    assert column(builder, "rate") == [{"k": 2}, None]


@pytest.mark.parametrize(
    ("convert", "message"), [(None, "is text.*Give convert=ObjectId"), (int, "converted to a num")]
)
def test_a_second_hop_of_the_wrong_type_is_refused(convert, message):
    orders = filled(MemoryStore(key="k"), [{"k": 0, "sku": 1}])
    products = filled(MemoryStore("products", key="k"), [{"k": 1, "in": "12"}])
    lookups = {
        "product": Lookup(products, on="sku"),
        "place": Lookup(
            filled(MemoryStore(key="k"), [{"k": IDS[0]}]), on="in", via="product", convert=convert
        ),
    }
    with pytest.raises(ConfigurationError, match=f"'in' in mem://products.*{message}"):
        CopyBuilder(orders, MemoryStore(key="k"), lookups=lookups).run()


def test_a_required_lookup_fails_the_item_until_each_reference_has_a_match(any_store):
    skus = [["pen"], ["pen", "ink", "tea"], []]
    orders = filled(
        any_store("orders", key="k"), [{"k": k, "skus": each} for k, each in enumerate(skus)]
    )
    products = filled(any_store("products", key="name"), [{"name": "pen"}])
    lookups = {"products": Lookup(products, on="skus", many=True, required=True)}
    views = any_store("views", key="k")
    builder = MapBuilder.from_function(names, orders, views, lookups=lookups, retry_failed=False)
    found = errors(builder.run())
    assert found.keys() == {1, 2}
    assert found[1].endswith(f"no document in {products.name} for skus = 'ink' (nor for 1 more).")
    assert found[2].endswith("is required, and the item has no reference in skus.")

    products.update([{"name": "ink"}, {"name": "tea"}])
    orders.delete([2])
    assert builder.run().ok
    products.delete(["tea"])
    assert errors(builder.run()).keys() == {1}
    assert column(builder, "products") == [["pen"], ["ink", "pen", "tea"]]


def test_each_option_counts_in_the_fingerprint():
    def digest(**options):
        lookups = {"a": Lookup(store, on="a"), "b": Lookup(store, on="b", many=True, **options)}
        return CopyBuilder(store, MemoryStore(), lookups=lookups).build_fingerprint().digest

    store = MemoryStore()
    options = [{}, {"via": "a"}, {"limit": 1}, {"limit": 2}, {"required": True}]
    options += [{"sort": sort} for sort in ({"x": 1}, {"x": 1, "y": 1}, {"y": 1, "x": 1})]
    options += [{"convert": each} for each in (int, ObjectId, lambda v: v + 1, lambda v: v + 2)]
    assert len({digest(**each) for each in options}) == len(options)


def test_a_spec_keeps_the_options(sqlite):
    options = {"via": "a", "sort": {"at": -1}, "limit": 1, "convert": ObjectId, "required": True}
    lookup = Lookup(sqlite("others"), on="x", **options)
    assert json.loads(json.dumps(lookup, cls=MontyEncoder), cls=MontyDecoder) == lookup


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"via": "c"}, "no look-up of that name. It has: a, b"),
        ({"via": "b"}, "circle: 'a' via 'b' via 'a'"),
        ({"via": True}, "name of another look-up"),
        ({"sort": "at", "many": True}, "must map each field to 1 or -1"),
        ({"sort": {"$at": 1}, "many": True}, "not a field name"),
        ({"sort": {"at": 1}}, "needs many=True"),
        ({"limit": 2}, "needs many=True"),
        ({"limit": 0, "many": True}, "whole number above 0"),
        ({"convert": "ObjectId"}, "must be a function"),
        ({"convert": int, "on": ["x", "y"], "to": ["x", "y"]}, "a function or None for each"),
    ],
)
def test_a_bad_option_is_refused(arguments, message):
    def builder():
        store = MemoryStore()
        lookups = {"a": Lookup(store, **{"on": "x"} | arguments), "b": Lookup(store, "x", via="a")}
        return CopyBuilder(MemoryStore(), MemoryStore(), lookups=lookups)

    with pytest.raises(ConfigurationError, match=message):
        builder()


def test_misspelled_paths_of_a_second_hop_and_of_a_sort_are_pointed_out():
    store = filled(MemoryStore("things", key="k"), [{"k": 0, "next": 0}])
    lookups = {
        "a": Lookup(store, on="k", sort={"dat": 1}, limit=1),
        "b": Lookup(store, on="nxt", via="a"),
    }
    source = filled(MemoryStore(key="k"), [{"k": 0}])
    sort, hop = CopyBuilder(source, MemoryStore(key="k"), lookups=lookups).plan().notes
    assert "has 'dat', which the sort of the look-up 'a' names" in sort
    assert "no document in mem://things has 'nxt'" in hop
