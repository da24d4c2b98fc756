from datetime import datetime

import pytest

from prefect_builders import (
    ConfigurationError,
    CopyBuilder,
    FlatMapBuilder,
    GroupBuilder,
    Lookup,
    MapBuilder,
    ProjectionBuilder,
    limits,
)
from prefect_builders.builders import Reason
from prefect_builders.incremental.lookups.references import references_at
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore

THEN = datetime(2024, 1, 1)


def filled(store, documents):
    store.connect()
    store.update([{**document, "last_updated": THEN} for document in documents])
    return store


class Shop:
    """Orders 0 to 5 are by customers 0, 1 and 2 in turn, of whom the last is not there."""

    def __init__(self, make=MemoryStore):
        orders = [
            {"id": n, "customer_id": n % 3, "lines": [{"sku": s} for s in "bab"[: n % 4]]}
            for n in range(6)
        ]
        customers = [{"id": n, "name": name, "visits": 0} for n, name in enumerate(["Ada", "Bo"])]
        self.orders = filled(make("orders", key="id"), orders)
        self.customers = filled(make("customers", key="id"), customers)
        self.products = filled(make("products", key="sku"), [{"sku": s, "price": 1} for s in "ba"])
        self.refunds = filled(make("refunds", key="id"), [{"id": 7, "order_id": 1}])
        self.views = make("views", key="id")
        self.customer = {"customer": Lookup(self.customers, on="customer_id", projection=["name"])}
        self.lookups = self.customer | {
            "products": Lookup(self.products, on="lines.sku", many=True),
            "refunds": Lookup(self.refunds, on="id", to="order_id", many=True),
        }

    def column(self, field):
        return [doc.get(field) for doc in self.views.query(sort={"id": 1})]


class OrderView(MapBuilder):
    def unary_function(self, order, customer, products, refunds):
        return {
            "customer": customer and customer.pop("name"),
            "skus": "".join(product["sku"] for product in products),
            "refunds": [refund["id"] for refund in refunds],
        }


def named(order, customer):
    return {"customer": customer and customer["name"]}


def test_exactly_the_items_whose_answer_changed_are_rebuilt(any_store):
    shop = Shop(any_store)
    builder = OrderView(shop.orders, shop.views, lookups=shop.lookups)

    def rebuilt():
        plan = builder.plan()
        assert builder.run().built == plan.to_build
        return plan.samples.get(Reason.LOOKUP_CHANGED, [])

    assert builder.run().built == 6
    assert shop.column("customer") == ["Ada", "Bo", None] * 2
    assert shop.column("skus") == ["", "b", "ab", "ab", "", "b"]
    assert rebuilt() == []

    shop.customers.update({"id": 0, "name": "Ada", "visits": 1, "last_updated": datetime.max})
    assert rebuilt() == []
    shop.customers.update({"id": 0, "name": "Ava"})
    assert "the look-up 'customer' has another answer for 2 items" in builder.plan().notes
    assert rebuilt() == [0, 3]
    shop.customers.update({"id": 2, "name": "Cy"})
    assert rebuilt() == [2, 5]
    shop.customers.remove_docs({"id": 1})
    assert rebuilt() == [1, 4]
    assert shop.column("customer") == ["Ava", None, "Cy"] * 2

    shop.refunds.update([{"id": 7, "order_id": 2}, {"id": 3, "order_id": 2}])
    assert rebuilt() == [1, 2]
    assert shop.column("refunds") == [[], [], [3, 7], [], [], []]
    shop.products.remove_docs({"sku": "a"})
    assert rebuilt() == [2, 3]

    shop.customers.remove_docs({})  # loaded again, with new `_id`s
    shop.customers.update([{"id": 0, "name": "Ava"}, {"id": 2, "name": "Cy"}])
    assert rebuilt() == []
    shop.customers.remove_docs({"id": 2})
    assert rebuilt() == [2, 5]


