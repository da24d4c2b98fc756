"""Small builders and data that many tests share."""

import os
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

from prefect_builders import Builder, GroupBuilder, MapBuilder, grouper

DAY = timedelta(days=1)
THEN = datetime(2020, 1, 1)
BOOKKEEPING = {"_id", "_build", "_bt", "_process_time"}


def docs(count=6):
    return [{"k": k, "a": k + 1, "g": k % 2, "last_updated": THEN} for k in range(count)]


def edit(store, key, **changes):
    doc = store.query_one({store.key: key})
    store.update({**doc, "last_updated": THEN + DAY, **changes})


def column(store, field, by=None):
    return {doc[by or store.key]: doc.get(field) for doc in store.query()}


def contents(store):
    """The documents without what differs from one build to the next."""
    found = store.query(sort={store.key: 1})
    return [{name: v for name, v in doc.items() if name not in BOOKKEEPING} for doc in found]


class Calls:
    """A count of events that is kept in a file, so that any process can add to it."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, event):
        """Note an event, and return how often it has happened now."""
        with self.path.open("a") as file:
            file.write(f"{event}\t{os.getpid()}\n")
        return self.counts()[str(event)]

    def _lines(self):
        return [line.split("\t") for line in self.path.read_text().splitlines() if "\t" in line]

    def counts(self):
        return Counter(event for event, _ in self._lines())

    def pids(self):
        return {int(pid) for _, pid in self._lines()}

    def take(self):
        counts = self.counts()
        self.path.write_text("")
        return counts


class Multiply(MapBuilder):
    def __init__(self, source, target, multiplier: int = 2, **kwargs):
        self.multiplier = multiplier
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"a": item["a"] * self.multiplier + 0, "g": item.get("g")}


class Sum(GroupBuilder):
    def __init__(self, source, target, by=("g",), **kwargs):
        super().__init__(source, target, grouping_properties=by, **kwargs)

    def unary_function(self, items):
        return {"sum": sum(item["a"] for item in items)}


class Double(Builder):
    """Hand-written, with no prechunk. `hook` is called at each step, to count or to fail."""

    def __init__(self, source, target, query=None, hook=None, **kwargs):
        self.source, self.target, self.query, self.hook = source, target, query, hook
        super().__init__(source, target, **kwargs)

    def note(self, step, value):
        if self.hook:
            self.hook(step, value)

    def get_items(self):
        return self.source.query(self.query, sort={"k": 1})

    def process_item(self, item):
        self.note("process", item["k"])
        return {"k": item["k"], "a": item["a"] * 2}

    def update_targets(self, items):
        self.note("write", items)
        self.target.update(items)

    def finalize(self):
        self.note("finalize", None)
        super().finalize()


class ChunkedDouble(Double):
    def prechunk(self, number_splits):
        keys = self.source.distinct("k")
        for some in grouper(keys, -(-len(keys) // number_splits)):
            yield {"query": {"k": {"$in": some}}}
