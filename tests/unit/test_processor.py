"""An item gets the same document or failure, however the function is called."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

import bson
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_builders import MapBuilder
from prefect_builders.incremental import marks
from prefect_builders.stores import MemoryStore
from tests.support.shop import THEN


@dataclass
class Fields:
    a: int


class Direct(MapBuilder):
    def __init__(self, source, target, results, **options):
        self.results = results
        super().__init__(source, target, **options)

    def unary_function(self, item):
        result = self.results[item["n"]]
        item.clear()
        if result == "raise":
            raise ValueError("no price")
        return result


class OwnProcessItem(Direct):
    def process_item(self, item):
        return super().process_item(item)


class Async(Direct):
    async def unary_function(self, item):
        return super().unary_function(item)


class Batched(MapBuilder):
    def __init__(self, source, target, results):
        self.results = results
        super().__init__(source, target, batch_size=4)

    def batch_function(self, items):
        results = [self.results[item.pop("n")] for item in items]
        return [ValueError("no price") if result == "raise" else result for result in results]


OTHER_WAYS = [
    OwnProcessItem,
    Async,
    Batched,
    partial(Direct, concurrency=2),
    partial(OwnProcessItem, concurrency=2),
]


NAMES = ["a", "k", "id", "at", "last_updated", "state", "$a", "_id", "_bt", "_build", 1]
VALUES = st.sampled_from([1, "$", None, THEN, {1, 2}, {"_build": {"_bt": THEN}}, 2**70])
RESULTS = st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3) | st.sampled_from(
    [None, "raise", Fields(1), [1]]
)
KEYS = [1, "one", bson.ObjectId("0" * 24), 2.5, bson.Int64(3), {"x": 1}]
DATES = [THEN, "2024-01-01", datetime(2024, 1, 1, microsecond=1500), None]


def built_by(kind, source, fields, results):
    target = MemoryStore(key=fields[0], last_updated_field=fields[1])
    builder = kind(source, target, results)
    builder.run()
    for document in target.query(sort={fields[0]: 1}):
        assert marks.is_as_written(document)
        mark = document["_build"]
        differing = {"_bt", "_process_time", "_build"} | ({"_id"} - {fields[0]})
        content = [(name, name in differing or value) for name, value in document.items()]
        yield content, list(mark), [mark.get(name) for name in ("rev", "read", "out", "error")]


@settings(max_examples=15)
@given(
    st.lists(RESULTS, min_size=len(KEYS), max_size=len(KEYS)),
    st.lists(st.sampled_from(DATES), min_size=len(KEYS), max_size=len(KEYS)),
    st.sampled_from([("k", "last_updated"), ("id", "at"), ("_id", "last_updated")]),
)
def test_every_way_of_calling_stores_the_same(results, dates, fields):
    source = MemoryStore(key="k")
    source.update([{"k": k, "n": n, "last_updated": dates[n]} for n, k in enumerate(KEYS)])
    direct = list(built_by(Direct, source, fields, results))
    assert len(direct) == len(KEYS)
    for kind in OTHER_WAYS:
        assert list(built_by(kind, source, fields, results)) == direct, kind