@pytest.mark.parametrize(
    ("paths", "item", "expected"),
    [
        (["a"], {"a": None}, []),
        (["a"], {}, []),
        (["a"], {"a": [1, None, 1.0, True]}, [(1,), (True,)]),
        (["a.b"], {"a": [{"b": [1, 2]}, {"c": 3}, 4, {"b": 2}]}, [(1,), (2,)]),
        (["a.1.b"], {"a": [{"b": 1}, {"b": 2}]}, [(2,)]),
        (["a", "b"], {"a": 1, "b": None}, []),
        (["a", "b"], [{"a": 1, "b": 2}, {"a": 3, "b": 4}], [(1, 2), (3, 4)]),
        (
            ["l.a", "d", "l.b"],
            {"d": 0, "l": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]},
            [(1, 0, 2), (3, 0, 4)],
        ),
    ],
)
def test_references(paths, item, expected):
    assert list(references_at(paths)(item).values()) == expected


def test_values_are_equal_as_in_mongodb(any_store):
    values = [1, 1.0, True, "1", None, {"$gt": 0}, [2, 3], 3]
    items = filled(any_store("items", key="k"), [{"k": k, "v": v} for k, v in enumerate(values)])
    others = [1, None, {"x": 1}, [3, 2], "1"]
    found = filled(any_store("found", key="k"), [{"k": k, "v": v} for k, v in enumerate(others)])
    target = any_store("target", key="k")
    lookup = Lookup(found, on="v", to="v", many=True, projection=["k"], query={"k": {"$ne": 4}})
    assert CopyBuilder(items, target, lookups={"found": lookup}).run().ok
    answers = [[each["k"] for each in doc["found"]] for doc in target.query(sort={"k": 1})]
    assert answers == [[0], [0], [], [], [], [], [3], [3]]


def test_several_fields_match_together():
    pairs = [("EUR", 1), ("EUR", 2), ("GBP", 1), ("GBP", 2)]
    rates = MemoryStore()
    rates.update([{"c": c, "d": d, "rate": n} for n, (c, d) in enumerate(pairs)], key=["c", "d"])
    sales = [{"k": 0, "currency": "EUR", "day": 2}, {"k": 1, "currency": "GBP", "day": 1}]
    source, target = filled(MemoryStore(key="k"), sales), MemoryStore(key="k")
    lookup = Lookup(rates, on=["currency", "day"], to=["c", "d"], projection=["rate"])
    CopyBuilder(source, target, projection=["k"], lookups={"rate": lookup}).run()
    assert [doc["rate"] for doc in target.query(sort={"k": 1})] == [{"rate": 1}, {"rate": 2}]


def test_several_matches_fail_the_item_and_keep_its_document():
    shop = Shop()
    builder = MapBuilder.from_function(named, shop.orders, shop.views, lookups=shop.customer)
    builder.run()
    shop.customers.update({"id": 1, "name": "Twin"}, key="name")
    report = builder.run()
    assert (report.ok, report.failed) == (False, 2)
    assert "'customer' finds several documents in mem://customers for 1" in report.failures[0].error
    assert shop.column("customer") == ["Ada", "Bo", None] * 2
    shop.customers.remove_docs({"name": "Bo"})
    assert builder.run().ok
    assert shop.column("customer") == ["Ada", "Twin", None] * 2


def test_flat_maps_groups_and_map_reduce():
    class ByCustomer(GroupBuilder):
        def unary_function(self, orders, customer, products):
            return {"row": (customer and customer["name"], len(orders), len(products))}

    def lines(order, customer):
        return [{"row": customer["name"]}] * len(order["lines"]) if customer else []

    def by_name(order, customer):
        yield customer["name"] if customer else "nobody", 1

    shop = Shop()
    flat, groups, counts = (MemoryStore(key="key") for _ in range(3))
    both = shop.customer | {"products": shop.lookups["products"]}
    builders = [
        FlatMapBuilder.from_function(lines, shop.orders, flat, lookups=shop.customer),
        ByCustomer(shop.orders, groups, ["customer_id"], lookups=both),
        MapReduceBuilder(
            shop.orders, counts, [by_name], lambda _, ones: {"n": sum(ones)}, lookups=shop.customer
        ),
    ]
    assert all(builder.run().ok for builder in builders)
    shop.customers.update({"id": 2, "name": "Bo"})
    assert [builder.plan().to_build for builder in builders] == [2, 1, 2]
    assert all(builder.run().ok for builder in builders)
    assert sorted(doc["row"] for doc in flat.query()) == ["Ada"] * 3 + ["Bo"] * 4
    rows = [doc["row"] for doc in groups.query(sort={"customer_id": 1})]
    assert rows == [["Ada", 2, 2], ["Bo", 2, 1], ["Bo", 2, 2]]
    assert {doc["key"]: doc["n"] for doc in counts.query()} == {"Ada": 2, "Bo": 4}


