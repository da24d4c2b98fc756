"""A run in steps. Each step gets a builder of its own, as it would on another machine."""

from dataclasses import replace
from datetime import datetime

import pytest

from prefect_builders import BuildFailed, ConfigurationError, FlatMapBuilder, MapBuilder
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk, prechunk_next
from prefect_builders.engine.steps.process import process
from prefect_builders.incremental import ledger
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import JSONStore, MemoryStore
from tests.support.shop import ChunkedDouble, Double, Multiply, Sum, column, contents, docs, edit

OPTIONS = Options(chunks=2, workers=1, retries=0)
DOUBLED = {k: 2 * k + 2 for k in range(12)}


@pytest.fixture
def pair(mongo):
    source = mongo("source", key="k")
    source.update(docs(12))
    return source, mongo("target", key="k")


def process_all(make, plan):
    return [process(make(), plan.run, n) for n in range(1, plan.chunks + 1)]


def in_steps(make, options=OPTIONS):
    plan = prechunk(make(), options)
    process_all(make, plan)
    return plan, finalize(make(), plan.run)


class Twice(FlatMapBuilder):
    def unary_function(self, item):
        return [{"a": item["a"]}, {"a": -item["a"]}]


@pytest.mark.parametrize(
    ("kind", "chunks"), [(Sum, 2), (Twice, 2), (ChunkedDouble, 2), (Double, 1)]
)
def test_the_steps_give_what_a_serial_run_gives(pair, mongo, kind, chunks):
    expected = kind(pair[0], serial := mongo("serial", key="k")).run()
    plan, report = in_steps(lambda: kind(*pair))
    assert (plan.chunks, report.ok, report.built) == (chunks, True, expected.built)
    assert contents(pair[1]) == contents(serial)
    assert finalize(kind(*pair), plan.run).numbers() == report.numbers()
    assert process(kind(*pair), plan.run, 1).ok
    left = pair[1].sibling(ledger.SUFFIX, ledger.KEY).distinct(ledger.KEY)
    assert sorted(name.split("/")[-1] for name in left if "/value/" in name) == ["plan", "report"]


def test_nothing_is_deleted_until_every_chunk_is_done(pair):
    def make():
        return Multiply(*pair, delete_orphans=True)

    make().run()
    pair[0].remove_docs({"k": 0})
    edit(pair[0], 1, a=50)
    edit(pair[0], 11, a=None)
    plan = prechunk(make(), OPTIONS)
    assert process(make(), plan.run, 1).ok
    report = finalize(make(), plan.run)
    assert (report.ok, report.errors, pair[1].count()) == (False, ("chunk 2/2 is not done",), 12)

    assert [failure.key for failure in process(make(), plan.run, 2).failures] == [11]
    assert (finalize(make(), plan.run).ok, pair[1].count()) == (False, 12)

    edit(pair[0], 11, a=7)
    assert process(make(), plan.run, 2).ok
    report = finalize(make(), plan.run)
    assert (report.ok, report.built, report.unchanged, report.deleted) == (True, 2, 9, 1)
    assert column(pair[1], "a") == {k: a for k, a in (DOUBLED | {1: 100, 11: 14}).items() if k}
    assert list(make().failures()) == []
    plan, report = in_steps(make)
    assert (plan.chunks, report.ok, report.unchanged) == (0, True, 11)


@pytest.mark.parametrize("hand_written", [False, True])
def test_a_chunk_that_is_run_again_does_only_what_is_left(pair, calls, hand_written):
    def hook(step, value):
        if step == "finalize" or (step == "process" and calls.add(value) == 1 and value == 4):
            calls.add(step)
            assert step == "finalize"

    def double(item):
        hook("process", item["k"])
        return {"a": 2 * item["a"]}

    def make():
        if hand_written:
            return ChunkedDouble(*pair, hook=hook)
        return MapBuilder.from_function(double, *pair)

    plan = prechunk(make(), replace(OPTIONS, chunks=3))
    assert sorted(report.ok for report in process_all(make, plan)) == [False, True, True]
    assert not finalize(make(), plan.run).ok
    assert all(report.ok for report in process_all(make, plan))
    assert finalize(make(), plan.run).built == 12
    once = {str(k): 1 for k in range(12)} | {"process": 1}
    assert calls.counts() == once | {"4": 2} | ({"finalize": 1} if hand_written else {})
    assert column(pair[1], "a") == DOUBLED


