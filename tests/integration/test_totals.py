"""A total with a combiner costs what changed, and is exactly what a clean build gives."""

import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest
from bson import ObjectId

from prefect_builders import limits
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.audit import preview, verify
from prefect_builders.engine.inspection.explain import explain
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk, prechunk_next
from prefect_builders.engine.steps.process import process
from prefect_builders.loading.runnables import runnable_of
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.mapreduce.reader import PairsReader
from prefect_builders.watch.watcher import Watcher
from tests.support.releases import unpacked
from tests.support.servers import ROOT, wait_for
from tests.support.shop import THEN
from tests.support.totals import clean_build, partials_of, revenue, sale, summarise, totals

SMALL = {"BUCKET_SIZE": 3, "COMBINE_EVERY": 8}


@pytest.fixture
def small_buckets(monkeypatch):
    """Here, and in the processes that the test starts."""
    for name, value in SMALL.items():
        monkeypatch.setattr(limits, name, value)
    monkeypatch.setenv("TINY_LIMITS", json.dumps(SMALL))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests/support/tiny_limits'}{os.pathsep}{ROOT}")


@pytest.fixture
def shop(sqlite, small_buckets):
    source, target = sqlite("sales", key="k"), sqlite("revenue", key="shop")
    source.update([sale(k) for k in range(80)])
    assert revenue(source, target).run().ok
    return source, target


@pytest.fixture
def read_whole(monkeypatch):
    """The keys of which a run has read all the pairs, or all their index entries."""
    keys = []

    def noting(method):
        def noted(self, wanted):
            if not self.store.in_memory:
                keys.extend(wanted or ["everything"])
            return method(self, wanted)

        return noted

    for name in ("whole", "checksums"):
        monkeypatch.setattr(PairsReader, name, noting(getattr(PairsReader, name)))
    return keys


def buckets_in(builder):
    found = partials_of(builder).query()
    return sorted(repr([doc["key"], doc["results"], doc["children"]]) for doc in found)


