import functools
import os

import pytest

from prefect_builders import ConfigurationError, CopyBuilder, GroupBuilder, Lookup, MapBuilder
from prefect_builders.dataflow import Pipeline
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore, SQLiteStore

RATES = MemoryStore("rates", key="k")


@pytest.fixture
def stores():
    source = MemoryStore("sales", key="k")
    source.update([{"k": k, "a": k + 1} for k in range(3)])
    RATES.update({"k": 0, "rate": 2})
    return source, MemoryStore("converted", key="k")


def rate_in(store):
    return store.query_one()["rate"]


def column(store):
    return [doc.get("a") for doc in store.query(sort={"k": 1})]


class Converting(MapBuilder):
    def __init__(self, source, target, rates, **kwargs):
        self.rates = rates
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"a": item["a"] * self.rate()}

    def rate(self):
        return self.rates.query_one()["rate"]


class InConnect(Converting):
    def connect(self):
        self.kept = rate_in(self.rates)

    def rate(self):
        return self.kept


class Lazily(Converting):
    kept = None

    def rate(self):
        self.kept = self.kept or rate_in(self.rates)
        return self.kept


class CachedProperty(Converting):
    @functools.cached_property
    def table(self):
        return list(self.rates.query())

    def rate(self):
        return self.table[0]["rate"]


class Table:
    def __init__(self, store):
        self.store, self.rows = store, {}

    def get(self):
        return self.rows.setdefault(0, rate_in(self.store))


class InAHelper(Converting):
    def __init__(self, source, target, rates):
        self.table = Table(rates)
        super().__init__(source, target, None)

    def rate(self):
        return self.table.get()


def by_global(source, target, rates):
    return MapBuilder.from_function(lambda d: {"a": d["a"] * rate_in(RATES)}, source, target)


def by_cached_function(source, target, rates):
    rate = functools.cache(lambda: rate_in(rates))
    return MapBuilder.from_function(lambda d: {"a": d["a"] * rate()}, source, target)


def by_closure_with_a_dict(source, target, rates):
    kept = {}

    def convert(doc):
        return {"a": doc["a"] * kept.setdefault("rate", rate_in(rates))}

    return MapBuilder.from_function(convert, source, target)


def by_reducer(source, target, rates):
    def reduce(key, values):
        return {"a": sum(values) * rate_in(rates)}

    return MapReduceBuilder(source, target, [lambda doc: [(doc["k"], doc["a"])]], reduce)


WAYS = [Converting, InConnect, Lazily, CachedProperty, InAHelper]
WAYS += [by_global, by_cached_function, by_closure_with_a_dict, by_reducer]


@pytest.mark.parametrize("make", WAYS)
def test_a_change_in_a_store_that_the_code_reads_rebuilds(make, stores, caplog):
    builder = make(*stores, RATES)
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert "its code reads mem://rates" in caplog.text
    for rate in (10, 2):
        RATES.update({"k": 0, "rate": rate})
        assert builder.plan().to_build == 3
        assert [builder.run(keep_results=True).built, builder.run().built] == [3, 0]
        assert column(stores[1]) == [rate, 2 * rate, 3 * rate]


@pytest.mark.parametrize(("rate", "built"), [(2, 0), (10, 3)])
def test_keeping_results_sees_a_change_in_a_store_that_the_edit_renames(stores, rate, built):
    rates = renamed = RATES
    MapBuilder.from_function(lambda doc: {"a": doc["a"] * rate_in(rates)}, *stores).run()
    RATES.update({"k": 0, "rate": rate})
    edited = MapBuilder.from_function(lambda doc: {"a": rate_in(renamed) * doc["a"]}, *stores)
    assert edited.run(keep_results=True).built == built
    assert column(stores[1]) == [rate, 2 * rate, 3 * rate]


