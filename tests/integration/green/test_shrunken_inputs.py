"""A run does not blank its results when what it looks up, groups or joins has mostly gone."""

import logging

import pytest
from bson import DBRef, ObjectId

from prefect_builders import ConfigurationError, Lookup, MapBuilder, ProjectionBuilder
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.engine.steps.process import process
from tests.support.shop import Sum


def view(order, customer):
    return {"buyer": customer and customer["name"]}


def shop(store, customers=500, **settings):
    orders, people, views = (store(name, key="k") for name in ("orders", "customers", "views"))
    orders.update([{"k": k, "customer": k % customers} for k in range(500)])
    people.update([{"k": k, "name": f"name {k}"} for k in range(customers)])
    lookups = {"customer": Lookup(people, on="customer")}
    return MapBuilder.from_function(view, orders, views, lookups=lookups, **settings), people


@pytest.mark.parametrize("count", [500, 5])
def test_an_emptied_lookup_stops_the_run(store, count):
    builder, customers = shop(store, count)
    builder.run()
    customers.remove_docs({})
    assert any("has lost" in note for note in builder.plan().notes)
    for options in ({}, {"limit": 200}, {"full": True}):
        with pytest.raises(ConfigurationError, match=f"has lost {count} of its {count} documents"):
            builder.run(**options)
    assert builder.target.count({"buyer": None}) == 0
    assert builder.run(allow_deletes=True).built == 500
    assert builder.run().ok


def test_a_lookup_may_lose_as_much_as_max_delete_allows(store):
    builder, customers = shop(store)
    builder.run()
    customers.remove_docs({"k": {"$lt": 250}})
    assert builder.run().built == 250
    customers.remove_docs({"k": {"$lt": 490}})
    builder.max_delete = 1
    assert builder.run().built == 240


def test_a_lookup_that_has_grown_is_held_to_its_new_size(sqlite):
    builder, customers = shop(sqlite)
    builder.run()
    customers.update([{"k": k, "name": "new"} for k in range(500, 2_000)])
    builder.run()
    customers.remove_docs({"k": {"$gte": 400}})
    with pytest.raises(ConfigurationError, match="has lost 1,600 of its 2,000"):
        builder.run()


def test_a_lookup_that_is_emptied_during_the_run_blanks_nothing(store):
    builder, customers = shop(store)
    builder.run()
    plan = prechunk(builder, Options(full=True, chunks=1, workers=1, retries=0))
    customers.remove_docs({})
    assert "has lost 500 of its 500" in process(builder, plan.run, 1).summary()
    assert builder.target.count({"buyer": None}) == 0


@pytest.mark.parametrize("loss", ["deleted", "edited out of the query", "orphaned"])
def test_a_lookup_that_loses_most_of_its_documents_during_the_run_blanks_nothing(mongo, loss):
    builder, customers = shop(mongo)
    if loss == "edited out of the query":
        builder.lookups["customer"] = Lookup(customers, on="customer", query={"closed": None})
    if loss == "orphaned":
        copies = mongo("copies", key="k")
        copying = MapBuilder.from_function(dict, customers, copies, delete_orphans=False)
        copying.run()
        lookups = {"customer": Lookup(copies, on="customer")}
        builder = MapBuilder.from_function(view, builder.source, builder.target, lookups=lookups)
    builder.run()
    plan = prechunk(builder, Options(full=True, chunks=1, workers=1, retries=0))
    if loss == "edited out of the query":
        customers.update([{"k": k, "closed": True} for k in range(100, 500)])
    else:
        customers.remove_docs({"k": {"$gte": 100}})
    if loss == "orphaned":
        copying.run(allow_deletes=True)
    assert "has lost 400 of its 500" in process(builder, plan.run, 1).summary()
    assert builder.target.count({"buyer": None}) == 0


def test_a_source_that_is_one_percent_restored_stops_a_group(store):
    source, target = store("source", key="k"), store("target", key="g")
    source.update([{"k": k, "a": 1, "g": k % 10} for k in range(2_000)])
    Sum(source, target).run()
    source.remove_docs({"k": {"$gte": 20}})
    with pytest.raises(ConfigurationError, match="has lost 1,980 of its 2,000"):
        Sum(source, target).run()
    assert target.distinct("sum") == [200]


def test_an_emptied_source_of_a_join_stops_it(store):
    names, prices, target = (store(name, key="k") for name in ("names", "prices", "joined"))
    names.update([{"k": k, "name": "x"} for k in range(200)])
    prices.update([{"k": k, "price": 1} for k in range(200)])
    ProjectionBuilder([names, prices], target).run()
    prices.remove_docs({})
    with pytest.raises(ConfigurationError, match="prices has lost 200 of its 200"):
        ProjectionBuilder([names, prices], target).run()
    assert target.count({"price": 1}) == 200


@pytest.mark.parametrize(
    ("as_reference", "words"),
    [(str, "is text, and"), (lambda id: DBRef("customers", id), 'on="customer.\\$id"')],
)
def test_references_of_another_type_stop_the_run(store, as_reference, words):
    orders, views = store("orders", key="k"), store("views", key="k")
    customers, id = store("customers", key="_id"), ObjectId()
    customers.update({"_id": id, "name": "Ann"})
    orders.update([{"k": 0, "customer": None}, {"k": 1, "customer": as_reference(id)}])
    lookups = {"customer": Lookup(customers, on="customer")}
    builder = MapBuilder.from_function(view, orders, views, lookups=lookups)
    for action in (builder.plan, builder.run):
        with pytest.raises(ConfigurationError, match=words) as refusal:
            action()
        assert "is an ObjectId" in str(refusal.value)
    assert views.count() == 0


def test_a_stand_in_for_no_reference_is_not_the_wrong_type(store):
    builder, _ = shop(store, 5)
    builder.source.update({"k": 0, "customer": "guest"})
    assert builder.run().ok
    builder.source.update({"k": 1, "customer": "guest"})
    assert builder.run().built == 1


def test_a_projected_field_that_no_document_has_is_pointed_out(store, caplog):
    builder, customers = shop(store, 5, projection=["cutsomer"])
    builder.lookups["customer"] = Lookup(customers, on="customer", projection=["name", "emial"])
    with caplog.at_level(logging.WARNING):
        builder.run()
    assert "has 'emial', which the projection of the look-up 'customer' names" in caplog.text
    assert "has 'cutsomer', which the projection names" in caplog.text
