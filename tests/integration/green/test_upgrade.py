"""What the first release stored opens whole and builds on. That release itself writes the data."""

import json
import subprocess
import sys

import pytest

from tests.support.releases import unpacked
from tests.support.servers import ROOT

PROGRAM = """
import json, sys
from prefect_builders import *
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import *

kind, port, database, step, options = sys.argv[1:]

def store(name, key="k"):
    if kind == "mongo":
        return MongoStore(database, name, "127.0.0.1", int(port), key=key)
    if kind == "json":
        return JSONStore(f"{name}.jsonl", read_only=False, key=key)
    return SQLiteStore("shop.db", name, key=key)

class Sum(GroupBuilder):
    def unary_function(self, items):
        return {"a": sum(item["a"] for item in items)}

class Twice(FlatMapBuilder):
    def unary_function(self, item):
        return [{"a": item["a"] + 0}] * (item["k"] % 3)

def copy(doc):
    return {"a": doc["a"] + 0, "g": doc["g"]}

def emit(doc):
    yield doc["g"], doc["a"] + 0

source, dated = store("source"), {"last_updated": "2020-01-01"}
if step == "fill":
    source.update([{"k": k, "a": k + 1, "g": k % 2, **(dated if k else {})} for k in range(6)])
    source.update({"k": 6, "a": None, "g": 0, **dated})
if step == "edit":
    source.update({"k": 6, "a": 100, "g": 0, "last_updated": "2021-01-01"})
    source.remove_docs({"k": 1})

makers = {
    "copies": lambda t: MapBuilder.from_function(copy, source, t),
    "sums": lambda t: Sum(store("copies"), t, ["g"]),
    "joined": lambda t: ProjectionBuilder([store("copies")], t),
    "twice": lambda t: Twice(source, t, query={"k": {"$ne": 6}}),
    "reduced": lambda t: MapReduceBuilder(source, t, [emit], lambda g, some: {"a": sum(some)}),
    "shared 0": lambda t: CopyBuilder(source, t, query={"g": 0, "k": {"$lt": 6}}),
    "shared 1": lambda t: CopyBuilder(source, t, query={"g": 1}),
}
found = {}
for name, maker in makers.items():
    builder = maker(store(name.split()[0]))
    failed = [failure.key for failure in builder.failures()] if step != "fill" else []
    report = builder.run(max_failures=1, **json.loads(options))
    live = builder.target.query({"_build.orphaned": None, "state": "successful"})
    found[name] = [report.built + report.mapped, sum(doc["a"] for doc in live), failed]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpacked("0.1.0", tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("kind", ["sqlite", "json", "mongo"])
@pytest.mark.parametrize("keep", [False, True])
def test_it_builds_on(release, tmp_path, mongod, database, monkeypatch, kind, keep):
    (tmp_path / "shop.py").write_text(PROGRAM)

    def run(code, step="", **options):
        monkeypatch.setenv("PYTHONPATH", str(code))
        arguments = [kind, str(mongod.port), database, step, json.dumps(options)]
        output = subprocess.check_output([sys.executable, "shop.py", *arguments], cwd=tmp_path)
        found = json.loads(output)
        return [dict(zip(found, each, strict=True)) for each in zip(*found.values(), strict=True)]

    _, old_totals, _ = run(release, "fill")
    built, totals, failed = run(ROOT, keep_results=keep)
    assert {name: keys for name, keys in failed.items() if keys} == {"copies": [6], "reduced": [6]}
    assert totals == old_totals | {"shared 0": 21}  # the second builder had not run at that point
    assert set(built.values()) == {0} if keep else all(built.values())
    built, totals, _ = run(ROOT, "edit")
    assert list(built.values()) == [1, 2, 1, 0, 3, 0, 0]
    assert list(totals.values()) == [119, 119, 119, 23, 119, 21, 19]
