"""Orders with their customers. BENCH_TARGET names the contender."""

from types import SimpleNamespace

from work import PORT, TARGET, timed_run


def view(order, customer):
    return {"total": order["total"], "lines": order["lines"], "customer": customer}


def ours(with_lookup):
    from prefect_builders import Lookup, MapBuilder
    from prefect_builders.stores import MongoStore

    def plain(order):
        return view(order, {"k": order["customer_id"], "name": "nobody", "country": "none"})

    names = ("source", "customers", TARGET)
    orders, customers, views = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in names)
    if not with_lookup:
        return MapBuilder.from_function(plain, orders, views)
    lookup = Lookup(customers, on="customer_id", projection=["name", "country"])
    return MapBuilder.from_function(view, orders, views, lookups={"customer": lookup})


def with_maggma():
    from maggma.builders import MapBuilder
    from maggma.stores import MongoStore

    class OrderView(MapBuilder):
        def unary_function(self, order):
            fields = {"_id": 0, "k": 1, "name": 1, "country": 1}
            return view(order, customers.query_one({"k": order["customer_id"]}, fields))

    names = ("source", "customers", TARGET)
    orders, customers, views = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in names)
    customers.connect()
    return OrderView(orders, views)


def merge():
    """The refresh of an on-demand materialised view, which is all done by the server."""
    from pymongo import MongoClient

    customer = {field: {"$first": f"$found.{field}"} for field in ("k", "name", "country")}
    join = {"from": "customers", "localField": "customer_id", "foreignField": "k", "as": "found"}
    pipeline = [
        {"$lookup": join},
        {"$project": {"k": 1, "total": 1, "lines": 1, "customer": customer}},
        {"$merge": {"into": TARGET, "whenMatched": "replace"}},
    ]
    orders = MongoClient("127.0.0.1", PORT).bench.source
    return SimpleNamespace(run=lambda: orders.aggregate(pipeline))


if TARGET in ("ours", "plain"):
    __builder__ = ours(with_lookup=TARGET == "ours")
if __name__ == "__main__":
    timed_run({"maggma": with_maggma, "merge": merge}.get(TARGET, lambda: __builder__)())