def test_a_broken_builder_stops_early(pair):
    pair[0].update([{"k": k} for k in range(300)])
    plan = prechunk(Multiply(*pair), replace(OPTIONS, chunks=1))
    report = process(Multiply(*pair), plan.run, 1)
    assert (report.ok, report.failed, report.unfinished) == (False, 25, 275)


@pytest.mark.parametrize("spread_both", [False, True])
def test_both_phases_of_a_map_reduce(pair, mongo, spread_both):
    def make():
        emit, total = lambda doc: [(doc["g"], doc["a"])], lambda g, values: {"sum": sum(values)}
        return MapReduceBuilder(pair[0], mongo("sums", key="g"), [emit], total)

    plan = prechunk(make(), OPTIONS)
    with pytest.raises(BuildFailed, match="chunk 1/2 is not done"):
        prechunk_next(make(), plan.run)
    process_all(make, plan)
    if spread_both:
        plan = prechunk_next(make(), plan.run)
        assert [report.built for report in process_all(make, plan)] == [1, 1]
    report = finalize(make(), plan.run)
    assert (report.ok, report.mapped, report.built) == (True, 12, 2)
    assert column(make().target, "sum") == {0: 36, 1: 42}


@pytest.mark.parametrize("narrowing", [{"limit": 5}, {"query": {"k": {"$lt": 5}}}])
def test_a_map_reduce_publishes_no_totals_of_a_part(pair, mongo, narrowing):
    def make():
        emit, total = lambda doc: [(doc["g"], doc["a"])], lambda g, values: {"sum": sum(values)}
        return MapReduceBuilder(pair[0], mongo("sums", key="g"), [emit], total)

    process_all(make, plan := prechunk(make(), replace(OPTIONS, **narrowing)))
    plan = prechunk_next(make(), plan.run)
    assert (plan.chunks, plan.stage) == (0, plan.stages)
    report = finalize(make(), plan.run)
    assert (report.mapped, report.unfinished, make().target.count()) == (5, 7, 0)


def test_other_code_other_stores_and_a_later_run_are_refused(pair, mongo):
    plan = prechunk(Multiply(*pair), OPTIONS)
    with pytest.raises(ConfigurationError, match="It differs in: parameter multiplier"):
        process(Multiply(*pair, multiplier=3), plan.run, 1)
    with pytest.raises(ConfigurationError, match="it has other stores"):
        process(Multiply(mongo("other", key="k"), pair[1]), plan.run, 1)
    with pytest.raises(ConfigurationError, match="chunks 1 to 2, and no chunk 0"):
        process(Multiply(*pair), plan.run, 0)
    with pytest.raises(ConfigurationError, match="has no run 'typo'"):
        finalize(Multiply(*pair), "typo")
    assert pair[1].count() == 0
    Multiply(*pair, multiplier=3).run()
    with pytest.raises(ConfigurationError, match="plan no longer holds"):
        finalize(Multiply(*pair), plan.run)


class Sweeping(ChunkedDouble):
    """Its finalize would delete all that chunks with an earlier start had written."""

    def __init__(self, *stores):
        super().__init__(*stores)
        self.started = datetime.now()

    def update_targets(self, items):
        super().update_targets([item | {"at": self.started} for item in items])

    def finalize(self):
        self.target.remove_docs({"at": {"$lt": self.started}})


def test_a_value_that_differs_in_each_process_is_refused(pair):
    plan = prechunk(Sweeping(*pair), OPTIONS)
    with pytest.raises(ConfigurationError, match="attribute started"):
        process(Sweeping(*pair), plan.run, 1)