def test_answers_pass_through_overridden_methods_and_workers():
    class Careful(OrderView):
        def get_items(self):
            return [dict(item) for item in super().get_items()]

        def process_item(self, item):
            return super().process_item({"id": item["id"]})

    shop = Shop()
    assert Careful(shop.orders, shop.views, lookups=shop.lookups, timeout=60).run().ok
    assert shop.column("customer") == ["Ada", "Bo", None] * 2


def test_process_item_can_be_called_by_hand():
    shop = Shop()
    builder = OrderView(shop.orders, shop.views, lookups=shop.lookups)
    assert builder.process_item({"id": 1, "customer_id": 0})["customer"] == "Ada"


class Counting(MemoryStore):
    """Counts the queries that fetch references, and not a run's glances at one document."""

    queries = 0

    def query(self, *args, **kwargs):
        if kwargs.get("limit") != 1:
            self.queries += 1
        return super().query(*args, **kwargs)


@pytest.mark.parametrize("room", [2**25, 5_000])
def test_documents_are_fetched_in_batches_that_fit(room, monkeypatch):
    monkeypatch.setattr(limits, "LOOKUP_KEPT_BYTES", room)
    monkeypatch.setattr(limits, "BUNDLE_BYTES", room)
    orders = filled(MemoryStore(key="id"), [{"id": n, "customer_id": n % 50} for n in range(200)])
    customers = filled(Counting(key="id"), [{"id": n, "name": str(n)} for n in range(50)])
    views, lookups = MemoryStore(key="id"), {"customer": Lookup(customers, on="customer_id")}
    builder = MapBuilder.from_function(named, orders, views, lookups=lookups)
    assert builder.run(chunks=1).built == 200
    assert all(doc["customer"] == str(doc["id"] % 50) for doc in views.query())
    assert customers.queries < 5 if room > 5_000 else 20 < customers.queries < 100
    assert builder.run().built == 0


def test_the_declaration_counts_in_the_fingerprint_and_its_place_does_not():
    def digest(store, **changes):
        lookups = {"customer": Lookup(store, **{"on": "customer_id"} | changes)}
        builder = MapBuilder.from_function(named, shop.orders, shop.views, lookups=lookups)
        return builder.build_fingerprint().digest

    shop = Shop()
    assert digest(shop.customers) == digest(Shop().customers)
    changes = [{}, {"on": "id"}, {"to": "n"}, {"many": True}, {"projection": ["n"]}]
    assert digest(shop.customers, query={"n": 1}) == digest(shop.customers)
    assert len({digest(shop.customers, **each) for each in changes}) == len(changes)


def test_another_query_rebuilds_the_items_whose_answer_changed(any_store):
    def view(*names):
        lookup = Lookup(shop.customers, on="customer_id", query={"name": {"$in": list(names)}})
        return CopyBuilder(shop.orders, shop.views, lookups={"customer": lookup})

    shop = Shop(any_store)
    built = [view(*names).run().built for names in (["Ada"], ["Ada", "Cy"], ["Ada", "Bo"])]
    assert built == [6, 0, 2]
    filled(shop.customers, [{"id": 1, "name": "Di"}])
    assert view("Ada", "Bo").run().built == 2
    assert [found and found["name"] for found in shop.column("customer")] == ["Ada", None, None] * 2


def test_a_query_counts_in_the_fingerprint_if_the_code_reads_it():
    class Telling(MapBuilder):
        def unary_function(self, order, customer):
            return {"among": self.lookups["customer"].query["visits"]}

    shop = Shop()
    for visits in (1, 2):
        lookup = Lookup(shop.customers, on="customer_id", query={"visits": visits})
        Telling(shop.orders, shop.views, lookups={"customer": lookup}).run()
    assert shop.column("among") == [2] * 6


def test_flat_maps_that_differ_only_in_a_lookups_query_are_both_kept():
    def outputs(order, customer):
        return [{"to": customer["name"]}] if customer else []

    shop = Shop()
    for name in ("Ada", "Bo"):
        lookups = {"customer": Lookup(shop.customers, on="customer_id", query={"name": name})}
        FlatMapBuilder.from_function(
            outputs, shop.orders, shop.views, name=name, lookups=lookups, shares_target=True
        ).run()
    assert sorted(shop.column("to")) == ["Ada", "Ada", "Bo", "Bo"]