def test_every_kind_of_store_is_followed_and_workers_may_read_it(stores, any_store):
    rates = any_store("rates", key="k")
    rates.connect()
    rates.update({"k": 0, "rate": 2})
    builder = Converting(*stores, rates, timeout=60 * isinstance(rates, SQLiteStore))
    assert [builder.run().built, builder.run().built] == [3, 0]
    rates.update({"k": 0, "rate": 3})
    assert "changed in the builder: store rates" in builder.plan().notes
    builder.run()
    assert column(stores[1]) == [3, 6, 9]


def test_maggmas_stores_are_followed_and_guarded(stores):
    from maggma.stores import MemoryStore as Theirs

    rates = Theirs(key="k")
    rates.connect()
    rates.update({"k": 0, "rate": 2})
    builder = Converting(*stores, rates)
    assert [builder.run().built, builder.run().built] == [3, 0]
    rates.update({"k": 0, "rate": 3})
    builder.run()
    assert column(stores[1]) == [3, 6, 9]

    class ByNumber(MapBuilder):
        def unary_function(self, item):
            return {"a": rate_in(self.sources[1])}

    builder = ByNumber(stores[0], MemoryStore(key="k"))
    builder.sources.append(rates)
    with pytest.raises(ConfigurationError, match="cannot be tracked"):
        builder.run()


