"""What look-ups store and read: `python -m benchmarks.lookup_costs`.

The figures are sizes and counts on a replica set, so they do not depend on the machine's load.
"""

import random
import tempfile
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime

import bson

from prefect_builders import FlatMapBuilder, Lookup, MapBuilder
from prefect_builders.stores import MongoStore
from tests.support.clusters import ReplicaSet

MATCHES = 5_000
SALES = 10_000


class Database:
    """A fresh database, with ways to fill it and to measure it."""

    def __init__(self, server, client):
        client.drop_database("costs")
        self.server = server
        self.raw = client["costs"]

    def store(self, name, documents=(), *indexes):
        if documents:
            self.raw[name].insert_many(documents)
            for index in (["k"], *indexes):
                self.raw[name].create_index(index)
        return MongoStore("costs", name, uri=self.server.uri, key="k")

    def kilobytes(self, name):
        """The size of a collection's documents, and of its indexes on disk."""
        self.raw.client.admin.command("fsync")
        stats = self.raw.command("collStats", name)
        return stats["size"] / 1e3, stats["totalIndexSize"] / 1e3

    def documents_read(self, builder):
        """Run the builder. Count the documents examined, by collection and by kind of command."""
        self.raw.create_collection("system.profile", capped=True, size=200_000_000)
        self.raw.command("profile", 2)
        assert builder.run().ok
        self.raw.command("profile", 0)
        counts = Counter()
        for entry in self.raw["system.profile"].find({"docsExamined": {"$gt": 0}}):
            command = entry.get("originatingCommand", entry["command"])
            counts[entry["ns"].removeprefix("costs."), "find" in command] += entry["docsExamined"]
        return counts


def statistics(product, reviews):
    stars = [review["stars"] for review in reviews]
    total = sum(stars)
    return {
        "n": len(stars),
        "sum": total,
        "min": min(stars),
        "max": max(stars),
        "mean": total / 5e3,
    }


def many_matches(database, items):
    products = database.store("products", [{"k": k, "sku": 0} for k in range(items)])
    rows = [{"k": k, "sku": 0, "stars": k % 5} for k in range(MATCHES)]
    lookups = {
        "reviews": Lookup(database.store("reviews", rows, ["sku"]), "sku", to="sku", many=True)
    }
    builder = MapBuilder.from_function(
        statistics, products, database.store("views"), lookups=lookups
    )
    assert builder.run().ok
    mark = len(bson.encode(database.raw.views.find_one()["_build"]))
    target, target_indexes = database.kilobytes("views")
    lists, list_indexes = database.kilobytes("views._links")
    print(
        f"{items} results from the same {MATCHES:,} matches: a mark of {mark:,} bytes; the target "
        f"has {target:,.1f} kB and {target_indexes:,.0f} kB of indexes, and its link lists "
        f"{lists:,.0f} kB and {list_indexes:,.0f} kB"
    )


def priced_lines(order, products):
    return [{"sku": product["k"], "price": product["price"]} for product in products]


def long_order(database, lines):
    orders = database.store("orders", [{"k": 0, "lines": [{"sku": n} for n in range(lines)]}])
    products = database.store("products", [{"k": n, "price": n} for n in range(lines)])
    lookups = {"products": Lookup(products, on="lines.sku", many=True)}
    target = database.store("lines")
    assert FlatMapBuilder.from_function(priced_lines, orders, target, lookups=lookups).run().ok
    sizes = [database.kilobytes(name) for name in ("lines", "lines._links")]
    documents, indexes = map(sum, zip(*sizes, strict=True))
    print(
        f"an order of {lines:,} lines in a flat map: {documents:,.0f} kB of documents and "
        f"{indexes:,.0f} kB of indexes, with its link lists"
    )


def with_rate(sale, rate):
    return {"rate": rate["k"]}


def fields(database, on, index, days, dated=False):
    """Each sale has one of the rates, of which 100 currencies have one for each day.

    Sales that are not `dated` have no `last_updated`, so the planner reads their content too.
    """
    rows = [{"k": k, "code": k % 100, "day": k // 100} for k in range(100 * days)]
    chosen = random.Random(0).sample(rows, SALES)
    date = {"last_updated": datetime(2024, 1, 1, tzinfo=UTC)} if dated else {}
    sales = database.store(
        "sales", [row | {"k": k, "id": row["k"]} | date for k, row in enumerate(chosen)]
    )
    rates = database.store("rates", [row | {"id": row["k"]} for row in rows], index)
    lookups = {"rate": Lookup(rates, on=on, to=on)}
    builder = MapBuilder.from_function(with_rate, sales, database.store("rated"), lookups=lookups)
    read = database.documents_read(builder)
    print(
        f"{SALES:,} {'dated' if dated else 'undated'} items "
        f"that look up {' and '.join(on)} in {len(rows):,} documents, with an "
        f"index on {' and '.join(index)}: {read['rates', True]:,} of those are read to answer, "
        f"and {read['rates', False]:,} to count them; {read.total():,} in all collections"
    )


@contextmanager
def databases():
    """Give a function that makes a fresh database."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ReplicaSet(folder) as server,
        server.client() as client,
    ):
        yield lambda: Database(server, client)


def main():
    with databases() as fresh:
        for days in (100, 500):
            fields(fresh(), ["id"], ["id"], days)
            fields(fresh(), ["code", "day"], ["code", "day"], days)
            fields(fresh(), ["code", "day"], ["code", "day"], days, dated=True)
            fields(fresh(), ["code", "day"], ["code"], days)
        for items in (1, 100):
            many_matches(fresh(), items)
        for lines in (1_000, 2_000):
            long_order(fresh(), lines)


if __name__ == "__main__":
    main()
