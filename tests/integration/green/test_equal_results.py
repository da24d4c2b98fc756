"""A result that equals the stored one is not written, and later runs are right all the same."""

import os
import signal
import sys
from contextlib import closing, contextmanager
from datetime import timedelta
from unittest import mock

import pytest

from prefect_builders import FlatMapBuilder, Lookup, MapBuilder, limits
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.engine.steps.process import process
from prefect_builders.incremental import expiry
from tests.integration.stores.test_seams import DictSink
from tests.support.clock import Clock
from tests.support.command import command
from tests.support.shop import THEN, column, docs, edit
from tests.support.templates import Flat, Map, total
from tests.support.tiny import tiny_limits


def edit_quietly(store, key, **changes):
    edit(store, key, last_updated=THEN, **changes)


def beside(target, suffix):
    with closing(target.sibling(suffix, target.key)) as store:
        return list(store.query())


@contextmanager
def events_of(store, replica_set):
    """A list that has, after the block, what an application's change stream was told in it."""
    events = []
    with replica_set.client() as client:
        collection = client[store._collection.database.name][store.collection_name]
        with collection.watch() as stream:
            yield events
            collection.insert_one({"_id": "the end"})
            while (event := stream.next())["documentKey"]["_id"] != "the end":
                events.append(event["operationType"])
        collection.delete_one({"_id": "the end"})


def test_a_change_stream_is_told_only_of_what_differs(make, replicated, replica_set):
    source, target = replicated("source", key="k"), replicated("target", key="k")
    source.update(docs())
    make(source, target).run()
    with events_of(target, replica_set) as events:
        assert make(source, target, version=2).run().ok
        edit_quietly(source, 1, unused=1)
        assert make(source, target, version=2).run().ok
        assert make(source, target, version=2).run(full=True).ok
        assert make(source, target, version=3).run(keep_results=True).ok
    assert events == []
    with events_of(target, replica_set) as events:
        assert make(source, target, factor=2, version=4).run().ok
    assert (events, total(target)) == (["replace"] * 6, 42)


@pytest.mark.parametrize("kind", ["map", "group", "flat map", "join"])
def test_equal_results_are_counted_and_then_are_fresh(make, pair):
    make(*pair).run()
    before = list(pair[1].query())
    report = make(*pair, version=2).run()
    assert (report.built, report.same) == (6, 6)
    assert "6 came out the same" in report.summary()
    assert make(*pair, version=2).run().built == 0
    edit_quietly(pair[0], 1, unused=1)
    report = make(*pair, version=2).run()
    assert (report.built, report.same, report.unchanged) == (1, 1, 5)
    assert make(*pair, version=2).run().built == 0
    assert list(pair[1].query()) == before


@pytest.mark.parametrize("kind", ["map", "flat map"])
@pytest.mark.parametrize("many_writes", [2, 100])
def test_the_next_run_plans_from_the_feeds(make, sqlite, monkeypatch, many_writes):
    monkeypatch.setattr(limits, "MANY_WRITES", many_writes)
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs())
    make(source, target).run()

    def runs(**settings):
        builder = make(source, target, version=2, **settings)
        report = builder.run()
        assert builder.plan().method == "read the change feeds: 0 changed documents"
        return report.built, report.same

    assert runs() == (6, 6)
    for change, expected in [({"unused": 1}, (1, 1)), ({"unused": 2}, (1, 1)), ({"a": 9}, (1, 0))]:
        edit_quietly(source, 1, **change)
        assert runs() == expected
    edit_quietly(source, 2, unused=1)
    assert runs() == (1, 1)
    source.delete([2])
    assert runs() == (0, 0)
    edit_quietly(source, 3, a=0)
    assert runs() == (1, 0)
    assert runs(factor=2) == (5, 1)


def capped(cap):
    def at_most(item):
        return {"a": min(item["a"], cap)}

    return at_most


