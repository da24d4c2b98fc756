"""A target of a class of the user's own keeps the builder's records, or is refused."""

import pytest
from maggma import stores as maggma

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores import MemoryStore, SQLiteStore, Store
from tests.support.command import command
from tests.support.shop import docs, edit
from tests.support.templates import KINDS, MAKERS, Map

JOB = """
from prefect_builders.stores import SQLiteStore
from tests.integration.stores.test_own_store import WithRecords
from tests.support.templates import Map

WithRecords.shared = {shared}
__builder__ = Map(SQLiteStore("test.db", "source", key="k"), WithRecords("own.db", key="k"))
"""


class Own(Store):
    """It has the methods that the docs list, and keeps its documents in a file."""

    name = "own"

    def __init__(self, path, **kwargs):
        self.path, self.inner = path, SQLiteStore(path, "own")
        super().__init__(**kwargs)

    def connect(self, force_reset=False):
        self.inner.connect()

    def close(self):
        self.inner.close()

    def count(self, criteria=None):
        return self.inner.count(criteria)

    def query(self, criteria=None, properties=None, sort=None, skip=0, limit=0):
        return self.inner.query(criteria, properties, sort, skip=skip, limit=limit)

    def update(self, docs, key=None):
        self.inner.update(docs, key or self.key)

    def remove_docs(self, criteria):
        self.inner.remove_docs(criteria)

    def ensure_index(self, key, unique=False):
        return self.inner.ensure_index(key, unique)


class WithRecords(Own):
    def sibling(self, suffix, key):
        return SQLiteStore(f"{self.path}.records", f"{self.name}.{suffix}", key=key)


@pytest.fixture
def source(sqlite):
    store = sqlite("source", key="k")
    store.update(docs())
    return store


@pytest.mark.parametrize("kind", KINDS)
def test_a_target_without_a_place_for_records_is_refused(source, tmp_path, kind):
    with Own(tmp_path / "own.db", key="k") as target:
        with pytest.raises(StoreConfigurationError, match=r"def sibling\(self, suffix, key\)"):
            MAKERS[kind](source, target).run()
        assert target.count() == 0
    with WithRecords(tmp_path / "own.db", key="k") as target:
        assert MAKERS[kind](source, target).run().ok


def test_it_needs_no_such_place_as_a_source_or_in_memory(source, tmp_path):
    with Own(tmp_path / "own.db", key="k") as own:
        own.update(docs())
        assert Map(own, MemoryStore(key="k")).run().built == 6

    class Passing(Own):
        in_memory = True

    with Passing(tmp_path / "passing.db", key="k") as target:
        assert Map(source, target).run().built == 6


@pytest.mark.parametrize("shared", [False, True])
def test_another_process_finds_the_failures(source, tmp_path, shared, request):
    (tmp_path / "job.py").write_text(JOB.format(shared=shared))

    def call(*arguments, broken=""):
        env = {"PYTHONPATH": str(request.config.rootpath), "BROKEN": broken}
        return command(*arguments, "job.py", cwd=tmp_path, env=env)

    assert call("run", "--local").returncode == 0
    edit(source, 2, a=9)
    failing = call("run", "--local", "--retries", "0", broken="2")
    assert "1 failed" in failing.stdout + failing.stderr
    assert "service is down" in call("failures", broken="2").stdout


def test_an_aliasing_store_keeps_them_beside_the_store_inside(
    source, mongo, mongod, database, monkeypatch
):
    def builder():
        inner = maggma.MongoStore(database, "target", mongod.host, mongod.port, key="k")
        return Map(source, maggma.AliasingStore(inner, {}, key="k"))

    builder().run()
    edit(source, 2, a=9)
    monkeypatch.setenv("BROKEN", "2")
    assert builder().run().failed == 1
    assert mongo("target._failures").count() == 1
