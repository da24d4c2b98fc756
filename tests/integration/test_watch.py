"""Builders under a watch, in this process and without Prefect."""

import logging
import os
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from prefect_builders import (
    Builder,
    BuildFailed,
    ConfigurationError,
    FlatMapBuilder,
    GroupBuilder,
    Lookup,
    MapBuilder,
)
from prefect_builders.engine.options import Options
from prefect_builders.engine.template.writer import ResultWriter
from prefect_builders.errors import Superseded
from prefect_builders.loading.runnables import runnable_of
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import JSONStore
from prefect_builders.watch import builder_loop
from prefect_builders.watch.watcher import Watcher
from tests.support.servers import wait_for


class Scale(MapBuilder):
    """Each call leaves a line in `seen`. An item fails while the file `fail-KEY` exists."""

    def __init__(self, source, target, folder, factor=2, **kwargs):
        self.folder, self.factor = str(folder), factor
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        with Path(self.folder, "seen").open("a") as seen:
            print(item["k"], os.getpid(), time.monotonic(), file=seen)
        if Path(f"{self.folder}/fail-{item['k']}").exists():
            raise ConnectionError("no price")
        return {"a": self.factor * item["a"], "g": item["g"]}


class Total(GroupBuilder):
    def unary_function(self, items):
        return {"a": sum(item["a"] for item in items)}


def items(keys, a=None):
    return [{"k": k, "a": k + 1 if a is None else a, "g": k % 2, "last_updated": 1} for k in keys]


def held(store, by="k"):
    return {doc[by]: doc.get("a") for doc in store.query()}


def seen(folder):
    lines = (folder / "seen").read_text().splitlines()
    return [(int(k), int(pid), float(at)) for k, pid, at in map(str.split, lines)]


@contextmanager
def watching(*builders, poll=0.1):
    """Gives a function that waits for a condition, or raises what ended the watch."""
    with Watcher(runnable_of(builders), Options(workers=1, retry_delay=0.2), poll) as watcher:

        def until(condition):
            return wait_for(lambda: watcher.wait(0) or condition())

        until.watcher = watcher
        yield until


def errors(until, at=0):
    report = until.watcher.snapshots()[at].report
    return " ".join(report.errors) if report else ""


@pytest.mark.parametrize("kind", ["sqlite", "replicated"])
def test_a_pipeline_follows_edits_moves_and_deletes_on_warm_workers(kind, request, tmp_path):
    store = request.getfixturevalue(kind)
    source, middle, sums = store("s", key="k"), store("m", key="k"), store("t", key="g")
    source.update(items(range(6)))
    builders = Total(middle, sums, ["g"]), Scale(source, middle, tmp_path, delete_orphans=True)
    with watching(*builders, poll=10**6) as until:
        until(lambda: held(sums, "g") == {0: 18, 1: 24})
        source.update(items([2], a=100))  # which leaves last_updated alone
        until(lambda: held(sums, "g") == {0: 212, 1: 24})
        source.update([{**items([2], a=100)[0], "g": 1}])
        source.remove_docs({"k": 0})
        until(lambda: held(sums, "g") == {0: 10, 1: 224})
        until(lambda: [each.lag for each in until.watcher.snapshots()] == [0, 0])
    assert sorted(k for k, _, _ in seen(tmp_path)) == [0, 1, 2, 2, 2, 3, 4, 5]
    (worker,) = {pid for _, pid, _ in seen(tmp_path)}
    assert worker != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
    assert [builder.plan().to_build for builder in builders] == [0, 0]


def test_a_burst_of_edits_is_built_a_few_times_a_second(sqlite, tmp_path):
    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items([0]))
    with watching(Scale(source, target, tmp_path)) as until:
        until(lambda: held(target))
        began = time.monotonic()
        for a in range(100):
            source.update(items([0], a))
            time.sleep(0.01)
        seconds = time.monotonic() - began
        until(lambda: held(target) == {0: 198})
    assert len(seen(tmp_path)) <= 4 + 5 * seconds


def test_a_failing_item_backs_off_holds_up_nothing_and_heals(sqlite, tmp_path):
    source, middle, sums = sqlite("s", key="k"), sqlite("m", key="k"), sqlite("t", key="g")
    source.update(items(range(6)))
    scale = Scale(source, middle, tmp_path, delete_orphans=True)

    def attempts():
        return [at for k, _, at in seen(tmp_path) if k == 2][1:]

    with watching(scale, Total(middle, sums, ["g"])) as until:
        until(lambda: held(sums, "g") == {0: 18, 1: 24})
        (tmp_path / "fail-2").touch()
        source.update(items([2], a=100))
        until(lambda: until.watcher.snapshots()[0].state == "1 failing")
        source.update(items([1], a=50))
        source.remove_docs({"k": 0})
        until(lambda: held(sums, "g") == {0: 16, 1: 120} and 0 not in held(middle))
        until(lambda: len(attempts()) >= 4)
        (tmp_path / "fail-2").unlink()
        until(lambda: held(sums, "g") == {0: 210, 1: 120})
        until(lambda: until.watcher.snapshots()[0].report.ok)
    first, second, third, fourth = attempts()[:4]
    assert (second - first >= 0.2, third - second >= 0.4, fourth - third >= 0.8) == (True,) * 3


