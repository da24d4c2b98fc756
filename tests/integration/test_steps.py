"""A run in steps. Each step gets a builder of its own, as it would on another machine."""

from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

import pytest

from prefect_builders import BuildFailed, ConfigurationError, FlatMapBuilder, MapBuilder, limits
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk, prechunk_next
from prefect_builders.engine.steps.process import process
from prefect_builders.errors import HeldBack
from prefect_builders.incremental import ledger
from prefect_builders.incremental.manifest.check_results import check_records_on
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import JSONStore, MemoryStore, SQLiteStore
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
    values = {name.split("/")[-1] for name in left if "/value/" in name}
    notes = {"note"} if issubclass(kind, Double) else set()  # for a hand-written builder's status
    assert values == {"plan", "report", "result"} | notes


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
    report = finalize(make(), plan.run)  # a failed item holds back no removal
    assert (report.ok, report.deleted, pair[1].count()) == (False, 1, 11)

    edit(pair[0], 11, a=7)
    assert process(make(), plan.run, 2).ok
    report = finalize(make(), plan.run)
    assert (report.ok, report.built, report.unchanged, report.deleted) == (True, 2, 9, 0)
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


@pytest.mark.parametrize("settings", [{}, {"cache_on": ["k"]}, {"rate_limit": 10_000}])
def test_a_broken_builder_stops_early(pair, settings):
    pair[0].update([{"k": k} for k in range(300)])
    plan = prechunk(Multiply(*pair, **settings), replace(OPTIONS, chunks=1))
    report = process(Multiply(*pair, **settings), plan.run, 1)
    assert (report.ok, report.failed, report.unfinished) == (False, 24, 276)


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
    monkeypatch.setattr(limits, "LEDGER_PART_BYTES", 4)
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


@pytest.mark.parametrize(("settings", "count"), [({"batch_size": 5}, 30), ({"cache_on": ["g"]}, 2)])
def test_the_steps_make_no_more_calls_than_one_run(pair, settings, count):
    pair[0].update(docs(150))  # enough for a trial

    def make():
        if "batch_size" in settings:
            return MapBuilder.from_batch_function(lambda batch: batch, *pair, **settings)
        return MapBuilder.from_function(lambda item: {}, *pair, **settings)

    _, report = in_steps(make, replace(OPTIONS, workers=2))
    assert (report.built, report.calls) == (150, count)


@pytest.mark.parametrize("kind", [Multiply, ChunkedDouble, Double])
def test_a_failed_check_fails_the_last_step(pair, kind):
    _, report = in_steps(lambda: kind(*pair, checks=[lambda target: target.count() > 12]))
    assert (report.ok, report.built, len(report.failed_checks)) == (False, 12, 1)


def test_a_chunk_that_writes_after_the_checks_leaves_the_target_unchecked(pair):
    make = partial(Multiply, *pair, checks=[lambda target: True])
    plan = prechunk(make(), OPTIONS)
    assert not finalize(make(), plan.run).ok
    process(make(), plan.run, 1)
    assert [record.unchecked for record in check_records_on(pair[1])] == [True]


def test_finalizing_again_does_not_forget_items_that_overwrote_each_other(pair):
    class Clashing(FlatMapBuilder):
        def unary_function(self, item):
            return [{"k": item["k"] % 11}]

    plan, report = in_steps(lambda: Clashing(*pair))
    again = finalize(Clashing(*pair), plan.run)
    assert [(each.ok, each.failed) for each in (report, again)] == [(False, 1)] * 2


def totals(source, target, factor=1, **settings):
    emit, total = lambda doc: [(doc["g"], factor * doc["a"])], lambda g, each: {"sum": sum(each)}
    return MapReduceBuilder(source, target, [emit], total, **settings)


def test_pairs_from_another_mapper_are_not_reduced(pair, mongo):
    make = partial(totals, pair[0], sums := mongo("sums", key="g"))
    process_all(make, first := prechunk(make(), OPTIONS))
    second = prechunk_next(make(), first.run)
    steps = [
        lambda builder: finalize(builder, first.run),
        lambda builder: prechunk_next(builder, first.run),
        lambda builder: process(builder, second.run, 1),
        lambda builder: finalize(builder, second.run),
    ]
    for step in steps:
        with pytest.raises(ConfigurationError, match="is not as it was"):
            step(make(factor=10))
    make(factor=10).run(limit=5)
    for step in steps:
        with pytest.raises(ConfigurationError, match="plan no longer holds"):
            step(make())
    assert sums.count() == 0


