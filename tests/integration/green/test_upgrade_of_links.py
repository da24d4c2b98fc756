"""Marks in which 0.2.0 listed every match of a look-up are followed, and cause no rebuild."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.releases import unpacked
from tests.support.servers import ROOT

PROGRAM = """
import json, sys
from prefect_builders import Lookup, MapBuilder
from prefect_builders.stores import MongoStore, SQLiteStore

uri, database, *steps = sys.argv[1:]

def store(name):
    if uri == "sqlite":
        return SQLiteStore("shop.db", name, key="k")
    return MongoStore(database, name, uri=uri, key="k")

def count(product, reviews):
    return {"n": len(reviews)}

products, reviews, views = store("products"), store("reviews"), store("views")
lookups = {"reviews": Lookup(reviews, on="k", to="of", many=True)}
builder = MapBuilder.from_function(count, products, views, lookups=lookups, version=1)
results = []
for step in steps:
    if step == "fill":
        products.update([{"k": k} for k in range(3)])
        reviews.update([{"k": k, "of": k % 3} for k in range(150)])
    else:
        reviews.remove_docs({"k": int(step)})
    results.append([builder.run().built, [view["n"] for view in views.query(sort={"k": 1})]])
print(json.dumps(results))
"""


@pytest.mark.parametrize("kind", ["sqlite", "replica set"])
def test_the_deletion_of_one_of_many_matches_is_followed(kind, tmp_path, replica_set, database):
    def run(code, *steps):
        uri = replica_set.uri if kind == "replica set" else "sqlite"
        command = [sys.executable, "shop.py", uri, database, *steps]
        environment = os.environ | {"PYTHONPATH": str(code)}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    (tmp_path / "shop.py").write_text(PROGRAM)
    (tmp_path / "release").mkdir()
    assert run(unpacked("0.2.0", tmp_path / "release"), "fill") == [[3, [50, 50, 50]]]
    assert run(ROOT, "0", "1", "3", "-1") == [
        [1, [49, 50, 50]],
        [1, [49, 49, 50]],
        [1, [48, 49, 50]],
        [0, [48, 49, 50]],
    ]