def test_an_input_that_comes_back_is_not_taken_for_built_by_new_code(pair):
    MapBuilder.from_function(capped(3), *pair).run()
    edit_quietly(pair[0], 5, a=3)
    assert MapBuilder.from_function(capped(9), *pair).run().same == 4
    edit_quietly(pair[0], 5, a=6)
    assert MapBuilder.from_function(capped(9), *pair).run().built == 1
    assert total(pair[1]) == 21


def test_old_documents_that_are_restored_are_built_again(pair):
    MapBuilder.from_function(capped(3), *pair).run()
    backup = list(pair[1].query())
    assert MapBuilder.from_function(capped(9), *pair).run().same == 3
    pair[1].update(backup)
    assert MapBuilder.from_function(capped(9), *pair).run().built == 3
    assert total(pair[1]) == 21


def test_a_rebuild_undoes_an_edit_that_left_the_mark_alone(pair):
    Map(*pair).run()
    edit_quietly(pair[1], 2, a=100)
    report = Map(*pair, version=2).run()
    assert (report.same, total(pair[1])) == (5, 21)


@pytest.mark.parametrize("suffix", ["_renewals", "_confirmations"])
def test_losing_the_newer_marks_costs_only_computing(pair, suffix):
    MapBuilder.from_function(capped(3), *pair).run()
    edit_quietly(pair[0], 5, a=3)
    MapBuilder.from_function(capped(9), *pair).run()
    with closing(pair[1].sibling(suffix, "k")) as store:
        assert store.count()
        store.remove_docs({})
    edit_quietly(pair[0], 5, a=6)
    assert MapBuilder.from_function(capped(9), *pair).run().ok
    assert total(pair[1]) == 21


def test_a_new_reference_with_the_same_result_is_followed(store):
    orders, buyers, target = (store(name, key="k") for name in ("orders", "buyers", "target"))
    orders.update({"k": 0, "buyer": 1})
    buyers.update([{"k": 1, "town": "Ely"}, {"k": 2, "town": "Ely"}])

    def with_town(order, buyer):
        return {"town": buyer and buyer["town"]}

    lookups = {"buyer": Lookup(buyers, on="buyer")}
    builder = MapBuilder.from_function(with_town, orders, target, lookups=lookups)
    builder.run()
    orders.update({"k": 0, "buyer": 2})
    assert builder.run().same == 1
    buyers.delete([2])
    assert builder.run().built == 1
    assert column(target, "town") == {0: None}


def test_an_expired_result_that_is_the_same_gets_a_new_term(pair, monkeypatch):
    clock = Clock(monkeypatch)
    builder = Map(*pair, expires=timedelta(hours=1))
    builder.run()
    for _ in range(2):
        clock.advance(timedelta(minutes=61))
        assert builder.run().same == 6
        clock.advance(timedelta(minutes=30))
        assert builder.run().built == 0


def test_renewed_documents_are_not_read_again_for_their_old_expiry(sqlite, monkeypatch):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs())
    clock = Clock(monkeypatch)
    hourly = Map(source, target, expires=timedelta(hours=1))
    hourly.run()
    clock.advance(timedelta(hours=2))
    assert hourly.run().same == 6
    with mock.patch.object(expiry, "_still_expired", wraps=expiry._still_expired) as looked_at:
        assert hourly.plan().to_build == 0
    assert not looked_at.called

    builder = Map(source, target, expires=lambda item, result: item.get("until"))
    assert builder.run().same == 6
    edit_quietly(source, 1, a=9, until=THEN)
    assert [builder.run().built for _ in range(3)] == [1, 1, 1]


def test_a_flat_map_writes_only_the_outputs_that_differ(pair):
    def count_up(item):
        return [{"n": n} for n in range(item["a"])]

    builder = FlatMapBuilder.from_function(count_up, *pair)
    builder.run()
    before = list(pair[1].query())
    for count in (5, 1, 3):
        edit_quietly(pair[0], 2, a=count)
        assert (builder.run().built, builder.run().built) == (1, 0)
        assert pair[1].count({"_build.source": 2}) == count
        first_outputs = list(pair[1].query({"n": 0}))
        assert all(output in before for output in first_outputs)
    pair[1].remove_docs({"_build.source": 2, "n": 1})
    assert (builder.run().built, pair[1].count()) == (1, 21)


