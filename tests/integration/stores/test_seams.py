"""A source with no query language, and a sink that only puts and deletes, work with the engine."""

import json
import os
import signal
import sys
from datetime import datetime
from pathlib import Path

import pytest

from prefect_builders import FlatMapBuilder, GroupBuilder, Lookup, MapBuilder
from prefect_builders.errors import ConfigurationError, StoreUnavailable
from prefect_builders.stores import (
    BaseSink,
    Changes,
    Feed,
    MemoryStore,
    Refused,
    Source,
    as_store,
)
from prefect_builders.testing import SinkContract, SourceContract
from tests.support.command import command


class DictSource(Source):
    name = "numbers"
    key = "k"

    def __init__(self, *documents):
        self.rows = {}
        self.log = []
        self.fetched = []
        self.listings = 0
        for document in documents:
            self.set(document)

    def set(self, document):
        self.log.append(document["k"])
        self.rows[document["k"]] = len(self.log), document

    def remove(self, key):
        self.log.append(key)
        del self.rows[key]

    def revisions(self):
        self.listings += 1
        return [(key, revision) for key, (revision, _) in reversed(self.rows.items())]

    def fetch_documents(self, keys):
        self.fetched += keys
        return [self.rows[key] for key in keys if key in self.rows]


class LogFeed(Feed):
    def __init__(self, log):
        self.log = log

    def now(self):
        return {"at": len(self.log)}

    def read(self, position, limit, seconds=30):
        return Changes(list(set(self.log[position["at"] :])), self.now())

    def confirm(self, position):
        return position

    def wait(self, position, seconds):
        return position != self.now()


class SourceWithFeed(DictSource):
    def feed(self):
        return LogFeed(self.log)


class DictSink(BaseSink):
    name = "table"
    key = "k"

    def __init__(self, state):
        self.state = state
        self.rows = {}
        self.written = []
        self.refuses = set()
        self.before_write = self.after_write = lambda: None

    def put(self, rows):
        self.before_write()
        refused = {at: "too long" for at, row in enumerate(rows) if row.key in self.refuses}
        taken = [row for at, row in enumerate(rows) if at not in refused]
        self.rows |= {row.key: row.document for row in taken}
        self.written += [row.key for row in taken]
        self.after_write()
        if refused:
            raise Refused(refused)

    def delete(self, keys):
        self.before_write()
        for key in keys:
            self.rows.pop(key, None)
        self.after_write()


class FolderSink(BaseSink):
    """Other processes see it. With KILL set, it kills its process just after a write."""

    name = "folder"
    key = "k"
    shared = True

    def __init__(self, folder, state):
        self.folder = Path(folder).resolve()
        self.state = state

    def put(self, rows):
        for row in rows:
            (self.folder / f"{row.key}.json").write_text(json.dumps(row.document))
        if os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)

    def delete(self, keys):
        for key in keys:
            (self.folder / f"{key}.json").unlink(missing_ok=True)


def numbers(count=5):
    return [{"k": k, "n": k} for k in range(count)]


def double(item):
    return {"double": 2 * item["n"]}


def doubled(source):
    return {key: {"k": key, **double(document)} for key, (_, document) in source.rows.items()}


def values(store, field):
    return {document["k"]: document.get(field) for document in store.query()}


def outage():
    raise StoreUnavailable("the connection broke")


@pytest.fixture(params=["sqlite", "mongo"])
def sink(request):
    sink = DictSink(request.getfixturevalue(request.param)("state"))
    as_store(sink).claim(take_over=True)  # It cannot be read, so it must be declared empty.
    return sink


class TestDictSource(SourceContract):
    @pytest.fixture(params=[DictSource, SourceWithFeed])
    def source(self, request):
        return request.param()

    def write(self, source, document):
        source.set(document)

    def remove(self, source, key):
        source.remove(key)


class TestDictSink(SinkContract):
    def read(self, sink):
        return sink.rows.values()


