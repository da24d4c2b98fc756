"""A builder with a cache or a rate limit asks before an edit repeats many of its calls."""

import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.engine.template import needless_rebuilds
from prefect_builders.stores import MemoryStore
from tests.support.shop import column

PAID = [{"cache_on": ["a"]}, {"rate_limit": 1e6}]


def old(doc):
    return {"b": doc["a"] + 1}


def new(doc):
    return {"b": 1 + doc["a"]}


def stores(items):
    source = MemoryStore(key="k")
    source.update([{"k": k, "a": k, "g": k % 2} for k in range(items)])
    return source, MemoryStore(key="k")


@pytest.fixture
def make(monkeypatch):
    """Makes builders of six items, of which five may be repeated without asking."""
    monkeypatch.setattr(needless_rebuilds, "CALLS_WITHOUT_ASKING", 5)
    pair = stores(6)
    return lambda function, **options: MapBuilder.from_function(
        function, *pair, name="paid", **options
    )


@pytest.mark.parametrize(("items", "asks"), [(1000, False), (1001, True)])
def test_the_limit_is_a_thousand_calls(items, asks):
    pair = stores(items)
    MapBuilder.from_function(old, *pair, name="paid", cache_on=["a"]).run()
    edited = MapBuilder.from_function(new, *pair, name="paid", cache_on=["a"])
    if asks:
        with pytest.raises(ConfigurationError, match="would repeat 1,001 calls"):
            edited.run()
    else:
        assert edited.run().built == 1000


@pytest.mark.parametrize("paid", PAID)
@pytest.mark.parametrize(("answer", "built"), [({"keep_results": True}, 0), ({"full": True}, 6)])
def test_it_names_the_change_writes_nothing_and_asks_once(make, paid, answer, built):
    first, edited = make(old, **paid), make(new, **paid)
    first.run()
    marks = column(first.target, "_build")
    for _ in range(2):
        with pytest.raises(ConfigurationError, match=r"\.old.*\.new.*--keep-results.*--full"):
            edited.run()
    assert column(first.target, "_build") == marks
    assert [edited.run(**answer).built, edited.run().built] == [built, 0]


def test_a_trial_of_a_few_items_is_no_answer(make, monkeypatch):
    monkeypatch.setattr(needless_rebuilds, "CALLS_WITHOUT_ASKING", 4)
    make(old, rate_limit=1e6).run()
    assert make(new, rate_limit=1e6).run(limit=1).built == 1
    with pytest.raises(ConfigurationError, match="would repeat 5 calls"):
        make(new, rate_limit=1e6).run()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {}),
        ({"cache_on": ["a"], "version": 1}, {"cache_on": ["a"], "version": 2}),
        ({"cache_on": ["a"]}, {"cache_on": ["a"], "version": 1}),
        ({"cache_on": ["a"]}, {"cache_on": ["a", "g"]}),
    ],
    ids=["free calls", "a new version", "a first version", "another input"],
)
def test_what_needs_no_asking(make, before, after):
    make(old, **before).run()
    assert make(new, **after).run().built == 6


def test_it_counts_calls_and_not_items(make):
    make(lambda doc: {"b": doc["g"]}, cache_on=["g"]).run()
    assert make(lambda doc: {"b": -doc["g"]}, cache_on=["g"]).run().calls == 2


def test_results_that_the_cache_still_has_cost_nothing(make):
    make(old, cache_on=["a"]).run()
    make(lambda doc: {"b": -1}, cache_on=["a"]).run(full=True)
    report = make(old, cache_on=["a"]).run()
    assert (report.built, report.calls) == (6, 0)
