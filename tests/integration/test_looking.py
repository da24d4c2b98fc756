"""A command that looks never calls code whose job is to write."""

import pytest

from prefect_builders.builders import Options
from prefect_builders.engine.inspection.audit import preview, verify
from prefect_builders.stores import MemoryStore
from tests.support.command import command
from tests.support.shop import docs
from tests.support.templates import Map

JOB = """
import pymongo
from prefect_builders import MapBuilder
from prefect_builders.stores import MongoStore

def write(name, documents):
    with pymongo.MongoClient({host!r}, {port}) as client:
        client[{database!r}][name].insert_many(documents)

class Prices(MapBuilder):
    def get_items(self):
        self.ensure_indexes()
        yield from super().get_items()

    def unary_function(self, item):
        return {{"price": item["a"] * {factor}}}

    def update_targets(self, items):
        write("production", [dict(item) for item in items])
        super().update_targets(items)

    def ensure_indexes(self):
        write("indexed", [{{}}])

    def finalize(self):
        write("finalized", [{{}}])

def store(name):
    return MongoStore({database!r}, name, {host!r}, {port}, key="k")

__builder__ = Prices(store("source"), store("target"), checks=[lambda _: write("checked", [{{}}])])
"""


class Stamped(Map):
    """Its function gives what only its `update_targets` makes storable."""

    def unary_function(self, item):
        return {"a": complex(item["a"] * self.factor)}

    def update_targets(self, items):
        self.target.update([item | {"a": item["a"].real, "stamped": True} for item in items])


def test_no_command_that_looks_reaches_the_database(mongo, mongod, database, tmp_path):
    def release(factor):
        names = {"host": mongod.host, "port": mongod.port, "database": database}
        (tmp_path / "job.py").write_text(JOB.format(factor=factor, **names))

    def call(name, *arguments):
        return command(name, "job.py", *arguments, cwd=tmp_path)

    def everything():
        with mongod.client() as client:
            return client[database].command("dbHash")["collections"]

    mongo("source", key="k").update(docs(30))  # enough to be given to workers
    release(factor=1)
    assert call("run", "--local").returncode == 0
    before = everything()
    assert {"production", "indexed", "finalized", "checked"} <= set(before)

    release(factor=100)
    assert "price: 2 -> 200" in call("plan", "--diff", 30).stdout
    verified = call("verify").stdout
    assert "30 compared, 30 different" in verified
    assert "update_targets was not called" in verified
    assert "30 stale" in call("status").stdout
    assert "Prices" in call("explain", 1).stdout
    assert call("failures").returncode == 0
    assert everything() == before


@pytest.mark.parametrize("count", [6, 30])
def test_what_update_targets_changes_is_no_difference(count):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update(docs(count))
    builder = Stamped(source, target)
    builder.run()
    assert (verify(builder).compared, verify(builder).differing) == (count, 0)
    assert preview(Stamped(source, target, factor=2), Options(), 3).differing == 3

    target.update(target.query_one({"k": 1}) | {"a": 0})
    source.update(docs()[2] | {"a": 50})
    assert [difference.key for difference in verify(builder).differences] == [1, 2]
