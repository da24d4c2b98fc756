"""A user's own mypy accepts what the docs show, and refuses misspelt keywords."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import Any

from prefect_builders import CopyBuilder, FlatMapBuilder, GroupBuilder, Lookup, MapBuilder
from prefect_builders import ProjectionBuilder
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore

Document = dict[str, Any]
a, b = MemoryStore("a"), MemoryStore("b")


class View(MapBuilder):
    def unary_function(self, order: Document, customer: Document | None) -> Document:
        return {"buyer": customer, "others": self.source.count()}


class Slow(MapBuilder):
    async def unary_function(self, order: Document) -> Document:
        return order


class Batched(MapBuilder):
    def batch_function(self, orders: list[Document], customer: list[Any]) -> list[Document]:
        return orders


class Total(GroupBuilder):
    def unary_function(self, orders: list[Document]) -> Document:
        return {"orders": len(orders)}


View(a, b, lookups={"customer": Lookup(a, on="id")}, delete_orphans=True).run(full=True)
Total(a, b, ["town"], concurrency=2, name="total").plan(limit=3)
GroupBuilder.from_function(len, a, b, ["town"], query={"paid": True})
FlatMapBuilder.from_batch_function(list, a, b, batch_size=5, cache_on=["text"])
View(a, b, delete_orphan=True)  # wrong
View(a, b, max_delete="half")  # wrong
View(a, b).run(ful=True)  # wrong
View(a, b).plan(ful=True)  # wrong
CopyBuilder(a, b, nme="copy")  # wrong
Total(a, b, ["town"], delete_orphan=True)  # wrong
MapBuilder.from_function(dict, a, b, delete_orphan=True)  # wrong
GroupBuilder.from_function(len, a, b, ["town"], batch_size=5)  # wrong
ProjectionBuilder([a], b, query={})  # wrong
MapReduceBuilder(a, b, [], max, concurrency=2)  # wrong
"""


def test_mypy_refuses_the_wrong_lines_and_no_others(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    root = Path(__file__).parents[2]  # so that the cache of `make lint` is used
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True
    )
    refused = set(map(int, re.findall(r"program\.py:(\d+): error", checked.stdout)))
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert refused == {number for number, line in lines if line.endswith("# wrong")}, checked.stdout