@pytest.mark.parametrize("kind", [DictSource, SourceWithFeed])
def test_a_map_fetches_only_what_changed(kind, sqlite):
    source, target = kind(*numbers(50)), sqlite("target", key="k")

    def run():
        source.fetched.clear()
        source.listings = 0
        report = MapBuilder.from_function(double, source, target).run()
        assert report.ok, report.summary()
        return report.built, report.deleted, set(source.fetched)

    assert run() == (50, 0, set(range(50)))
    assert run() == (0, 0, set())
    source.set({"k": 7, "n": 100})
    source.set({"k": 50, "n": 1})
    source.remove(3)
    assert run() == (2, 1, {3, 7, 50})
    assert values(target, "double") == {k: row["double"] for k, row in doubled(source).items()}
    assert (source.listings == 0) == (kind is SourceWithFeed)
    assert source.rows[7][1] == {"k": 7, "n": 100}


@pytest.mark.parametrize("kind", [DictSource, SourceWithFeed])
def test_a_look_up_rebuilds_the_items_whose_answer_changed(kind, sqlite):
    prices = kind(*numbers(50))
    orders, target = sqlite("orders", key="k"), sqlite("target", key="k")
    orders.update([{"k": k, "product": product} for k, product in enumerate([10, 10, 20, 99])])

    def price(order, product):
        return {"price": product and product["n"], "fields": sorted(product or ())}

    def run():
        lookups = {"product": Lookup(prices, on="product")}
        return MapBuilder.from_function(price, orders, target, lookups=lookups).run().built

    assert [run(), run()] == [4, 0]
    assert target.query_one({"k": 0})["fields"] == ["k", "n"]
    prices.set({"k": 10, "n": -1})
    prices.set({"k": 99, "n": 9})
    prices.set({"k": 30, "n": 0})
    assert run() == 3
    prices.remove(20)
    assert run() == 1
    assert values(target, "price") == {0: -1, 1: -1, 2: None, 3: 9}
    assert len(set(prices.fetched)) < 10


def test_a_query_and_groups_work_without_a_query_language():
    class Sum(GroupBuilder):
        def unary_function(self, items):
            return {"sum": sum(item["n"] for item in items)}

    source = DictSource(*({"k": k, "n": k, "odd": k % 2} for k in range(6)))
    target = MemoryStore(key="odd")
    builder = Sum(source, target, grouping_properties=["odd"], query={"n": {"$gt": 1}})
    assert builder.run().built == 2
    source.set({"k": 3, "n": 0, "odd": 1})
    assert builder.run().built == 1
    assert {doc["odd"]: doc["sum"] for doc in target.query()} == {0: 6, 1: 5}


def test_an_edit_that_keeps_the_date_is_seen():
    date = datetime(2024, 1, 1)
    source, target = DictSource({"k": 1, "n": 1, "last_updated": date}), MemoryStore(key="k")
    builder = MapBuilder.from_function(double, source, target, compare_content=False)
    builder.run()
    source.set({"k": 1, "n": 2, "last_updated": date})
    builder.run()
    assert values(target, "double") == {1: 4}


def test_equal_revisions_of_another_source_prove_nothing():
    first, second = DictSource({"k": 1, "n": 1}), DictSource({"k": 1, "n": 2})
    second.name = "other numbers"
    target = MemoryStore(key="k")
    for source in first, second:
        MapBuilder.from_function(double, source, target, name="doubles").run()
    assert values(target, "double") == {1: 4}


def test_a_document_that_bson_cannot_hold_fails_alone():
    source = DictSource(*numbers(), {"k": 9, "n": object()})
    report = MapBuilder.from_function(double, source, MemoryStore(key="k")).run()
    assert (report.built, [failure.key for failure in report.failures]) == (5, [9])
    assert "field 'n'" in report.failures[0].error


def test_a_source_is_no_target_and_a_sink_needs_a_state():
    with pytest.raises(ConfigurationError, match="can only be read"):
        MapBuilder.from_function(double, MemoryStore(key="k"), DictSource()).run()
    with pytest.raises(ConfigurationError, match="must set `state`"):
        MapBuilder.from_function(double, DictSource(), DictSink(None)).run()


def test_a_sink_gets_the_users_fields_and_loses_its_orphans(sink):
    source = DictSource(*numbers())
    builder = MapBuilder.from_function(double, source, sink)
    builder.plan()
    assert sink.rows == {}
    assert builder.run().built == 5
    assert sink.rows == doubled(source)
    sink.written.clear()
    source.set({"k": 1, "n": 10})
    source.remove(2)
    report = builder.run()
    assert (report.built, report.deleted, sink.written) == (1, 1, [1])
    assert sink.rows == doubled(source)


