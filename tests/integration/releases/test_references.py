"""A `references` check that points at a collection in a release."""

import pytest

from prefect_builders.checks import references
from prefect_builders.dataflow import Pipeline
from tests.support.templates import MAKERS, Map, total

WITH_FEEDS = pytest.mark.parametrize("store", ["sqlite", "replicated"], indirect=True)


@pytest.fixture
def orders(store, source, target):
    """A builder whose `a` must be among those of `target`, as it is with the factor 1."""
    return Map(
        source, store("orders", key="k"), name="orders", checks=[references("a", target, "a")]
    )


@WITH_FEEDS
def test_a_release_that_would_break_a_reference_is_not_published(orders, source, target):
    def version(factor):
        return Pipeline([orders, Map(source, target, factor)])

    assert version(1).run().ok
    assert not version(10).run(stage=True).ok
    assert version(10).publish().release == "Nothing was published."
    assert total(target) == 21
    assert version(1).run().ok


def test_a_reference_is_checked_once_the_staged_store_has_caught_up(orders, source, target):
    def version(number):
        return Pipeline([orders, Map(source, target, version=number)])

    assert version(1).run().ok
    assert version(2).run(stage=True).ok
    source.update({"k": 6, "a": 9, "g": 0})
    assert version(2).publish().ok


def test_a_builder_that_was_left_out_is_checked_after_the_swap(orders, source, target):
    assert Pipeline([Map(source, target), orders]).run().ok
    new = Map(source, target, 10)
    assert new.run(stage=True).ok
    report = Pipeline([new, orders]).publish()
    assert report.release == f"Published {target.name}."
    assert not report.ok


@WITH_FEEDS
def test_a_builder_in_another_file_notices_each_swap(orders, source, target):
    Map(source, target).run()
    new = Map(source, target, 10)
    new.run(stage=True)
    assert orders.run().ok
    new.publish()
    assert orders.run().failed_checks
    new.rollback()
    assert orders.run().ok


@pytest.mark.parametrize("kind", ["map", "map-reduce"])
@pytest.mark.parametrize("way", ["keyword", "class attribute"])
def test_a_check_reads_the_staged_store_however_it_is_given(kind, way, store, source, target):
    checks = [references("a", target, "a")]

    def version(factor):
        given = checks if way == "keyword" else None
        orders = MAKERS[kind](source, store("orders", key="k"), factor, name="orders", checks=given)
        if way == "class attribute":
            orders.__class__ = type("Checked", (type(orders),), {"checks": checks})
        return Pipeline([Map(source, target, factor), orders])

    assert version(1).run().ok
    assert version(10).run(stage=True).ok
    assert version(10).publish().ok
    report = version(10).run()
    assert (report.ok, report.built) == (True, 0)