def test_builders_that_share_a_target_keep_their_own_confirmations(pair):
    def half(group, version):
        name = f"half {group}"
        return Map(*pair, query={"g": group}, name=name, shares_target=True, version=version)

    for version, same in [(1, 0), (2, 3), (3, 3)]:
        assert [half(group, version).run().same for group in (0, 1)] == [same, same]
        assert [half(group, version).run().built for group in (0, 1)] == [0, 0]
    assert len({record["fingerprint"] for record in beside(pair[1], "_confirmations")}) == 1


def test_a_slow_run_that_writes_over_an_equal_result_is_mended(pair):
    Map(*pair).run()
    edit_quietly(pair[0], 2, a=50)
    slow = prechunk(Map(*pair), Options(chunks=1))
    process(Map(*pair), slow.run, 1)
    late_write = pair[1].query_one({"k": 2})
    edit_quietly(pair[0], 2, a=3)
    Map(*pair).run()
    edit_quietly(pair[0], 2, unused=1)
    assert Map(*pair).run().same == 1
    pair[1].update(late_write)
    assert (Map(*pair).run().built, total(pair[1])) == (1, 21)


@pytest.mark.parametrize("make", [Map, Flat])
def test_the_steps_write_no_equal_result(make, pair):
    make(*pair).run()
    before = list(pair[1].query())
    for unused in range(2):
        edit_quietly(pair[0], 1, unused=unused)
        plan = prechunk(make(*pair, version=2), Options(chunks=1))
        process(make(*pair, version=2), plan.run, 1)
        report = finalize(make(*pair, version=2), plan.run)
        assert (report.ok, report.same) == (True, report.built)
    assert (make(*pair, version=2).run().built, list(pair[1].query())) == (0, before)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_scan_finds_confirmations_across_many_pages(mongo, seed):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update([*docs(12), *({**doc, "k": f"text {doc['k']}"} for doc in docs(5))])
    Map(source, target).run()
    with tiny_limits(seed):
        assert Map(source, target, version=2, chunk_size=4).run(chunks=2).same == 17
        assert Map(source, target, version=2).plan().to_build == 0


def test_a_sink_gets_no_equal_result_unless_the_rebuild_is_full(store):
    source, sink = store("source", key="k"), DictSink(store("state"))
    source.update(docs())
    Map(source, sink).run(take_over=True)
    sink.written.clear()
    edit_quietly(source, 1, unused=1)
    assert Map(source, sink, version=2).run().same == 6
    assert (Map(source, sink, version=2).run().built, sink.written) == (0, [])
    sink.rows.clear()
    Map(source, sink, version=2).run(full=True)
    assert len(sink.rows) == 6


KILLED = """
import os, signal, sys
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

def copy(item):
    if str(item["k"]) == os.environ.get("kill_at".upper()):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"a": item["a"]}

source, target = (SQLiteStore("test.db", name, key="k") for name in ("source", "target"))
builder = MapBuilder.from_function(copy, source, target, chunk_size=2, version=sys.argv[1])
report = builder.run(chunks=1, **{name: True for name in sys.argv[2:]})
print(report.built, report.same)
"""


@pytest.mark.parametrize(
    ("killed", "resumed"), [(["2"], ["2"]), (["1", "full"], ["1", "retry_failed"])]
)
def test_a_killed_rebuild_goes_on_where_it_stopped(sqlite, tmp_path, killed, resumed):
    sqlite("source", key="k").update(docs())
    (tmp_path / "job.py").write_text(KILLED)

    def run(arguments, **environment):
        return command("job.py", *arguments, cwd=tmp_path, env=environment, program=sys.executable)

    assert run(["1"]).stdout == f"6 0{os.linesep}"
    assert run(killed, KILL_AT="4").returncode == -signal.SIGKILL
    assert run(resumed).stdout == f"2 2{os.linesep}"