def test_finalizing_a_finished_map_reduce_again_writes_nothing(pair, mongo):
    make = partial(totals, pair[0], sums := mongo("sums", key="g"))
    plan, report = in_steps(make)
    make(factor=10).run(limit=5)
    assert finalize(make(factor=10), plan.run).numbers() == report.numbers()
    assert column(sums, "sum") == {0: 36, 1: 42}


def test_an_edit_outside_the_query_does_not_hide_how_reducing_ended(pair, mongo):
    make = partial(totals, pair[0], mongo("sums", key="g"))
    process_all(make, plan := prechunk(make(), replace(OPTIONS, query={"k": {"$lt": 12}})))
    plan = prechunk_next(make(), plan.run)
    pair[0].update(docs(13)[12])
    report = finalize(make(), plan.run)
    assert (report.ok, report.failed_chunks) == (False, 2)


def test_a_late_chunk_does_not_undo_a_run_with_newer_code(pair):
    plan = prechunk(Multiply(*pair), OPTIONS)
    Multiply(*pair, multiplier=3).run()
    with pytest.raises(ConfigurationError, match="plan no longer holds"):
        process(Multiply(*pair), plan.run, 1)
    assert column(pair[1], "a") == {k: 3 * k + 3 for k in range(12)}


def test_a_late_chunk_replaces_all_that_another_run_made_of_its_items(pair):
    class Repeat(FlatMapBuilder):
        def unary_function(self, item):
            return [{"of": item["k"]}] * item["a"]

    plan = prechunk(Repeat(*pair), OPTIONS)
    Repeat(*pair).run()
    edit(pair[0], 5, a=1)
    process_all(lambda: Repeat(*pair), plan)
    assert (pair[1].count({"of": 5}), finalize(Repeat(*pair), plan.run).ok) == (1, True)


@pytest.mark.parametrize("kind", [Multiply, ChunkedDouble])
def test_a_chunk_is_held_back_by_a_check_that_failed_after_planning(pair, mongo, kind):
    def upstream():
        return Multiply(*pair, checks=[lambda target: target.count({"a": {"$lt": 0}}) == 0])

    upstream().run()
    plan = prechunk(kind(pair[1], last := mongo("last", key="k")), OPTIONS)
    edit(pair[0], 0, a=-1)
    with suppress(BuildFailed):
        upstream().run()
    with pytest.raises(HeldBack):
        process(kind(pair[1], last), plan.run, 1)
    assert last.count() == 0


def test_a_plan_that_archives_is_not_finalized_by_a_builder_that_deletes(pair):
    Multiply(*pair, archive=True).run()
    pair[0].remove_docs({"k": {"$gt": 0}})
    plan = prechunk(Multiply(*pair, archive=True), OPTIONS)
    with pytest.raises(ConfigurationError, match="is not as it was"):
        finalize(Multiply(*pair, delete_orphans=True), plan.run)
    assert pair[1].count() == 12


@pytest.mark.parametrize("processed", [False, True])
def test_a_source_that_is_dropped_between_the_steps_costs_no_document(tmp_path, processed):
    def make():
        files = (tmp_path / name for name in ("source.db", "target.db"))
        return Multiply(
            *(SQLiteStore(file, "items", key="k") for file in files), delete_orphans=True
        )

    with closing(make().source) as source:
        source.update(docs(12))
    make().run()
    plan = prechunk(make(), replace(OPTIONS, chunks=1, full=True))
    if processed:
        process_all(make, plan)
    for file in tmp_path.glob("source.db*"):
        file.unlink()
    assert process(make(), plan.run, 1).ok == processed
    with pytest.raises(ConfigurationError, match="does not exist"):
        finalize(make(), plan.run)
    with closing(make().target) as target:
        assert column(target, "a") == DOUBLED