def test_a_failure_sends_nothing_and_a_refused_row_fails_alone(sink):
    source = DictSource(*numbers(), {"k": 9})
    sink.refuses = {2}
    builder = MapBuilder.from_function(double, source, sink)
    assert sorted(failure.key for failure in builder.run().failures) == [2, 9]
    assert sorted(sink.rows) == [0, 1, 3, 4]
    sink.refuses = set()
    source.remove(9)
    assert builder.run().ok
    assert sink.rows == doubled(source)


@pytest.mark.parametrize("when", ["before_write", "after_write"])
@pytest.mark.parametrize("change", ["add", "edit", "remove"])
def test_a_write_that_is_cut_short_and_then_undone_in_the_source_ends_right(sink, when, change):
    source = DictSource(*numbers())
    builder = MapBuilder.from_function(double, source, sink)
    builder.run()
    original = dict(source.rows)
    if change == "remove":
        source.remove(1)
    else:
        source.set({"k": 1 if change == "edit" else 9, "n": 100})
    setattr(sink, when, outage)
    with pytest.raises(StoreUnavailable):
        builder.run()
    setattr(sink, when, lambda: None)
    source.rows = original  # with the old revisions, so only the intent says that work is left
    assert builder.run().ok
    assert sink.rows == doubled(source)
    assert builder.run().built == 0


def test_a_write_that_another_overtakes_stays_stale(sink):
    source = DictSource({"k": 1, "n": 1})

    def run():
        return MapBuilder.from_function(double, source, sink).run()

    def newer_run_comes_first():
        sink.before_write = lambda: None
        source.set({"k": 1, "n": 2})
        run()

    sink.before_write = newer_run_comes_first
    assert run().ok
    assert sink.rows == {1: {"k": 1, "double": 4}}


def test_a_flat_map_removes_the_outputs_that_an_item_no_longer_has(sink):
    class Repeat(FlatMapBuilder):
        def unary_function(self, item):
            return [{"k": f"{item['k']}.{n}"} for n in range(item["n"])]

    source = DictSource(*numbers(4))
    builder = Repeat(source, sink)
    builder.run()
    source.set({"k": 3, "n": 1})
    source.set({"k": 1, "n": 0})
    assert builder.run().ok
    assert sink.rows == {key: {"k": key} for key in ["2.0", "2.1", "3.0"]}


def test_the_state_of_another_sink_is_refused(sink):
    source = DictSource(*numbers())
    MapBuilder.from_function(double, source, sink).run()
    other = DictSink(sink.state)
    other.name = "other table"
    with pytest.raises(ConfigurationError, match="a state of its own"):
        MapBuilder.from_function(double, source, other).run()
    as_store(other).close()


JOB = """
import os
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore
from tests.integration.stores.test_seams import DictSource, FolderSink, double, numbers

FolderSink.shared = {shared}
source = DictSource(*numbers()[int(os.environ["FIRST"]) :])
sink = FolderSink("rows", SQLiteStore("state.db", "rows"))
__builder__ = MapBuilder.from_function(double, source, sink)
if __name__ == "__main__":
    __builder__.run(take_over=True)
"""


@pytest.mark.parametrize("shared", [False, True])
def test_a_real_kill_after_the_write_and_then_workers(tmp_path, request, shared):
    (tmp_path / "job.py").write_text(JOB.format(shared=shared))
    (tmp_path / "rows").mkdir()
    env = {"PYTHONPATH": str(request.config.rootpath)}

    def rows():
        return [json.loads(path.read_text()) for path in sorted((tmp_path / "rows").iterdir())]

    killing = env | {"FIRST": "0", "KILL": "1"}
    killed = command("job.py", cwd=tmp_path, env=killing, program=sys.executable)
    assert (killed.returncode, rows()[0]["k"]) == (-signal.SIGKILL, 0)
    env["FIRST"] = "1"
    for arguments in ["run", "--local", "--workers", "2"], ["verify"]:
        done = command(*arguments, "job.py", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
    assert rows() == [{"k": k, "double": 2 * k} for k in range(1, 5)]
