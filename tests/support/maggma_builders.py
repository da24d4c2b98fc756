"""Builders on real maggma, one for each habit that public builders have."""

import random

from maggma.builders import GroupBuilder, MapBuilder
from maggma.core import Builder
from maggma.utils import grouper


class Plain(Builder):
    """No prechunk, and no `kwargs` kept. Its constructor sets state and assigns a store's key."""

    def __init__(self, source, lookup, target, query=None, **kwargs):
        self.source, self.lookup, self.target, self.query = source, lookup, target, query
        self.target.key = "k"
        self.offset = 1
        super().__init__([source, lookup], [target], chunk_size=50)

    def get_items(self):
        return self.source.query(self.query)

    def process_item(self, item):
        return {"k": item["k"], "a": item["a"] + self.offset}

    def update_targets(self, items):
        self.target.update(items)

    def finalize(self):
        self.target.update({"k": "finalized", "times": self.target.count({"k": "finalized"}) + 1})
        super().finalize()


class Chunked(Plain):
    """Its prechunk yields ObjectIds in random order, in a query that replaces the user's."""

    def prechunk(self, number_splits):
        ids = self.source.distinct("_id")
        for some in grouper(random.sample(ids, len(ids)), -(-len(ids) // number_splits)):
            yield {"query": {"_id": {"$in": some}}}


class StateFromGetItems(Chunked):
    """It also has several sources, and queries one inside process_item."""

    def get_items(self):
        self.offset, self.stamp = 10, "set in get_items"
        yield from super().get_items()

    def process_item(self, item):
        return super().process_item(item) | self.lookup.query_one(
            {"k": item["g"]}, {"_id": 0, "n": 1}
        )

    def update_targets(self, items):
        super().update_targets([item | {"stamp": self.stamp} for item in items])


class StateThatMoves(Plain):
    """Its state changes from batch to batch, and each batch reads what the last one wrote."""

    def get_items(self):
        self.cursor = super().get_items()
        for item in self.cursor:
            self.offset = item["k"]
            yield item

    def process_item(self, item):
        return super().process_item(item) | {"before": self.target.count()}


class Accumulates(Chunked):
    """finalize needs what process_item gathered."""

    def get_items(self):
        self.seen = []
        return super().get_items()

    def process_item(self, item):
        self.seen.append(item["k"])
        return {"k": item["k"], "nth": len(self.seen)}

    def finalize(self):
        self.target.update({"k": "seen", "all": self.seen})
        super().finalize()


class RemovesThenWrites(Chunked):
    """Its process_item returns None, nested lists and generators."""

    def process_item(self, item):
        rows = [[{"k": f"{item['k']}-{n}", "of": item["k"]}] for n in range(2)]
        return [None, rows, (row for row in rows)][item["k"] % 3]

    def update_targets(self, items):
        rows = [row for item in items for part in item for row in part]
        self.target.remove_docs({"of": {"$in": [row["of"] for row in rows]}})
        self.target.update(rows)


class StrayChunkKey(Plain):
    def prechunk(self, number_splits):
        for number in range(number_splits):
            yield {"no_such_argument": number}


class Mapped(MapBuilder):
    def __init__(self, source, lookup, target, query=None):
        target.key = "k"
        super().__init__(source, target, query=query, timeout=5, store_process_time=False)

    def unary_function(self, item):
        return {"a": item["a"] * 2}


class Grouped(GroupBuilder):
    def __init__(self, source, lookup, target, query=None):
        super().__init__(source, target, ["g"], query=query, store_process_time=False)

    def prechunk(self, number_splits):
        return super().prechunk(number_splits)

    def unary_function(self, items):
        return {"sum": sum(item["a"] for item in items)}


ALL = [Plain, Chunked, StateFromGetItems, StateThatMoves, Accumulates, RemovesThenWrites]
ALL += [StrayChunkKey, Mapped, Grouped]
