"""What code fetches while it runs: the environment, a module by name, another builder's data."""

import importlib
import os
from enum import StrEnum
from os import getenv as look_up

import numpy as np
import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.stores import EnvSecret, MemoryStore
from tests.support.shop import column, docs

NAME = "SHOP_RATE"
NAMES = {"rate": ["SHOP_RATE"]}
MANY = [*map(str, range(200)), "SHOP_RATE"]
TOTALS = {}


class Variable(StrEnum):
    RATE = "SHOP_RATE"


@pytest.fixture
def pair():
    source = MemoryStore(key="k")
    source.update(docs())
    return source, MemoryStore(key="k")


def setting(name):
    from os import environ

    return environ.get(name)


def fails_on_request(doc):
    if str(doc["k"]) in os.environ.get("SHOP_BROKEN", ""):
        raise ConnectionError("the service is down")
    return {"a": 1}


def test_a_variable_that_decides_whether_an_item_fails_counts(pair, monkeypatch):
    builder = MapBuilder.from_function(fails_on_request, *pair)
    builder.run()
    monkeypatch.setenv("SHOP_BROKEN", "2")
    assert builder.run().failed == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda doc: {"a": os.environ.get("SHOP_RATE")},
        lambda doc: {"a": look_up(NAME)},
        lambda doc: {"a": setting("SHOP_RATE")},
        lambda doc: {"a": setting(f"{'shop'.upper()}_RATE")},
        lambda doc: {"a": setting("shop".upper() + "_RATE")},
        lambda doc: {"a": os.environ.get(NAMES["rate"][0])},
        lambda doc: {"a": look_up(MANY[-1])},
        lambda doc: {"a": setting(Variable.RATE)},
        lambda doc: {"a": os.path.expandvars("${SHOP_RATE}")},
    ],
)
def test_an_environment_variable_counts(pair, monkeypatch, function):
    builder = MapBuilder.from_function(function, *pair)
    builder.run()
    for rate in ("2", "3"):
        monkeypatch.setenv(NAME, rate)
        assert f"environment variable {NAME}" in builder.plan().notes[0]
        assert (builder.run().built, column(pair[1], "a")[0]) == (6, rate)
    monkeypatch.setenv("SHOP_OTHER", "1")
    assert builder.run().built == 0


def test_data_is_not_taken_for_names_if_every_name_is_written_out(pair, monkeypatch):
    def function(doc):
        return {"a": [NAMES, os.getenv("SHOP_A"), os.environ.get("SHOP_B"), "SHOP_C" in os.environ]}

    builder = MapBuilder.from_function(function, *pair)
    builder.run()
    monkeypatch.setenv(NAME, "2")
    assert builder.run().built == 0


def test_one_that_is_untracked_or_secret_or_set_by_the_run_does_not(pair, monkeypatch):
    def function(doc):
        os.environ["SHOP_THREADS"] = "1"
        return {"a": bool(os.getenv("SHOP_TRACE") or EnvSecret("SHOP_KEY"))}

    monkeypatch.setenv("SHOP_THREADS", "")
    builder = MapBuilder.from_function(function, *pair, untracked=["SHOP_TRACE"])
    builder.run()
    for name in ("SHOP_TRACE", "SHOP_KEY"):
        monkeypatch.setenv(name, "new")
    assert builder.run().built == 0


@pytest.mark.parametrize(
    "remedy", [{"track": ["tests.support.runs"]}, {"untracked": ["import_module"]}, {"version": 1}]
)
def test_a_module_whose_name_is_computed_must_be_declared(pair, remedy):
    def function(doc):
        return {"a": importlib.import_module(["math", "cmath"][doc["g"]]).pi}

    with pytest.raises(ConfigurationError, match="whose name it computes"):
        MapBuilder.from_function(function, *pair).run()
    assert MapBuilder.from_function(function, *pair, **remedy).run().built == 6


def test_data_that_one_builder_leaves_in_a_variable_counts_for_another(pair):
    class Adding(MapBuilder):
        def unary_function(self, item):
            return {}

        def finalize(self):
            TOTALS["a"] = sum(column(pair[0], "a").values())

    def share(doc):
        return {"of": TOTALS.get("a")}

    first = Adding(pair[0], MemoryStore(key="k"))
    second = MapBuilder.from_function(share, *pair)
    for a, built in [(1, 6), (1, 0), (80, 6)]:
        pair[0].update({**docs()[0], "a": a})
        first.run()
        assert second.run().built == built
        assert set(column(pair[1], "of").values()) == {20 + a}


class Totals:
    def __init__(self):
        self.by_name = {}

    def load(self, store):
        self._put("a", sum(column(store, "a").values()))

    def _put(self, name, total):
        self.by_name[name] = total

    def get(self, name):
        return self.by_name.get(name)

    def remembered(self, name):
        self._put(name, len(name))
        return len(name)


@pytest.mark.parametrize(
    ("held", "fill", "read"),
    [
        (Totals(), Totals.load, lambda held: held.get("a")),
        (np.zeros(1), lambda held, s: held.fill(sum(column(s, "a").values())), np.sum),
    ],
    ids=["the user's", "a library's"],
)
def test_so_does_what_its_finalize_leaves_in_an_object(pair, held, fill, read):
    class Adding(MapBuilder):
        def unary_function(self, item):
            return {}

        def finalize(self):
            fill(held, pair[0])

    first = Adding(pair[0], MemoryStore(key="k"))
    second = MapBuilder.from_function(lambda doc: {"of": int(read(held))}, *pair)
    for a, built in [(1, 6), (1, 0), (80, 6)]:
        pair[0].update({**docs()[0], "a": a})
        first.run()
        assert second.run().built == built
        assert set(column(pair[1], "of").values()) == {20 + a}


def test_an_object_that_both_builders_fill_is_a_cache(pair):
    def builders(cache):
        def one(doc):
            return {"a": cache.remembered(str(doc["a"]))}

        def other(doc):
            return {"a": cache.remembered("other")}

        return MapBuilder.from_function(one, pair[0], side), MapBuilder.from_function(other, *pair)

    side = MemoryStore(key="k")
    assert [each.run().built for each in builders(Totals())] == [6, 6]
    assert [each.run().built for each in builders(Totals())] == [0, 0]
