"""A release of several builders, each of which reads the staged output of those before it."""

import pytest

from prefect_builders import ConfigurationError, Lookup, MapBuilder
from prefect_builders.dataflow import Pipeline
from tests.support.templates import Group, Map, total


@pytest.fixture
def chain(store, source):
    """Makes the pipeline source -> first -> second -> totals, with a factor for `second`."""
    first, second, totals = store("first", key="k"), store("second", key="k"), store("totals")

    def make(factor):
        return Pipeline(
            [
                Map(source, first, name="first"),
                Map(first, second, factor, name="second"),
                Group(second, totals, by="g", name="totals"),
            ]
        )

    make(1).run()
    make.stores = first, second, totals
    return make


@pytest.mark.parametrize("store", ["sqlite", "replicated"], indirect=True)
def test_the_changed_builder_and_those_downstream_are_released_together(chain, source):
    new = chain(2)
    assert list(new.run(stage=True).steps) == ["second", "totals"]
    assert [total(each) for each in chain.stores] == [21, 21, 21]
    assert [bool(each.changed) for each in new.diff()] == [True, True]
    source.update({"k": 6, "a": 9, "g": 0})
    assert new.publish().ok
    assert [total(each) for each in chain.stores] == [30, 60, 60]
    for builder in new.builders().values():
        assert builder.plan().method == "read the change feeds: 0 changed documents"
    new.rollback()
    assert [total(each) for each in chain.stores] == [30, 21, 21]
    assert chain(1).run().ok
    assert [total(each) for each in chain.stores] == [30, 30, 30]


def test_what_was_published_together_is_rolled_back_together(chain):
    chain(2).run(stage=True)
    chain(2).select("totals").run(stage=True)
    assert chain(2).publish().ok
    chain(2).rollback()
    assert [total(each) for each in chain.stores] == [21, 21, 21]


def test_a_builder_that_was_left_out_follows_in_place(chain):
    chain(2).select("second").run(stage=True)
    assert chain(2).publish().ok
    assert [total(each) for each in chain.stores] == [21, 42, 42]


@pytest.mark.parametrize("store", ["sqlite", "replicated"], indirect=True)
def test_a_builder_outside_the_release_rebuilds_only_what_has_changed(store, source, target):
    def capped(cap):
        return MapBuilder.from_function(
            lambda doc: {"a": min(doc["a"], cap), "g": 0}, source, target
        )

    follower = Map(target, store("last", key="k"))
    capped(6).run()
    follower.run()
    capped(5).run(stage=True)
    capped(5).publish()
    assert follower.run().built == 1


@pytest.mark.parametrize("way", ["keyword", "class attribute", "attribute"])
def test_a_staged_target_is_read_however_the_builder_holds_it(way, store, source, target):
    prices = {"price": Lookup(target, on="k")}

    class Priced(MapBuilder):
        lookups = prices if way == "class attribute" else None

        def unary_function(self, item, price=None):
            return {"a": (price or self.prices.query_one({"k": item["k"]}))["a"]}

    def pipeline(factor):
        priced = Priced(source, last, lookups=prices if way == "keyword" else None)
        priced.prices = target if way == "attribute" else None
        return Pipeline([Map(source, target, factor), priced])

    last = store("last", key="k")
    assert pipeline(1).run().ok
    assert pipeline(2).run(stage=True).ok
    assert [each.changed for each in pipeline(2).diff()] == [6, 6]
    assert pipeline(2).publish().built == 0
    assert total(last) == 42
    report = pipeline(2).run()
    assert (report.ok, report.built) == (True, 0)


def test_code_that_would_read_the_live_target_is_refused(store, source, target):
    def priced(item):
        return {"a": target.query_one({"k": item["k"]})["a"]}

    reader = MapBuilder.from_function(priced, source, store("last", key="k"))
    with pytest.raises(ConfigurationError, match="would not see the staged documents"):
        Pipeline([Map(source, target), reader]).run(stage=True)
    assert not target.side_suffixes()
