"""What a run does to a builder's values is no change, and what the user does is."""

import decimal
import gc
import itertools
import weakref
from functools import cached_property

import pytest

from prefect_builders import MapBuilder
from prefect_builders.incremental.fingerprint import discounting_changes, fingerprint
from prefect_builders.incremental.fingerprint.parameters import clone
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import docs

CACHE = {}
MODEL = None


def model():
    global MODEL
    MODEL = MODEL or (lambda n: n + 1)
    return MODEL


class Busy(MapBuilder):
    calls = 0

    def __init__(self, factor=2):
        self.factor, self.seen, self.numbers, self.table = factor, [], itertools.count(), None
        super().__init__(MemoryStore(), MemoryStore())

    def connect(self):
        self.session = object(), id(self)
        if self.table is None:
            self.table = {"a": 1}

    @cached_property
    def loaded(self):
        return [1, 2]

    def unary_function(self, item):
        self.calls += 1
        Busy.calls += 1
        self.last = item
        self.seen.append(next(self.numbers))
        CACHE[len(CACHE)] = model()
        return self.factor, self.last, self.session, self.table, self.loaded


def of(builder):
    return fingerprint(builder, {}).digest


def run(builder):
    with discounting_changes(builder):
        builder.connect()
        builder.unary_function({"a": 1})


def test_caches_counters_and_connections_are_discounted():
    builder = Busy()
    before = of(builder)
    for _ in range(3):
        run(builder)
        assert of(builder) == of(clone(builder)) == of(Busy()) == before


def test_what_the_user_assigns_between_runs_is_noticed():
    builder = Busy()
    run(builder)
    builder.factor = 3
    changed = of(builder)
    assert changed == of(Busy(3)) != of(Busy())
    run(builder)
    assert of(builder) == changed
    builder.table["a"] = 2
    assert of(builder) != changed


def test_what_connect_always_assigns_never_counts():
    builder = Busy()
    builder.table = {}
    before = of(builder)
    builder.connect()
    assert of(builder) == before


def test_builders_may_share_a_list_and_a_counter():
    def make(seen):
        def function(item):
            nonlocal count
            count += 1
            seen.append(item)

        return MapBuilder.from_function(function, MemoryStore(), MemoryStore())

    count, seen = 0, []
    before = of(make(seen))
    for _ in range(2):
        run(make(seen))
        assert of(make(seen)) == before
    seen.append("by the user")
    assert of(make(seen)) != before


def test_nothing_is_kept_alive():
    builder = Busy()
    with discounting_changes(builder):
        builder.seen.append(result := Busy())
        builder.table = {}
    gone = weakref.ref(builder), weakref.ref(result)
    del builder, result
    gc.collect()
    run(Busy())
    gc.collect()
    assert [each() for each in gone] == [None, None]


def test_a_plan_and_every_later_run_agree():
    class Connected(MapBuilder):
        def connect(self):
            super().connect()
            if not hasattr(self, "client"):
                self.client, self.seen = id(self), []

        def unary_function(self, item):
            self.seen.append(self.client)
            return {"a": item["a"]}

    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update(docs())
    builder = Connected(source, target)
    assert [builder.run().built, builder.plan().to_build, builder.run().built] == [6, 0, 0]
    assert Connected(source, target).plan().to_build == 0


def test_a_map_reduce_may_untrack_what_only_one_phase_uses():
    def counting(trace, scale):
        mappers = [lambda doc: [(doc["g"], doc["a"])] if trace else []]
        return MapReduceBuilder(
            source, target, mappers, lambda _, a: {"a": sum(a) * scale}, untracked=["trace"]
        )

    source, target = MemoryStore(key="k"), MemoryStore(key="g")
    source.update(docs())
    reports = [counting(*each).run() for each in [("a", 1), ("b", 1), ("b", 2)]]
    assert [(report.mapped, report.built) for report in reports] == [(6, 2), (0, 0), (0, 2)]


@pytest.mark.parametrize("setting", [{"prec": 3}, {"rounding": decimal.ROUND_UP}])
def test_the_precision_and_rounding_of_decimals_count(setting):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update({"k": 1})
    builder = MapBuilder.from_function(lambda _: {"a": str(decimal.Decimal(1) / 3)}, source, target)
    builder.run()
    with decimal.localcontext(**setting):
        assert [builder.run().built for _ in range(2)] == [1, 0]
        assert target.query_one()["a"] == str(decimal.Decimal(1) / 3)
