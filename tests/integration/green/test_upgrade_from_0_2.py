"""What 0.2.0 stored opens whole, and a builder with a `version` is not rebuilt by the upgrade."""

import json
import subprocess
import sys

import pytest

from tests.support.releases import unpacked
from tests.support.servers import ROOT

PROGRAM = """
import json, sys
from datetime import datetime
from prefect_builders import *
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import *

uri, database, step = sys.argv[1:]

def store(name):
    if uri == "sqlite":
        return SQLiteStore("shop.db", name, key="k")
    return MongoStore(database, name, uri=uri, key="k")

class Sum(GroupBuilder):
    def unary_function(self, items):
        return {"a": sum(item["a"] for item in items)}

def copy(doc, rate=None):
    return {"a": doc["a"] * (rate["a"] if rate else 1), "g": doc["g"]}

def emit(doc):
    yield doc["g"], doc["a"]

source, rates, one = store("source"), store("rates"), {"version": 1}
dated = {"last_updated": datetime(2020, 1, 1)}
if step == "fill":
    source.update([{"k": k, "a": k + 1, "g": k % 2, **(dated if k else {})} for k in range(6)])
    rates.update([{"k": 0, "a": 1}, {"k": 1, "a": 1}])
if step == "delete":
    source.remove_docs({"k": 1})
if step == "edit":
    source.update(source.query_one({"k": 2}) | {"a": 103})
if step == "reload":
    source.remove_docs({"k": 2})
    source.update({"k": 2, "a": 3, "g": 0, **dated})

lookups = {"rate": Lookup(rates, on="g")}
builders = [
    MapBuilder.from_function(copy, source, store("copies"), **one),
    MapBuilder.from_function(copy, source, store("rated"), lookups=lookups, **one),
    Sum(store("copies"), store("sums"), ["g"], **one),
    ProjectionBuilder([source], store("joined"), **one),
    FlatMapBuilder.from_function(lambda doc: [{"a": doc["a"]}], source, store("flat"), **one),
    MapReduceBuilder(source, store("reduced"), [emit], lambda g, some: {"a": sum(some)}, **one),
]
built, totals = [], []
for builder in builders:
    report = builder.run()
    built.append(report.built + report.mapped)
    totals.append(sum(doc["a"] for doc in builder.target.query()))
print(json.dumps([built, totals]))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpacked("0.2.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(params=["sqlite", "standalone", "replica set"])
def run(request, tmp_path, mongod, replica_set, database, monkeypatch):
    uris = {"standalone": f"mongodb://{mongod.host}:{mongod.port}", "replica set": replica_set.uri}
    (tmp_path / "shop.py").write_text(PROGRAM)

    def run(code, step=""):
        monkeypatch.setenv("PYTHONPATH", str(code))
        command = [sys.executable, "shop.py", uris.get(request.param, "sqlite"), database, step]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    return run


def test_nothing_is_rebuilt_and_the_marked_orphans_leave(release, run):
    run(release, "fill")
    assert run(release, "delete")[1] == [21, 21, 19, 21, 21, 19]
    assert run(ROOT) == [[0] * 6, [19] * 6]
    assert run(ROOT, "edit") == [[1, 1, 1, 1, 1, 2], [119] * 6]


def test_an_id_that_has_changed_since_the_release_built_it_counts(release, run):
    run(release, "fill")
    assert run(ROOT, "reload") == [[1, 1, 0, 1, 1, 1], [21] * 6]