def test_a_table_from_the_constructor_needs_a_new_builder(stores):
    class Loaded(MapBuilder):
        def __init__(self, source, target):
            self.rate = rate_in(RATES)
            super().__init__(source, target)

        def unary_function(self, item):
            return {"a": item["a"] * self.rate}

    builder = Loaded(*stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    RATES.update({"k": 0, "rate": 3})
    with pytest.raises(ConfigurationError, match="changed since the constructor of Loaded read"):
        builder.run()
    Loaded(*stores).run()
    assert column(stores[1]) == [3, 6, 9]


def test_an_environment_variable_that_the_function_sets_is_put_back(stores, monkeypatch):
    monkeypatch.setenv("MODEL_THREADS", "")
    monkeypatch.delenv("MODEL_THREADS")

    def convert(doc):
        os.environ["MODEL_THREADS"] = "1"
        return {"a": doc["a"] * rate_in(RATES)}

    builder = MapBuilder.from_function(convert, *stores)
    items = builder.run().built
    RATES.update({"k": 0, "rate": 3})
    assert builder.run().built == items


def test_a_kept_value_that_cannot_be_emptied_is_refused(stores):
    kept = {"unit": "EUR"}

    def convert(doc):
        return {"a": doc["a"] * kept.setdefault("rate", rate_in(RATES))}

    builder = MapBuilder.from_function(convert, *stores)
    builder.run()
    RATES.update({"k": 0, "rate": 3})
    with pytest.raises(ConfigurationError, match="left something in 'kept'"):
        builder.run()


def test_a_store_that_is_only_written_or_is_untracked_is_no_dependency(stores):
    audit, cache = MemoryStore(key="k"), MemoryStore(key="k")

    def convert(doc):
        if audit is not None:
            audit.update({audit.key: doc["k"]})
        if not cache.query_one({"k": doc["k"]}):
            cache.update({"k": doc["k"]})
        return {}

    builder = MapBuilder.from_function(convert, *stores, untracked=["cache"])
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert builder.plan().notes == ()


def test_its_own_stores_count_only_if_the_code_reads_them(stores):
    class Totals(GroupBuilder):
        def __init__(self, sales, target, rates):
            super().__init__(sales, target, ["k"], lookups={"rates": Lookup(rates, on="k")})

        def unary_function(self, sales, rates):
            return {"a": len(sales), "by": self.source.key, "rate": rates}

    class Shares(MapBuilder):
        def unary_function(self, item):
            return {"a": self.source.count()}

    source, target = stores
    builders = [Totals(source, MemoryStore(key="k"), RATES), Shares(source, target)]
    assert [builder.run().built for builder in builders] == [3, 3]
    source.update({"k": 3, "a": 4})
    assert [builder.run().built for builder in builders] == [1, 4]
    assert column(target) == [4] * 4


def test_a_read_that_cannot_be_tracked_is_refused_even_if_the_function_catches_it(stores, sqlite):
    sqlite("rates", key="k").update({"k": 0, "rate": 2})
    path = sqlite("rates").path

    def convert(doc):
        try:
            with SQLiteStore(path, "rates") as rates:
                return {"a": rate_in(rates)}
        except Exception:  # noqa: BLE001
            return {"a": 0}

    class Counting(MapBuilder):
        def unary_function(self, item):
            return {"a": self.target.count()}

    with pytest.raises(ConfigurationError, match=r"rates in a way that cannot be tracked.*Lookup"):
        MapBuilder.from_function(convert, *stores).run()
    assert column(stores[1]) == []
    with pytest.raises(ConfigurationError, match="its own target"):
        Counting(stores[0], MemoryStore(key="k")).run()
    assert Counting(stores[0], MemoryStore(key="k"), untracked=["target"]).run().ok


def test_a_change_during_the_run_rebuilds_even_if_it_is_undone(stores):
    def convert(doc):
        if doc["k"] == 1 and not once.count():
            once.update({"k": 0})
            RATES.update({"k": 0, "rate": 100})
        return {"a": doc["a"] * rate_in(RATES)}

    once = MemoryStore(key="k")
    builder = MapBuilder.from_function(convert, *stores, untracked=["once"])
    builder.run()
    RATES.update({"k": 0, "rate": 2})
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert column(stores[1]) == [2, 4, 6]


def test_the_stores_that_a_builder_reads_order_a_pipeline(stores):
    first, second = MemoryStore("first", key="k"), MemoryStore("second", key="k")
    builders = [
        Converting(*stores, second),
        CopyBuilder(RATES, second, lookups={"same": Lookup(first, on="k")}, name="Second"),
        CopyBuilder(RATES, first, name="First"),
    ]
    needs = Pipeline(builders).graph().needs
    assert {name: list(needs[name]) for name in needs} == {
        "First": [],
        "Second": ["First"],
        "Converting": ["Second"],
    }


def test_a_call_on_the_event_loop_is_guarded_too(stores):
    class Counting(MapBuilder):
        async def unary_function(self, item):
            return {"a": self.target.count()}

    with pytest.raises(ConfigurationError, match="its own target"):
        Counting(*stores, concurrency=2).run()


@pytest.mark.parametrize("finished_before", [False, True])
def test_keep_results_keeps_nothing_that_an_unfinished_run_read_from_another_state(finished_before):
    source, target, rates = (MemoryStore(key="k") for _ in range(3))
    source.update([{"k": k} for k in range(4)])
    builder = MapBuilder.from_function(
        lambda _: {"rate": rates.query_one()["rate"]}, source, target
    )
    if finished_before:
        rates.update({"k": 0, "rate": 1})
        builder.run()
    rates.update({"k": 0, "rate": 2})
    builder.run(limit=2)
    rates.update({"k": 0, "rate": 1})
    assert builder.run(keep_results=True).ok
    assert target.distinct("rate") == [1]


def test_a_change_during_a_run_that_is_killed_rebuilds_even_if_it_is_undone(stores):
    def convert(doc):
        if once.count() and doc["k"] == 2:
            raise KeyboardInterrupt
        if once.count():
            RATES.update({"k": 0, "rate": 100})
        return {"a": doc["a"] * rate_in(RATES)}

    (once := MemoryStore(key="k")).update({"k": 0})
    builder = MapBuilder.from_function(convert, *stores, untracked=["once"])
    with pytest.raises(KeyboardInterrupt):
        builder.run(chunks=3)
    once.remove_docs({})
    RATES.update({"k": 0, "rate": 2})
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert column(stores[1]) == [2, 4, 6]
