"""An enricher that adds a slug, beside a hand-written pymongo script. Each is one process."""

import sys
from itertools import count

from benchmarks.table import row

PRODUCTS = 30_000
SCRIPT = [sys.executable, "slugs.py"]


def enrich(bench, size):
    _compare(bench, int(PRODUCTS * size), "replica set: enrich")


def enrich_by_scan(bench, size):
    _compare(bench, int(PRODUCTS * size), "enrich")


def _compare(bench, products, label):
    database = bench.database
    numbers = count()

    def race(workload, before):
        ours, by_hand = bench.race("enrich", before, ours=SCRIPT, by_hand=SCRIPT)
        for target in ("ours", "by_hand"):
            _check(database[target], products)
        row(f"{label}, {workload}, {products:,}, `run()`", ours.of_run(), None, by_hand.of_run())

    def start_afresh(target):
        for name in database.list_collection_names():
            if name.partition(".")[0] == target:
                database.drop_collection(name)
        database.source.aggregate([{"$out": target}])

    def catch_up(target):
        """Have the enricher pass over the earlier writes in its feed, as the script needs not."""
        if target == "ours":
            bench.once(SCRIPT, target, "enrich")

    def edit(target):
        catch_up(target)
        renamed = {"$concat": [f"Edit {next(numbers)} of ", {"$toString": "$k"}]}
        database[target].update_many({"k": {"$mod": [100, 0]}}, [{"$set": {"name": renamed}}])

    bench.load(products)
    race("first build", start_afresh)
    after = bench.once(SCRIPT, "ours", "enrich").of_run()
    row(f"{label}, the run after that, {products:,}, `run()`", after)
    race("1% changed", edit)
    catch_up("ours")
    race("nothing changed", lambda target: None)


def _check(collection, products):
    found = collection.find({}, ["name", "slug"])
    right = sum(each.get("slug") == each["name"].lower().replace(" ", "-") for each in found)
    assert right == products, f"{collection.name} differs"
