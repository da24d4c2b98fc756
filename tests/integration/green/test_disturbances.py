"""What else happens to the stores while a run is under way."""

import signal
import subprocess
import sys
from contextlib import closing
from contextvars import Context
from dataclasses import replace

import pytest
from bson import Timestamp

from prefect_builders import FlatMapBuilder
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.status import status_of
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import caught_up
from prefect_builders.engine.run import Setting
from prefect_builders.engine.template import bookkeeping, planning
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.errors import Superseded
from prefect_builders.incremental.records import Records
from tests.support.servers import ROOT
from tests.support.shop import Multiply, Sum, column, docs, edit
from tests.support.templates import Flat, Map, total


def run_with(builder, after_chunk, **options):
    """Run the builder, and call `after_chunk` with the number of chunks that are done so far."""

    def one_pass(options):
        with TemplateRun(define(builder), options, Setting(serial=True)) as run:
            run.connect()
            run.prechunk()
            Context().run(after_chunk, run.counts.chunks)
            while spec := run.next_chunk():
                run.record(spec, run_chunk(run.loaded, spec, raising=True))
                Context().run(after_chunk, run.counts.chunks)
            return run.finalize()

    given = Options(retries=0, workers=1, **options)
    return caught_up(one_pass(given), given, one_pass)


def once_after(chunks, event):
    events = [event]
    return lambda done: done == chunks and events and events.pop()()


def recorded(builder):
    with Records(define(builder)) as records:
        return records.before


# A run with old code


def test_an_old_run_that_is_paused_after_planning_writes_nothing(pair, monkeypatch):
    Map(*pair, factor=1).run()
    edit(pair[0], 2, a=13)
    prepare = bookkeeping.prepare_stores

    def overtaken(*arguments):
        monkeypatch.setattr(bookkeeping, "prepare_stores", prepare)
        assert Context().run(Map(*pair, factor=10).run).ok
        prepare(*arguments)

    monkeypatch.setattr(bookkeeping, "prepare_stores", overtaken)
    with pytest.raises(Superseded, match="a later run has built Map with other code"):
        Map(*pair, factor=1).run()
    assert total(pair[1]) == 310
    assert recorded(Map(*pair)).fingerprint == Map(*pair, factor=10).build_fingerprint().code


@pytest.mark.parametrize("chunks", [0, 1])
def test_an_old_run_writes_no_further_batch(pair, chunks):
    newer = once_after(chunks, Map(*pair, factor=10).run)
    report = run_with(Map(*pair, factor=1), newer, chunks=3)
    assert (report.ok, report.chunks) == (False, chunks + 1)
    assert total(pair[1]) == 210


def test_no_save_of_the_manifest_is_lost(pair):
    Map(*pair).run()
    with Records(define(Map(*pair))) as slow, Records(define(Map(*pair))) as quick:
        interruptions = [lambda: quick.amend(lambda record: replace(record, writer="quick"))]

        def change(record):
            while interruptions:
                interruptions.pop()()
            return replace(record, writing=True)

        slow.amend(change)
    assert (recorded(Map(*pair)).writer, recorded(Map(*pair)).writing) == ("quick", True)


# A dropped target


def drop(store):
    if hasattr(store, "_collection"):
        store._collection.drop()
    else:
        store.remove_docs({})


@pytest.mark.parametrize("store", ["sqlite", "mongo", "replicated"], indirect=True)
@pytest.mark.parametrize("template", [Map, Flat])
def test_a_target_that_is_dropped_during_a_run_ends_whole(pair, template):
    dropping = once_after(2, lambda: drop(pair[1]))
    assert run_with(template(*pair), dropping, chunks=3).ok
    assert total(pair[1]) == 21
    edit(pair[0], 2, a=103)
    assert run_with(template(*pair), once_after(0, lambda: drop(pair[1]))).ok
    assert total(pair[1]) == 121


def test_a_target_that_is_dropped_in_every_pass_makes_the_run_red(pair):
    report = run_with(Map(*pair), lambda done: done == 1 and drop(pair[1]), chunks=2)
    assert not report.ok
    assert "documents vanished from the target" in report.summary()
    assert recorded(Map(*pair)).last_right is None


# Members that change group


def grouped(store):
    source, target = store("source", key="k"), store("target", key="g")
    source.update([{"k": k, "a": 1, "g": k % 4} for k in range(12)])
    return source, target


def swap_groups(source):
    source.update([doc | {"g": (doc["g"] + 1) % 4} for doc in source.query({"k": {"$lt": 6}})])