def test_every_step_uses_the_query_that_was_planned(pair):
    bounds = iter(range(6, 0, -1))
    _, report = in_steps(lambda: Multiply(*pair, query={"k": {"$lt": next(bounds)}}))
    assert (report.ok, report.gone, pair[1].distinct("k")) == (True, 0, list(range(6)))


def test_stores_in_memory_are_refused_and_a_file_to_read_is_not(pair, tmp_path):
    file = JSONStore(tmp_path / "items.jsonl", read_only=False, key="k")
    for stores in [(MemoryStore(key="k"), pair[1]), (pair[0], file)]:
        with pytest.raises(ConfigurationError, match="separate jobs cannot share it"):
            prechunk(Multiply(*stores), OPTIONS)
    file.update(docs(2))
    _, report = in_steps(lambda: Multiply(JSONStore(tmp_path / "items.jsonl", key="k"), pair[1]))
    assert report.built == 2


def test_a_long_value_and_an_entry_of_the_first_release(pair, monkeypatch):
    monkeypatch.setattr(ledger, "PART_BYTES", 4)
    store = pair[1].sibling(ledger.SUFFIX, ledger.KEY)
    old = {"format": 1, "run": "B/r", "at": datetime(2026, 1, 1), "state": "done", "digest": ""}
    store.update({"entry": "B/r/chunk/1", **old})
    book = ledger.Ledger(store, "B", "r")
    for data in (b"0123456789", b"abcde"):
        book.save_value("name", data)
        assert book.value("name") == data
    assert (book.built_by("chunk/1"), book.built_by("chunk/2")) == (0, None)


def test_the_next_run_goes_on_from_the_feed_positions_of_the_plan(replicated):
    source, target = replicated("source", key="k"), replicated("target", key="k")
    source.update(docs(12))
    plan = prechunk(Multiply(source, target), OPTIONS)
    process_all(lambda: Multiply(source, target), plan)
    source.update(source.query_one({"k": 3}) | {"a": 50})  # which only a feed can notice
    assert finalize(Multiply(source, target), plan.run).built == 12
    assert "read the change feeds" in str(Multiply(source, target).plan())
    _, report = in_steps(lambda: Multiply(source, target))
    assert (report.built, report.unchanged, column(target, "a")[3]) == (1, 11, 100)


def test_a_store_that_the_code_reads_may_change_between_the_steps(pair, mongo):
    (rates := mongo("rates", key="k")).update({"k": 0, "rate": 2})

    def make():
        return MapBuilder.from_function(lambda d: {"a": rates.query_one()["rate"]}, *pair)

    plan = prechunk(make(), OPTIONS)
    process(make(), plan.run, 1)
    rates.update({"k": 0, "rate": 3})
    process(make(), plan.run, 2)
    finalize(make(), plan.run)
    assert (in_steps(make)[1].built, set(column(pair[1], "a").values())) == (12, {3})


@pytest.mark.parametrize(("settings", "count"), [({"batch_size": 3}, 4), ({"cache_on": ["g"]}, 2)])
def test_the_steps_make_no_more_calls_than_one_run(pair, settings, count):
    def make():
        if "batch_size" in settings:
            return MapBuilder.from_batch_function(lambda batch: batch, *pair, **settings)
        return MapBuilder.from_function(lambda item: {}, *pair, **settings)

    _, report = in_steps(make, replace(OPTIONS, workers=2))
    assert (report.built, report.calls) == (12, count)


@pytest.mark.parametrize("kind", [Multiply, ChunkedDouble, Double])
def test_a_failed_check_fails_the_last_step(pair, kind):
    _, report = in_steps(lambda: kind(*pair, checks=[lambda target: target.count() > 12]))
    assert (report.ok, report.built, len(report.failed_checks)) == (False, 12, 1)


def test_finalizing_again_does_not_forget_items_that_overwrote_each_other(pair):
    class Clashing(FlatMapBuilder):
        def unary_function(self, item):
            return [{"k": item["k"] % 11}]

    plan, report = in_steps(lambda: Clashing(*pair))
    again = finalize(Clashing(*pair), plan.run)
    assert [(each.ok, each.failed) for each in (report, again)] == [(False, 1)] * 2