def test_a_new_failure_has_waits_of_its_own(sqlite, tmp_path):
    class Slow(Scale):
        def unary_function(self, item):
            time.sleep(2 if item["k"] == 0 else 0)  # so that its second failure earns a long wait
            return super().unary_function(item)

    def attempts(key):
        return [at for k, _, at in seen(tmp_path) if k == key]

    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items(range(2)))
    (tmp_path / "fail-0").touch()
    with watching(Slow(source, target, tmp_path)) as until:
        until(lambda: held(target).get(1) and len(attempts(0)) == 2)
        (tmp_path / "fail-1").touch()
        source.update(items([1], a=100))
        until(lambda: len(attempts(1)) >= 4)
        (tmp_path / "fail-1").unlink()
        until(lambda: held(target)[1] == 200)
    assert len(attempts(0)) == 2


def test_with_retry_failed_off_only_an_edit_brings_another_attempt(sqlite, tmp_path):
    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items(range(2)))
    (tmp_path / "fail-0").touch()
    with watching(Scale(source, target, tmp_path, retry_failed=False)) as until:
        for a in range(5):
            source.update(items([1], a))
            until(lambda a=a: held(target).get(1) == 2 * a)
    assert [k for k, _, _ in seen(tmp_path)].count(0) == 1


@pytest.mark.parametrize("upstream_is", ["watched", "run beside"])
def test_a_failed_check_holds_back_what_is_downstream(upstream_is, sqlite, tmp_path):
    def none_negative(target):
        time.sleep(0.3)  # long enough for a round downstream
        return not target.count({"a": {"$lt": 0}})

    def edit(a):
        source.update(items([2], a))
        with suppress(BuildFailed):
            return upstream_is == "watched" or scale.run()

    source, sums = sqlite("s", key="k"), sqlite("t", key="g")
    source.update(items(range(6)))
    scale = Scale(source, sqlite("m", key="k"), tmp_path, checks=[none_negative])
    scale.run()
    total = Total(sqlite("m", key="k"), sums, ["g"])
    with watching(*[scale] * (upstream_is == "watched"), total) as until:
        until(lambda: held(sums, "g") == {0: 18, 1: 24})
        until(lambda: not any(each.lag for each in until.watcher.snapshots()))
        edit(-100)
        until(lambda: "failed the check none_negative" in errors(until, -1))
        assert held(sums, "g") == {0: 18, 1: 24}
        edit(100)
        until(lambda: held(sums, "g") == {0: 212, 1: 24})


def test_look_ups_and_undeclared_reads_stay_right(sqlite):
    orders, names, rates = (sqlite(name, key="k") for name in ("orders", "names", "rates"))
    orders.update(items(range(2)))
    names.update([{"k": 0, "name": "Ada"}])
    rates.update([{"k": 0, "rate": 2}])
    kept = {}

    def view(order, customer):
        if not kept:
            kept.update(rates.query_one())
        return {"a": [customer and customer["name"], order["a"] * kept["rate"]]}

    target, lookups = sqlite("t", key="k"), {"customer": Lookup(names, on="g")}
    builder = MapBuilder.from_function(view, orders, target, lookups=lookups)
    with watching(builder, poll=10**6) as until:
        until(lambda: held(target) == {0: ["Ada", 2], 1: [None, 4]})
        names.update([{"k": 0, "name": "Eve"}, {"k": 1, "name": "Bo"}])
        until(lambda: held(target) == {0: ["Eve", 2], 1: ["Bo", 4]})
        rates.update([{"k": 0, "rate": 10}])
        until(lambda: held(target) == {0: ["Eve", 10], 1: ["Bo", 20]})


def test_map_reduce_and_a_hand_written_builder(sqlite):
    class Copy(Builder):
        def get_items(self):
            return list(self.sources[0].query())

        def update_targets(self, items):
            self.targets[0].update([{"g": item["g"], "a": item["a"]} for item in items])

    source, sums, copy = sqlite("s", key="k"), sqlite("t", key="g"), sqlite("c", key="g")
    source.update(items(range(6)))
    reduce = MapReduceBuilder(
        source, sums, [lambda doc: [(doc["g"], doc["a"])]], lambda _, values: {"a": sum(values)}
    )
    with watching(reduce, Copy(sums, copy)) as until:
        until(lambda: held(copy, "g") == {0: 9, 1: 12})
        source.update(items([2], a=100))
        until(lambda: held(copy, "g") == {0: 106, 1: 12})