def test_on_a_replica_set_each_member_counts_once_however_they_move(replicated):
    source, target = grouped(replicated)
    for _ in range(3):
        report = run_with(Sum(source, target), lambda done: swap_groups(source), chunks=4)
        assert (report.ok, report.regrouped) == (True, 0)
        assert sorted(key for doc in target.query() for key in doc["ks"]) == list(range(12))
    assert Sum(source, target).run().ok
    assert column(target, "sum") == {g: source.count({"g": g}) for g in range(4)}


def test_a_run_that_outlasts_the_servers_history_goes_on_with_the_present(replicated, monkeypatch):
    source, target = grouped(replicated)
    monkeypatch.setattr(type(source), "present_moment", lambda store: Timestamp(1, 1))
    assert run_with(Sum(source, target), once_after(1, lambda: swap_groups(source)), chunks=4).ok
    assert column(target, "sum") == {g: source.count({"g": g}) for g in range(4)}


def test_elsewhere_a_further_pass_counts_the_members_that_moved(store):
    source, target = grouped(store)
    assert run_with(Sum(source, target), once_after(1, lambda: swap_groups(source)), chunks=4).ok
    assert column(target, "sum") == {g: source.count({"g": g}) for g in range(4)}


def test_elsewhere_a_run_whose_members_keep_moving_is_not_right(store):
    source, target = grouped(store)
    report = run_with(Sum(source, target), lambda done: swap_groups(source), chunks=4)
    assert not report.ok
    assert "documents changed group" in report.summary()
    assert recorded(Sum(source, target)).last_right is None


def test_a_member_that_moves_while_a_feed_is_read_counts_once(sqlite, monkeypatch):
    source, target = grouped(sqlite)
    Sum(source, target).run()
    edit(source, 0, a=1)
    read_feeds = planning.read_feeds

    def overtaken(*arguments):
        reading = read_feeds(*arguments)
        edit(source, 4, g=1)
        return reading

    monkeypatch.setattr(planning, "read_feeds", overtaken)
    assert Sum(source, target).run().ok
    assert column(target, "sum") == {0: 2, 1: 4, 2: 3, 3: 3}


# Flat maps


def children(parent):
    return [{"k": child, "parent": parent["k"]} for child in parent["children"]]


def numbered(parent):
    return [{"parent": parent["k"]} for _ in parent["children"]]


@pytest.mark.parametrize("function", [numbered, children])
def test_an_item_that_another_run_is_rewriting_has_no_clash_of_keys(store, function, monkeypatch):
    source, target = store("source", key="k"), store("target", key="k")
    source.update([{"k": k, "children": [f"{k}a", f"{k}b"]} for k in range(3)])

    def half_rewritten():
        """As a watch leaves it between two of its writes."""
        first, second = target.query({"parent": 1})
        first["_build"]["tag"] = first["_build"]["tag"].replace(":ok", "0:ok")
        target.update(first)
        target.delete([second["k"]])

    builder = FlatMapBuilder.from_function(function, source, target)
    report = run_with(builder, once_after(1, half_rewritten), chunks=1)
    assert report.ok, report.summary()


@pytest.mark.parametrize("delete_orphans", [None, False, True])
def test_a_child_that_moves_from_a_deleted_parent_leaves_nothing_to_remove(store, delete_orphans):
    source, target = store("source", key="k"), store("target", key="k")
    source.update([{"k": 1, "children": ["a", "b"]}, {"k": 2, "children": ["c"]}])
    builder = FlatMapBuilder.from_function(children, source, target, delete_orphans=delete_orphans)
    builder.run()
    source.delete([1])
    edit(source, 2, children=["c", "a"])
    assert builder.run().ok
    assert status_of(builder).problems == []
    assert target.distinct("k", {"_build.orphaned": None}) == ["a", "c"]


# Orphans

KILLED_BEFORE_DELETING = """
import os, signal, sys
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.stores import SQLiteStore
from tests.support.shop import Multiply

Target.delete = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Multiply(*(SQLiteStore(sys.argv[1], name, key="k") for name in ("source", "target"))).run()
"""


def test_a_kill_while_an_orphan_moves_loses_nothing(sqlite):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs())
    Multiply(source, target).run()
    source.delete([2])
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_DELETING, source.path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    with closing(target.sibling("_removed", "k")) as removed:
        assert (column(target, "a")[2], column(removed, "a")) == (6, {2: 6})
        assert Multiply(source, target).run().moved == 1
        assert (target.count({"k": 2}), column(removed, "a")) == (0, {2: 6})