def test_one_edit_reads_few_rows_however_large_the_total(replicated, replica_set):
    def rows_read():
        with replica_set.client() as client:
            return client.admin.command("serverStatus")["metrics"]["document"]["returned"]

    def add(key, values):
        return sum(values)

    def cost(count):
        source, target = replicated(f"s{count}", key="k"), replicated(f"t{count}", key="id")
        source._collection.insert_many({"k": k, "a": 1} for k in range(count))
        source.ensure_index("k")
        builder = MapReduceBuilder(
            source, target, [lambda d: [("all", d["a"])]], lambda _, all: {"a": sum(all)}, add
        )
        builder.run()
        source._collection.update_one({"k": count // 2}, {"$inc": {"a": 5}})
        before = rows_read()
        report = builder.run()
        read = rows_read() - before
        assert (report.mapped, report.built, target.query_one()["a"]) == (1, 1, count + 5)
        return read

    assert max(cost(2_000), cost(20_000)) < 1_500


@pytest.mark.parametrize(("kind", "rounds"), [("sqlite", 40), ("replicated", 10)])
def test_any_edits_give_a_clean_builds_total(request, small_buckets, read_whole, kind, rounds):
    make, chance = request.getfixturevalue(kind), random.Random(1)
    source, target = make("sales", key="k"), make("revenue", key="shop")
    keys = [*range(30), *(f"mp-{n}" for n in range(15)), 2.5, 1e300, THEN, {"a": 1}]
    keys += [ObjectId(f"{n:024}") for n in range(15)]
    source.update([sale(k) for k in keys[10:]])
    revenue(source, target).run()
    for seed in range(rounds):
        source.update([sale(k, seed) for k in chance.sample(keys, chance.randrange(4))])
        source.delete(chance.sample(keys, chance.randrange(2)))
        read_whole.clear()
        assert revenue(source, target).run().ok
        assert "a" not in read_whole
        assert totals(target) == clean_build(source)
    # The buckets are a clean build's too, so none is left over with a deleted document's value.
    fresh = revenue(source, make("fresh", key="shop"))
    fresh.run()
    assert buckets_in(revenue(source, target)) == buckets_in(fresh)
    assert revenue(source, target).run(query={}, take_over=True).built == 0  # which scans
    in_order = [str(doc["k"]) for doc in source.query({"shop": "a"}, sort={"k": 1})]
    assert totals(target)["a"][1].replace("(", "").replace(")", "") == " ".join(in_order)


def test_a_key_that_shrinks_or_goes_leaves_no_buckets(shop):
    source, target = shop
    for k in range(80):
        source.delete([k])
        if k % 6 == 0 or k == 79:
            revenue(*shop).run()
            assert totals(target) == clean_build(source)
    assert not partials_of(revenue(*shop)).count()
    source.update([sale(k) for k in range(80)])
    revenue(*shop).run()
    source.remove_docs({})
    revenue(*shop).run()
    assert not partials_of(revenue(*shop)).count()


@pytest.mark.parametrize("damage", ["lost", "leaves lost", "restored", "leaves restored"])
def test_buckets_that_are_lost_or_old_cost_one_reading(shop, read_whole, damage):
    source, target = shop
    partials = partials_of(revenue(*shop))
    chosen = {"children": []} if damage.startswith("leaves") else {}
    backup = list(partials.query(chosen))
    source.update(sale(5, seed=1) | {"shop": "a"})
    revenue(*shop).run()
    partials.remove_docs(chosen)
    if damage.endswith("restored"):
        partials.update(backup)
    for seed, is_read_whole in [(2, True), (3, False)]:
        source.update(sale(5, seed) | {"shop": "a"})
        read_whole.clear()
        revenue(*shop).run()
        assert ("a" in read_whole) == is_read_whole
        assert totals(target) == clean_build(source)


def test_the_edits_of_a_key_whose_combiner_failed_are_not_lost(shop, monkeypatch):
    source, target = shop
    source.update(sale(5) | {"shop": "a", "amount": 1e12})
    with monkeypatch.context() as patch:
        patch.setattr("prefect_builders.mapreduce.buckets.pack", lambda *_: 1 / 0)
        assert revenue(*shop).run().failed
    source.update(sale(70, seed=1) | {"shop": "a"})
    assert revenue(*shop).run().ok
    assert totals(target) == clean_build(source)


def test_a_slow_run_that_writes_old_buckets_and_an_old_total_is_mended(shop):
    source, target = shop
    partials = partials_of(revenue(*shop))
    old_buckets, old_totals = list(partials.query()), list(target.query())
    source.update(sale(5) | {"shop": "a", "amount": 1e12})
    revenue(*shop).run()
    partials.update(old_buckets)
    target.update(old_totals)
    source.update(sale(70, seed=1) | {"shop": "a"})
    revenue(*shop).run()
    assert totals(target) == clean_build(source)


def test_a_run_that_is_overtaken_between_its_plan_and_its_chunks(shop):
    source, target = shop
    edits = [sale(70, seed=1) | {"shop": "a"}]

    def overtaken(phase, options):
        with start(phase, options, Setting(serial=True)) as run:
            run.connect()
            run.prechunk()
            if phase.name.endswith("reduce") and edits:
                source.update(edits.pop())
                revenue(*shop).run()
            while spec := run.next_chunk():
                run.record(spec, run_chunk(run.loaded, spec))
            return run.finalize()

    source.update(sale(5, seed=1) | {"shop": "a"})
    assert in_stages(define(revenue(*shop)), Options(), overtaken).ok
    assert totals(target) == clean_build(source)


KILLED_AT_A_WRITE = """
import os, signal, sys
from prefect_builders.stores import SQLiteStore
from tests.support.totals import revenue

writes_left = int(sys.argv[2])

def counted(write):
    def then_die(store, *arguments):
        global writes_left
        written = write(store, *arguments)
        writes_left -= "_manifest" not in store.name
        if not writes_left:
            os.kill(os.getpid(), signal.SIGKILL)
        return written
    return then_die

SQLiteStore._replace = counted(SQLiteStore._replace)
SQLiteStore._remove = counted(SQLiteStore._remove)
source = SQLiteStore(sys.argv[1], "sales", key="k")
revenue(source, SQLiteStore(sys.argv[1], "revenue", key="shop")).run()
"""


def test_a_kill_after_any_write_loses_nothing(shop):
    source, target = shop
    for writes in range(1, 30):
        source.update(sale(writes, seed=1) | {"shop": "a"})
        source.delete([40 + writes])
        command = [sys.executable, "-c", KILLED_AT_A_WRITE, source.path, str(writes)]
        ended = subprocess.run(command, check=False).returncode
        source.update(sale(79, seed=writes) | {"shop": "a"})
        assert revenue(*shop).run().ok
        assert totals(target) == clean_build(source)
        if ended != -signal.SIGKILL:
            break
    assert (ended, writes > 3) == (0, True)


def test_in_steps(replicated, small_buckets, read_whole):
    source, target = replicated("sales", key="k"), replicated("revenue", key="shop")
    source.update([sale(k) for k in range(80)])
    for k in (5, 70):
        source.update(sale(k, seed=1) | {"shop": "a"})
        read_whole.clear()
        plan = prechunk(revenue(source, target), Options(chunks=1, workers=1))
        process(revenue(source, target), plan.run, 1)
        plan = prechunk_next(revenue(source, target), plan.run)
        process(revenue(source, target), plan.run, 1)
        assert finalize(revenue(source, target), plan.run).ok
        assert totals(target) == clean_build(source)
    assert not read_whole


def test_under_a_watch(shop, read_whole):
    source, target = shop
    with Watcher(runnable_of([revenue(*shop)]), Options(workers=1), 0.1) as watcher:
        for k in (5, 70, 200):
            source.update(sale(k, seed=1) | {"shop": "a"})
            clean = clean_build(source)
            wait_for(lambda clean=clean: watcher.wait(0) or totals(target) == clean)
    assert not read_whole


def test_looking_neither_trusts_nor_writes_buckets(shop):
    source, _ = shop
    before = buckets_in(revenue(*shop))
    assert verify(revenue(*shop)).differing == 0
    key, *_ = explain({"revenue": revenue(*shop)}, ["a"])
    first = source.query_one({"shop": "a"}, sort={"k": 1})
    assert key.source["documents"] == source.count({"shop": "a"})
    assert key.source["values"][0] == [first["amount"], str(first["k"])]
    source.update(sale(5, seed=1) | {"shop": "a", "amount": 1e12})
    assert preview(revenue(*shop), Options(), 10).differing
    assert buckets_in(revenue(*shop)) == before


def test_a_new_reducer_or_an_expiry_uses_no_old_buckets(shop, read_whole):
    source, _ = shop
    revenue(*shop, reducer=lambda *given: summarise(*given)).run(keep_results=True)
    source.update(sale(5, seed=1) | {"shop": "a"})
    read_whole.clear()
    revenue(*shop, reducer=lambda *given: summarise(*given)).run()
    assert "a" in read_whole
    revenue(*shop, expires=timedelta(days=1)).run()
    assert not partials_of(revenue(*shop)).count()


class Tally(Counter):
    """A type of the user's own, which cannot be stored."""


@pytest.mark.parametrize(("kind", "room"), [(Counter, 10**6), (Tally, 10**6), (Counter, 200)])
def test_a_combiners_result_keeps_its_type(sqlite, small_buckets, monkeypatch, kind, room):
    def count(key, values):
        counts = kind()
        for value in values:
            counts.update(value if type(value) is kind else [value])
        return counts

    monkeypatch.setattr(limits, "BUCKET_BYTES", room)
    source, target = sqlite("sales", key="k"), sqlite("counts", key="id")
    source.update([{"k": k} for k in range(60)])
    builder = MapReduceBuilder(
        source,
        target,
        [lambda doc: [("all", doc["k"] % 2)]],
        lambda key, values: {"odd": count(key, values)[1]},
        count,
    )
    builder.run()
    source.delete([31])
    assert builder.run().ok
    assert target.query_one()["odd"] == 29


STORED_BY_0_2 = """
import json, sys
from decimal import Decimal
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MongoStore, SQLiteStore

uri, database, step = sys.argv[1:]

def store(name):
    if uri == "sqlite":
        return SQLiteStore("shop.db", name, key="k")
    return MongoStore(database, name, uri=uri, key="k")

def emit(doc):
    yield "floats", doc["a"]
    if doc["k"] < 3:
        yield "money", Decimal("0.10")

def add(key, values):
    return sum(values)

def total(key, values):
    return {"a": repr(values if key == "money" else sum(values))}

def run(name):
    target = store(name)
    report = MapReduceBuilder(store("sales"), target, [emit], total, add, version=1).run()
    return [report.mapped, {doc["k"]: doc["a"] for doc in target.query()}]

if step == "fill":
    store("sales").update([{"k": k, "a": 1 / (k + 1)} for k in range(1_500)])
if step == "edit":
    store("sales").update({"k": 700, "a": 0.3})
print(json.dumps(run(step if step == "clean" else "totals")))
"""


@pytest.mark.parametrize("kind", ["sqlite", "mongod", "replica_set"])
def test_a_map_reduce_that_0_2_stored(request, tmp_path, database, kind):
    def run(code, step):
        command = [sys.executable, "shop.py", uri, database, step]
        environment = os.environ | {"PYTHONPATH": str(code)}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    uri = "sqlite"
    if kind != "sqlite":
        server = request.getfixturevalue(kind)
        uri = f"mongodb://{server.host}:{server.port}"
    (tmp_path / "shop.py").write_text(STORED_BY_0_2)
    (tmp_path / "old").mkdir()
    _, old = run(unpacked("0.2.0", tmp_path / "old"), "fill")
    assert "Decimal128" in old["money"]
    mapped, upgraded = run(ROOT, "")
    assert mapped == 3  # Only those that emit decimals.
    assert upgraded["money"] == "[Decimal('0.10'), Decimal('0.10'), Decimal('0.10')]"
    assert upgraded == run(ROOT, "clean")[1]
    assert run(ROOT, "edit") == run(ROOT, "clean")