def test_another_key_on_the_store_changes_what_is_matched(sqlite):
    shop = Shop(sqlite)
    for key in ("id", "visits"):
        lookup = Lookup(sqlite("customers", key=key), on="customer_id", many=True)
        assert CopyBuilder(shop.orders, shop.views, lookups={"found": lookup}).run().ok
    assert list(map(len, shop.column("found"))) == [2, 0, 0] * 2


def test_a_spec_keeps_the_lookups(sqlite):
    shop = Shop(sqlite)
    builder = CopyBuilder(shop.orders, shop.views, lookups=shop.lookups)
    assert CopyBuilder.from_dict(builder.as_dict()).lookups == shop.lookups


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"store": "customers"}, "takes a store first"),
        ({"on": ["a", "b"]}, "one field in to= for each in on="),
        ({"on": []}, "on must be a field or a list"),
        ({"to": "$a"}, "not a field name"),
        ({"projection": "name"}, "must list the fields"),
        ({"query": "a > 1"}, "must be a dict"),
    ],
)
def test_a_bad_lookup_is_refused(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        Lookup(**{"store": MemoryStore(), "on": "a"} | arguments)


@pytest.mark.parametrize(("on", "to"), [("custmer_id", "id"), ("customer_id", "ident")])
def test_a_field_that_no_document_has_is_pointed_out(on, to, caplog):
    shop = Shop()
    lookups = shop.lookups | {"customer": Lookup(shop.customers, on=on, to=to)}
    builder = CopyBuilder(shop.orders, shop.views, lookups=lookups)
    [note] = [note for note in builder.plan().notes if "Check its spelling" in note]
    assert ("'custmer_id'" if to == "id" else "'ident'") in note
    assert builder.run().built == 6
    assert note in caplog.text


def test_mistakes_are_refused_before_anything_is_written(sqlite):
    shop = Shop(sqlite)
    for lookups, message in [
        ({"c": shop.customers}, "must be a dict of Lookups"),
        ({"a b": Lookup(shop.customers, on="a")}, "as a keyword"),
        ({"c": Lookup(sqlite("custmers"), on="a")}, "custmers, which does not exist"),
        ({"c": Lookup(sqlite("customers"), on="a")}, "the key 'task_id'.*no document has"),
        ({"c": Lookup(sqlite("views"), on="a")}, "reads the target"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            CopyBuilder(shop.orders, shop.views, lookups=lookups).run()
    with pytest.raises(ConfigurationError, match="takes no lookups"):
        ProjectionBuilder([shop.orders], shop.views, lookups=shop.customer)
    assert not shop.views.exists()


def test_a_change_feed_leads_from_a_customer_to_their_orders(sqlite):
    shop = Shop(sqlite)
    builder = MapBuilder.from_function(named, shop.orders, shop.views, lookups=shop.customer)
    builder.run()
    shop.customers.update({"id": 2, "name": "Cy"})
    assert builder.plan().method == "read the change feeds: 1 changed document"
    assert builder.run().built == 2


def test_a_customer_who_is_loaded_again_and_then_deleted_during_a_run_is_noticed(sqlite):
    class Meddling(MapBuilder):
        untracked = ("shop",)

        def ensure_indexes(self):  # which comes after the plan
            shop.customers.remove_docs({"name": "Ada", "again": True})

        def unary_function(self, order, customer):
            return named(order, customer)

    shop = Shop(sqlite)
    builder = Meddling(shop.orders, shop.views, lookups=shop.customer)
    builder.run()
    shop.customers.remove_docs({"id": 0})
    shop.customers.update([{"id": 0, "name": "Ada", "again": True}, {"id": 2, "name": "Cy"}])
    assert [builder.run().built, builder.run().built] == [2, 2]
    assert shop.column("customer") == [None, "Bo", "Cy"] * 2


def test_a_batch_gets_a_list_of_answers():
    class Batched(MapBuilder):
        def batch_function(self, orders, customer):
            return list(map(named, orders, customer))

    shop = Shop()
    assert Batched(shop.orders, shop.views, lookups=shop.customer, batch_size=4).run().ok
    assert shop.column("customer") == ["Ada", "Bo", None] * 2
