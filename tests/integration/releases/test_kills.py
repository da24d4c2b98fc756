"""A kill at the writes of a release, with a reader that looks before every write."""

import os
from contextlib import suppress
from itertools import count

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.dataflow import Pipeline
from tests.support.kills import killed_after
from tests.support.shop import docs
from tests.support.templates import Map, total

ON_BOTH = pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)


class Shop:
    """Two targets, of which the second follows the first. The factor 2 is live, after 1."""

    def __init__(self, store, number):
        self.source, *self.targets = (store(f"{name}{number}", key="k") for name in "abc")
        self.source.update(docs())
        self.version(1).run()
        self.version(2).run(stage=True)
        self.version(2).publish()

    def version(self, factor):
        first, second = self.targets
        return Pipeline([Map(self.source, first, factor, name="b"), Map(first, second, name="c")])

    def factors(self):
        """What a reader sees, which must be one whole version of each target."""
        seen = [{doc["a"] / (doc["k"] + 1) for doc in each.query()} for each in self.targets]
        assert [each.count() for each in self.targets] == [6, 6]
        assert all(len(factors) == 1 for factors in seen)
        return [factors.pop() for factors in seen]

    def check_serves(self, factor):
        assert self.factors() == [factor, factor]
        self.source.update({"k": 6, "a": 9, "g": 0})
        report = self.version(factor).run()
        assert (report.ok, report.built) == (True, 2), report.summary()
        assert [total(each) for each in self.targets] == [30 * factor] * 2


def kills(store, prepare, action, step):
    """Yield a shop for each write at which the action was killed."""
    for writes in count(1, step):
        shop = Shop(store, writes)
        prepare(shop)
        with killed_after(writes, shop.factors) as kill:
            action(shop)
        if not kill.happened:
            assert writes > 8
            return
        yield shop


def stage(shop):
    return shop.version(3).run(stage=True)


def publish(shop):
    return shop.version(3).publish()


def rollback(shop):
    return shop.version(2).rollback()


def step_on(request):
    """Every write is tried if the variable EVERY_WRITE is set. That takes some minutes."""
    if "EVERY_WRITE" in os.environ:
        return 1
    return 9 if "mongo" in request.node.name else 3


def test_a_killed_staging_harms_nothing_and_is_taken_up_again(store, request):
    for shop in kills(store, lambda shop: None, stage, 3 * step_on(request)):
        assert shop.version(2).run().ok
        assert stage(shop).ok
        assert publish(shop).ok
        shop.check_serves(3)


@ON_BOTH
def test_a_killed_publish_can_be_finished(store, request):
    for shop in kills(store, stage, publish, step_on(request)):
        shop.version(2).run()  # The old schedule goes on, and must undo nothing.
        shop.factors()
        with suppress(ConfigurationError):  # It may have had only the tidying left.
            assert publish(shop).ok
        assert shop.factors() == [3, 3]
        rollback(shop)
        shop.check_serves(2)


@ON_BOTH
def test_a_killed_publish_can_be_undone(store, request):
    for shop in kills(store, stage, publish, step_on(request)):
        rollback(shop)
        shop.check_serves(2)


def test_a_killed_rollback_can_be_finished(store, request):
    for shop in kills(store, lambda shop: None, rollback, step_on(request)):
        rollback(shop)
        shop.check_serves(1)
