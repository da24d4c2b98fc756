"""An item whose function returns `SKIP` has no document, and is otherwise like any other."""

import json
from datetime import timedelta

import pytest

from prefect_builders import (
    SKIP,
    ConfigurationError,
    FlatMapBuilder,
    GroupBuilder,
    Lookup,
    MapBuilder,
)
from prefect_builders.checks import not_null
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.inspection.explain import explain
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import SQLiteStore
from tests.support.command import command


def if_active(order, customer):
    return {"total": 10 // order["n"]} if customer["active"] else SKIP


def each_if_active(orders, customer):
    return list(map(if_active, orders, customer))


class Shop:
    """Orders 0 to 3 are by customers 0 and 1 in turn. Only customer 0 is active."""

    def __init__(self, make, **options):
        self.orders, self.customers, self.views = (
            make(name, key="k") for name in ("orders", "customers", "views")
        )
        self.orders.connect()
        self.customers.connect()
        self.orders.update([{"k": k, "by": k % 2, "n": 1} for k in range(4)])
        self.activate(0, True)
        self.activate(1, False)
        self.options = {"lookups": {"customer": Lookup(self.customers, on="by")}, **options}
        self.builder = MapBuilder.from_function(if_active, self.orders, self.views, **self.options)

    def activate(self, customer, active):
        self.customers.update({"k": customer, "active": active})

    def keys(self):
        return sorted(self.views.distinct("k"))


def goes_both_ways(shop, from_feeds):
    def run():
        plan = shop.builder.plan()
        assert plan.method.startswith("read the change feeds") or not from_feeds, plan.method
        report = shop.builder.run()
        assert report.ok
        assert report.built == plan.to_build
        return report.built, shop.keys()

    assert shop.builder.run().built == 4
    assert run() == (0, [0, 2])
    shop.activate(1, True)
    assert run() == (2, [0, 1, 2, 3])
    shop.activate(0, False)
    assert run() == (2, [1, 3])
    shop.orders.delete([0])
    assert run() == (0, [1, 3])
    assert run() == (0, [1, 3])
    assert shop.builder.plan().unchanged == 3


def test_documents_come_and_go_and_a_skipped_item_is_not_built_again(any_store):
    goes_both_ways(Shop(any_store), from_feeds=False)


@pytest.mark.parametrize("kind", ["sqlite", "replicated"])
def test_skipping_keeps_runs_on_the_feeds(request, kind):
    goes_both_ways(Shop(request.getfixturevalue(kind)), from_feeds=True)


@pytest.mark.parametrize("kind", ["sqlite", "replicated"])
@pytest.mark.parametrize("checks", [[], [not_null("total")]], ids=["unchecked", "checked"])
def test_an_item_without_a_document_is_not_reported_as_deleted(request, kind, checks):
    shop = Shop(request.getfixturevalue(kind), checks=checks)
    shop.builder.run()
    shop.orders.delete([0, 1, 3])
    report = shop.builder.run()
    assert (report.deleted, report.moved, report.forgotten, report.orphans) == (1, 1, 2, 0)
    plan = shop.builder.plan()
    assert plan.method.startswith("read the change feeds")
    assert (plan.unchanged, shop.builder.run().forgotten) == (1, 0)


def test_a_batch_can_skip_and_the_cache_remembers_it(store):
    shop = Shop(store, cache_on=["n"])
    builder = MapBuilder.from_batch_function(
        each_if_active, shop.orders, shop.views, **shop.options
    )
    assert run_locally(builder, Options(workers=1)).ok
    assert shop.keys() == [0, 2]
    shop.orders.update([{"k": 0, "by": 1, "n": 1}, {"k": 1, "by": 0, "n": 1}])
    report = builder.run()
    assert (report.calls, report.saved, shop.keys()) == (0, 2, [1, 2])


def test_a_skipped_item_that_fails_stays_without_a_document(store):
    shop = Shop(store)
    shop.builder.run()
    shop.activate(1, True)
    shop.orders.update({"k": 1, "by": 1, "n": 0})
    assert (shop.builder.run().failed, shop.keys()) == (1, [0, 2, 3])
    shop.activate(1, False)
    assert (shop.builder.run().ok, shop.keys()) == (True, [0, 2])


def test_a_kill_between_the_placeholder_and_the_deletion_is_mended(store):
    shop = Shop(store)
    shop.builder.run()
    document = shop.views.query_one({"k": 0})
    shop.activate(0, False)
    shop.builder.run()
    shop.activate(0, True)
    shop.views.update(document)
    shop.builder.run()
    shop.activate(0, False)
    shop.builder.run()
    assert shop.keys() == []
    shop.views.update(document)
    assert (shop.builder.run().built, shop.keys()) == (1, [])


def test_someone_elses_document_under_a_skipped_key_is_not_deleted(store):
    shop = Shop(store)
    shop.builder.run()
    shop.views.update({"k": 1, "total": "by hand"})
    with pytest.raises(ConfigurationError, match="--take-over"):
        shop.builder.run()
    assert shop.keys() == [0, 1, 2]
    assert (shop.builder.run(take_over=True).ok, shop.keys()) == (True, [0, 2])


def test_placeholders_that_were_dropped_are_made_again(replicated):
    shop = Shop(replicated)
    shop.builder.run()
    replicated("views._skipped")._collection.drop()
    shop.activate(1, True)
    assert (shop.builder.run().built, shop.keys()) == (2, [0, 1, 2, 3])


@pytest.mark.parametrize("delete_orphans", [None, False, True])
def test_a_skipped_item_leaves_no_orphan(store, delete_orphans):
    shop = Shop(store, delete_orphans=delete_orphans)
    shop.builder.run()
    shop.orders.delete([1])
    report = shop.builder.run()
    assert (report.orphans, report.moved, store("views._skipped").count()) == (0, 0, 1)


def test_a_skipped_item_expires(store):
    def at_once_if_skipped(order, result):
        return order["at"] if result is SKIP else None

    shop = Shop(store, expires=at_once_if_skipped)
    past = shop.orders.query_one()["_id"].generation_time - timedelta(days=1)
    shop.orders.update([order | {"at": past} for order in shop.orders.query()])
    assert [shop.builder.run().built for _ in range(2)] == [4, 2]


def test_verify_and_explain_know_of_skipped_items(store):
    shop = Shop(store)
    shop.builder.run()
    audit = verify(shop.builder)
    assert (audit.compared, audit.differing) == (4, 0)
    [found] = explain({"views": shop.builder}, [1])
    assert (found.state, found.target) == ("up to date", [])
    assert "it has no document, as the function gave it none" in found.reasons
    shop.activate(0, False)
    shop.activate(1, True)
    assert verify(shop.builder).differing == 4
    [found] = explain({"views": shop.builder}, [1])
    assert found.reasons[0] == "the look-up 'customer' has another answer"


def test_groups_flat_maps_and_reducers_can_skip(store):
    def if_several(orders):
        return {"orders": len(orders)} if len(orders) > 1 else SKIP

    source = store("source", key="k")
    source.update([{"k": k, "g": g} for k, g in enumerate("aab")])
    groups, flat, counts = (store(name, key="id") for name in ("groups", "flat", "counts"))
    builders = [
        GroupBuilder.from_function(if_several, source, groups, ["g"]),
        FlatMapBuilder.from_function(lambda doc: [{}] if doc["g"] == "b" else SKIP, source, flat),
        MapReduceBuilder(source, counts, [lambda d: [(d["g"], 1)]], lambda _, n: if_several(n)),
    ]
    assert all(builder.run().ok for builder in builders)
    assert (groups.distinct("g"), flat.count(), counts.distinct("id")) == (["a"], 1, ["a"])
    source.update({"k": 0, "g": "b"})
    assert all(builder.run().ok for builder in builders)
    assert (groups.distinct("g"), flat.count(), counts.distinct("id")) == (["b"], 2, ["b"])
    assert [builder.run().built for builder in builders] == [0, 0, 0]


def test_maggmas_loop_and_own_methods_can_skip(store):
    class Careful(MapBuilder):
        def unary_function(self, order, customer):
            return if_active(order, customer)

        def process_item(self, item):
            return super().process_item(item)

        def update_targets(self, items):
            assert all(items)
            super().update_targets(items)

    shop = Shop(store)
    builder = Careful(shop.orders, shop.views, **shop.options)
    assert [builder.run().built, builder.run().built, shop.keys()] == [4, 0, [0, 2]]

    shop.activate(0, False)
    results = [builder.process_item(item) for item in builder.get_items()]
    assert results == [SKIP, SKIP]
    MapBuilder.update_targets(builder, results)
    assert shop.keys() == []


def test_the_command_finds_a_target_with_skipped_items_fresh(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from prefect_builders import SKIP, MapBuilder\n"
        "from prefect_builders.stores import SQLiteStore\n"
        "source, target = (SQLiteStore('test.db', name, key='k') for name in ('source', 'odd'))\n"
        "odd = lambda doc: doc if doc['k'] % 2 else SKIP\n"
        "__builder__ = MapBuilder.from_function(odd, source, target)"
    )
    source = SQLiteStore(tmp_path / "test.db", "source", key="k")
    source.update([{"k": k} for k in range(4)])
    source.close()
    run = json.loads(
        command("step", "prechunk", "odd.py", "--json", "--chunks", 1, cwd=tmp_path).stdout
    )["run"]
    command(
        "step", "process", "odd.py", "--run", run, "--chunk", 1, cwd=tmp_path
    ).check_returncode()
    command("step", "finalize", "odd.py", "--run", run, cwd=tmp_path).check_returncode()
    status = command("status", "odd.py", cwd=tmp_path)
    assert status.returncode == 0
    assert "fresh" in status.stdout
