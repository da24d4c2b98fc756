"""One builder of each template over the shop's documents, so that a test can cover all five."""

import os

from prefect_builders import FlatMapBuilder, GroupBuilder, MapBuilder, ProjectionBuilder
from prefect_builders.mapreduce import MapReduceBuilder

KINDS = ["map", "group", "flat map", "join", "map-reduce"]


def value(doc):
    """The document's `a`, unless the variable BROKEN lists its key."""
    variable = "broken".upper()  # with a computed name it is unseen, as a service is
    if str(doc["k"]) in os.environ.get(variable, "").split():
        raise ConnectionError("the service is down")
    return doc["a"]


class Map(MapBuilder):
    def __init__(self, source, target, factor=1, **kwargs):
        self.factor = factor
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"a": value(item) * self.factor, "g": item["g"]}


class Group(GroupBuilder):
    def __init__(self, source, target, factor=1, by="a", **kwargs):
        self.factor = factor
        super().__init__(source, target, [by], **kwargs)

    def unary_function(self, items):
        return {"total": sum(map(value, items)) * self.factor}


class Flat(FlatMapBuilder):
    def __init__(self, source, target, factor=1, **kwargs):
        self.factor = factor
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return [{"a": value(item) * self.factor}, {"a": 0}]


class Join(ProjectionBuilder):
    def __init__(self, source, target, factor=1, query=None, **kwargs):
        self.factor = factor
        keys = query and source.distinct("k", query)
        super().__init__([source], target, query_by_key=keys, **kwargs)

    def unary_function(self, item):
        return {"a": value(item[0]) * self.factor}


def by_key(source, target, factor=1, delete_orphans=False, **kwargs):
    def emit(doc):
        yield doc["k"], value(doc) * factor

    return MapReduceBuilder(source, target, [emit], lambda k, some: {"a": sum(some)}, **kwargs)


MAKERS = dict(zip(KINDS, [Map, Group, Flat, Join, by_key], strict=True))


def total(store):
    """The sum of the values that count downstream."""
    live = store.query({"_build.orphaned": None, "state": "successful"})
    return sum(doc.get("total", doc.get("a")) for doc in live)