def test_without_a_feed_it_polls_and_says_so_once(tmp_path, mongo, caplog):
    file, target = tmp_path / "s.jsonl", mongo("t", key="k")
    file.write_text('{"k": 0, "a": 1, "g": 0, "last_updated": "2026-01-01"}\n')
    with watching(Scale(JSONStore(file, key="k"), target, tmp_path)) as until:
        until(lambda: held(target) == {0: 2})
        file.write_text('{"k": 0, "a": 50, "g": 0, "last_updated": "2026-01-02"}\n')
        until(lambda: held(target) == {0: 100})
        until(lambda: until.watcher.snapshots()[0].state == "polling")
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "polls every 0.1 s" in warning
    assert "a JSON file keeps no record of its changes" in warning


def test_a_source_that_is_emptied_bit_by_bit_meets_max_delete(sqlite, tmp_path):
    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items(range(400)))
    with watching(Scale(source, target, tmp_path, delete_orphans=True)) as until:
        for left in (400, 310, 220):
            source.remove_docs({"k": {"$gte": left}})
            until(lambda left=left: target.count() == left)
            until(lambda: not until.watcher.snapshots()[0].lag)
        source.remove_docs({"k": {"$gte": 130}})
        assert "270 of its 400 items" in until(lambda: errors(until))
        assert target.count() == 220

        beside = Scale(sqlite("s", key="k"), sqlite("t", key="k"), tmp_path, delete_orphans=True)
        beside.run(allow_deletes=True)
        until(lambda: not errors(until))
        source.remove_docs({"k": 0})
        until(lambda: target.count() == 129)


def test_a_lookup_that_is_emptied_bit_by_bit_meets_max_delete(sqlite):
    source, names, target = (sqlite(name, key="k") for name in "snt")
    source.update(items(range(400)))
    names.update(items(range(400)))
    builder = MapBuilder.from_function(
        lambda item, name: {"a": name and 1}, source, target, lookups={"name": Lookup(names, "k")}
    )
    with watching(builder) as until:
        for left in (400, 310, 220):
            names.remove_docs({"k": {"$gte": left}})
            until(lambda left=left: target.count({"a": 1}) == left)
            until(lambda: not until.watcher.snapshots()[0].lag)
        names.remove_docs({"k": {"$gte": 130}})
        assert "270 of its 400 documents" in until(lambda: errors(until))
        assert target.count({"a": 1}) == 220


def test_runs_of_a_flat_map_beside_its_watch_are_green(replicated):
    def twice():
        source, target = replicated("s", key="k"), replicated("t", key="k")
        return FlatMapBuilder.from_function(lambda item: [item] * (item["a"] % 4), source, target)

    source = replicated("s", key="k")
    source.update(items(range(50)))
    with watching(twice()) as until:
        until(lambda: until.watcher.snapshots()[0].report)
        for a in range(8):
            source.update(items(range(50), a))
            report = twice().run()
            assert report.ok, report.summary()
        until(lambda: twice().target.count() == 150)


def test_it_is_safe_beside_a_run_and_gives_way_to_other_code(sqlite, tmp_path):
    def scale(factor):
        return Scale(sqlite("s", key="k"), sqlite("t", key="k"), tmp_path, factor)

    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items(range(20)))
    with watching(scale(2)) as until:
        until(lambda: until.watcher.snapshots()[0].report)
        for a in range(10):
            source.update(items(range(20), a))
            scale(2).run(full=True)
        until(lambda: held(target) == dict.fromkeys(range(20), 18))
        until(lambda: not until.watcher.snapshots()[0].lag)

        scale(3).run()
        source.update(items([0], a=1))
        with pytest.raises(Superseded, match="other code"):
            until(lambda: False)
    assert held(target) == dict.fromkeys(range(20), 27)


def test_it_mends_what_a_slow_run_wrote_over_without_waiting_for_news(
    sqlite, tmp_path, monkeypatch
):
    monkeypatch.setattr(builder_loop, "QUIET_SECONDS", 10**6)
    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items([0]))
    store = ResultWriter.store

    def overtaken(writer, results):
        source.update(items([0], a=100))
        until(lambda: held(target) == {0: 200} and not until.watcher.snapshots()[0].lag)
        return store(writer, results)

    with watching(Scale(source, target, tmp_path)) as until:
        until(lambda: held(target))
        monkeypatch.setattr(ResultWriter, "store", overtaken)
        Scale(sqlite("s", key="k"), sqlite("t", key="k"), tmp_path).run(full=True)
        until(lambda: held(target) == {0: 200})
    assert len(seen(tmp_path)) == 4


def test_a_mistake_ends_it_only_if_no_builder_can_start(sqlite, tmp_path):
    source, good = sqlite("s", key="k"), sqlite("t", key="k")
    source.update(items([0]))
    wrong = Scale(sqlite("missing", key="k"), sqlite("u", key="k"), tmp_path, name="wrong")
    with watching(wrong) as until, pytest.raises(ConfigurationError, match="missing"):
        until(lambda: False)
    with watching(wrong, Scale(source, good, tmp_path)) as until:
        until(lambda: held(good) and errors(until))
        wrong.source.update(items([1]))
        until(lambda: held(wrong.target) == {1: 4})
    assert Counter(k for k, _, _ in seen(tmp_path)) == {0: 1, 1: 1}