def test_the_builder_that_planned_can_finalize_as_in_a_fan_out(pair):
    class Counting(ChunkedDouble):
        def prechunk(self, number_splits):
            self.keys = self.source.distinct("k")
            return [{"query": {"k": key}} for key in self.keys]

    plan = prechunk(parent := Counting(*pair), OPTIONS)
    process_all(lambda: Counting(*pair), plan)
    assert finalize(parent, plan.run).built == 12


def test_the_phases_of_a_map_reduce_that_cannot_be_split_have_one_code(pair, mongo):
    def make(factor=1):
        builder = totals(pair[0], mongo("sums", key="g"), factor)
        builder.build_mode = "one process"
        return builder

    plan = prechunk(make(), OPTIONS)
    with pytest.raises(ConfigurationError, match="is not as it was"):
        process(make(10), plan.run, 1)
    process_all(make, plan)
    with pytest.raises(ConfigurationError, match="is not as it was"):
        finalize(make(10), plan.run)
    make(10).run(limit=5)
    with pytest.raises(ConfigurationError, match="plan no longer holds"):
        finalize(make(), plan.run)
    assert make().target.count() == 0
    assert (in_steps(make)[1].ok, column(make().target, "sum")) == (True, {0: 36, 1: 42})


def test_a_plan_does_not_hold_again_when_an_edit_that_ran_is_undone(pair):
    process_all(partial(Multiply, *pair), plan := prechunk(Multiply(*pair), OPTIONS))
    Multiply(*pair, multiplier=3).run()
    Multiply(*pair).run(limit=1)
    with pytest.raises(ConfigurationError, match="plan no longer holds"):
        finalize(Multiply(*pair), plan.run)


@pytest.mark.parametrize("settings", [{}, {"cache_on": ["k"]}])
def test_results_from_a_passing_state_of_a_store_are_not_kept(pair, mongo, settings):
    (rates := mongo("rates", key="k")).update({"k": 0, "rate": 2})

    def make():
        return MapBuilder.from_function(
            lambda doc: {"a": rates.query_one()["rate"]}, *pair, **settings
        )

    plan = prechunk(make(), OPTIONS)
    rates.update({"k": 0, "rate": 3})
    process_all(make, plan)
    rates.update({"k": 0, "rate": 2})
    assert (make().run().ok, set(column(pair[1], "a").values())) == (True, {2})


def test_retrying_failures_builds_afresh_after_a_complete_run(pair):
    make, retry = partial(ChunkedDouble, *pair), replace(OPTIONS, retry_failed=True)
    in_steps(make)
    edit(pair[0], 0, a=50)
    assert (in_steps(make, retry)[1].built, column(pair[1], "a")[0]) == (12, 100)


def test_retrying_failures_finalizes_the_run_that_it_resumed(pair, calls):
    make = partial(ChunkedDouble, *pair, hook=lambda step, _: calls.add(step))
    process(make(), prechunk(make(), OPTIONS).run, 1)
    retry = prechunk(make(), replace(OPTIONS, retry_failed=True))
    other = prechunk(make(), OPTIONS)
    process_all(make, retry)
    assert finalize(make(), retry.run).ok
    process_all(make, other)
    assert (finalize(make(), other.run).built, calls.counts()["finalize"]) == (12, 2)


def test_an_orphan_that_returns_as_another_item_goes_is_counted_from_the_feeds(sqlite):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs(12))
    make = partial(Multiply, source, target, delete_orphans=False)
    make().run()
    source.remove_docs({"k": 0})
    edit(source, 1, a=50)
    plan = prechunk(make(), OPTIONS)
    source.update(docs(1))
    source.remove_docs({"k": 1})
    process_all(make, plan)
    finalize(make(), plan.run)
    report = make().run()
    assert (report.built + report.unchanged, report.orphans) == (11, 1)


def test_a_failure_that_another_run_logs_between_the_steps_is_counted_once(sqlite):
    source, target = sqlite("source", key="k"), sqlite("target", key="k")
    source.update(docs(12))
    make = partial(Twice, source, target)
    make().run()
    plan = prechunk(make(), OPTIONS)
    source.update({"k": 12, "a": None})
    make().run()
    finalize(make(), plan.run)
    report = make().run()
    assert (report.unchanged, report.failed) == (12, 1)
