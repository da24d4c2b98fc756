"""A light map, and a group of its results. Both pass on the time at which a document was edited."""

import os

from prefect_builders import GroupBuilder, MapBuilder
from prefect_builders.stores import MongoStore


def store(name, key):
    return MongoStore("bench", name, "127.0.0.1", int(os.environ["BENCH_PORT"]), key=key)


class Double(MapBuilder):
    def unary_function(self, doc):
        return {"a": 2 * doc["a"], "g": doc["g"], "rows": doc["rows"], "edited": doc.get("edited")}


class Total(GroupBuilder):
    def unary_function(self, docs):
        edits = [doc["edited"] for doc in docs if doc["edited"]]
        return {"a": sum(doc["a"] for doc in docs), "edits": edits}


double = Double(store("source", "k"), store("ours", "k"))
__builders__ = [double, Total(store("ours", "k"), store("totals", "g"), ["g"])]
