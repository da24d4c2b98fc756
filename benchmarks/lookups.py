"""Orders that look up their customers, beside `$lookup` with `$merge`, and maggma's `query_one`."""

import sys
from datetime import UTC, datetime
from itertools import count

from benchmarks.bench import THEN
from benchmarks.table import row
from tests.support.servers import BIN

ORDERS, ORDERS_EACH = 300_000, 15
SCRIPT = [sys.executable, "orders.py"]
FLOW = [BIN / "prefect-builders", "run", "orders.py"]


def lookups(bench, size):
    orders = _load(bench, size)
    ours, plain = bench.race("orders", bench.drop, ours=FLOW, plain=FLOW)
    maggma = bench.once(SCRIPT, "maggma", "orders")
    _check(bench, "ours", "maggma")
    note = f"{ours.seconds / plain.seconds:.2f}× the time without the look-up ({plain})"
    row(f"replica set: look-up, first build, {orders:,}", ours, maggma, note=note)
    _one_edit(bench, f"replica set: look-up, one customer edited, {orders:,}, `run()`")


def lookups_by_scan(bench, size):
    orders = _load(bench, size)
    bench.once(FLOW, "ours", "orders")
    _one_edit(bench, f"look-up, one customer edited, {orders:,}, `run()`")


def one_customer_for_all(bench, size):
    """Memory must stay flat when one looked-up document is in every item."""
    order, timings = {"customer_id": 0, "total": 1, "lines": [], "last_updated": THEN}, []
    for orders in (small := int(100_000 * size), int(1_000_000 * size)):
        bench.load(orders, lambda k, _: {"k": k, **order})
        bench.database.customers.insert_one({"k": 0, "name": "before", "country": "here"})
        bench.once(FLOW, "ours", "orders")
        bench.database.customers.update_one({"k": 0}, {"$set": {"name": "after"}})
        timings.append(bench.once(FLOW, "ours", "orders"))
        assert bench.database.ours.count_documents({"customer.name": "after"}) == orders
    note = f"{timings[1].megabytes / timings[0].megabytes:.2f}× the memory of {small:,}"
    row(f"replica set: look-up, the customer of all {orders:,} edited", timings[1], note=note)


def _one_edit(bench, workload):
    database, names = bench.database, (f"renamed {n}" for n in count())
    bench.once(SCRIPT, "merge", "orders")
    bench.once(SCRIPT, "ours", "orders")  # passes over what the others wrote to the oplog

    def edit(target):
        if target == "ours":
            database.customers.update_one({"k": 7}, {"$set": {"name": next(names)}})

    began = datetime.now(UTC)
    ours, merge = (each.of_run() for each in bench.race("orders", edit, ours=SCRIPT, merge=SCRIPT))
    _check(bench, "ours", "merge")
    built = database.ours.count_documents({"_bt": {"$gt": began}})
    note = f"{built} built; {merge.seconds / ours.seconds:.1f}× the speed of `$merge` ({merge})"
    row(workload, ours, note=note)


def _load(bench, size):
    customers = int(ORDERS * size) // ORDERS_EACH

    def order(k, count):
        lines = [{"sku": f"product {(k + n) % 997}", "count": n + 1} for n in range(3)]
        fields = {"customer_id": k % customers, "total": k % 500, "lines": lines}
        return {"k": k, **fields, "last_updated": THEN}

    bench.load(orders := customers * ORDERS_EACH, order)
    bench.database.customers.insert_many(
        {"k": k, "name": f"customer {k}", "country": f"country {k % 40}", "address": "x" * 100}
        for k in range(customers)
    )
    bench.database.customers.create_index("k")
    return orders


def _check(bench, *targets):
    names = {customer["k"]: customer["name"] for customer in bench.database.customers.find()}
    for target in targets:
        views = bench.database[target].find({}, ["k", "customer"])
        right = sum(view["customer"]["name"] == names[view["k"] % len(names)] for view in views)
        assert right == len(names) * ORDERS_EACH, f"{target} differs"
