"""A slug in each document. BENCH_TARGET names the contender, and its collection."""

from types import SimpleNamespace

from work import PORT, TARGET, timed_run


def slugify(product):
    return {"slug": product["name"].lower().replace(" ", "-")}


def ours():
    from prefect_builders import EnrichBuilder
    from prefect_builders.stores import MongoStore

    products = MongoStore("bench", TARGET, "127.0.0.1", PORT, key="_id")
    return EnrichBuilder.from_function(slugify, products, reads=["name"], writes=["slug"])


def by_hand():
    """Keeps a copy of the input in each document, so that the server can find the stale ones."""
    from pymongo import MongoClient, UpdateOne

    products = MongoClient("127.0.0.1", PORT).bench[TARGET]

    def run():
        batch = []
        for product in products.find({"$expr": {"$ne": ["$name", "$slug_of"]}}, ["name"]):
            fields = slugify(product) | {"slug_of": product["name"]}
            batch.append(UpdateOne(product, {"$set": fields}))  # only if the name is still that
            if len(batch) == 1000:
                products.bulk_write(batch, ordered=False)
                batch = []
        if batch:
            products.bulk_write(batch, ordered=False)

    return SimpleNamespace(run=run)


if __name__ == "__main__":
    timed_run(ours() if TARGET == "ours" else by_hand())
