"""Which of a builder's values count, and how `track` and `untracked` change that."""

import argparse
import functools
import logging
import os
import threading
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pymongo
import pytest
from pydantic import BaseModel, SecretStr

from prefect_builders import MapBuilder
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import fingerprint, values
from prefect_builders.incremental.fingerprint.walk import walk_of
from prefect_builders.stores import EnvSecret, MemoryStore, MongoStore
from prefect_builders.stores.secrets import redact
from tests.support.project import importable, write
from tests.support.shop import Multiply

RATES = MemoryStore("rates")
HEADERS = {"id": 1}


def stores():
    return MemoryStore(), MemoryStore()


def of(builder, **attributes):
    vars(builder).update(attributes)
    return fingerprint(builder, {}).digest


def with_value(value, **attributes):
    return of(Multiply(*stores(), value), **attributes)


def different_values():
    held = namedtuple("held", "lock n")
    loop = [1]
    loop.append(loop)
    return [
        *(2, 2.0, "2", b"2", True, 1, None, [2], (2,), {2}, {"a": 2}, len, abs, loop, 10**5000),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, Path("a"), "a", [0] * 200, [0.0] * 200),
        *(np.arange(2000), np.arange(2000) % 1999, np.arange(2000).reshape(2, -1), np.float32(2)),
        *(np.array(["a", None]), np.array(["b", None]), np.ma.array([1], mask=[0])),
        *(np.ma.array([1], mask=[1]), np.datetime64("2020"), np.mean, np.median, np.add, np.sin),
        *(pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]}), pd.DataFrame({"b": [1]})),
        *(pd.DataFrame({"a": [1]}, index=[5]), pd.Series(["x"]), pd.Series(["y"])),
        *({name: 1}.keys() for name in "ab"),
        *(functools.partial(pow, 2), functools.partial(pow, 3)),
        *(held(threading.Lock(), n) for n in (1, 2)),
        *(SimpleNamespace(lock=threading.Lock(), _n=n) for n in (1, 2)),
        *(np.random.default_rng(seed) for seed in (1, 2)),
    ]


def test_parameters_count_by_value():
    digests = list(map(with_value, different_values()))
    assert len(set(digests)) == len(digests)
    assert digests == list(map(with_value, different_values()))
    assert with_value(2, multiplier=2.5) == with_value(2.5)


def test_a_fitted_model_counts_by_what_it_learnt():
    from sklearn.tree import DecisionTreeRegressor

    def fitted(y):
        return with_value(DecisionTreeRegressor(random_state=0).fit([[0], [1]], [0, y]))

    assert fitted(1) == fitted(1) != fitted(2)


@pytest.mark.parametrize(
    "holding",
    [
        SecretStr,
        EnvSecret,
        logging.getLogger,
        lambda word: {"login": [SecretStr(word)]},
        lambda word: MongoStore("db", "c", username="u", password=word),
        "https://user:{}@example.test".format,
    ],
)
def test_secrets_and_connections_are_known_by_their_type(holding):
    assert with_value(holding("first-secret")) == with_value(holding("second-secret"))


def test_the_insides_of_a_client_do_not_count():
    with pymongo.MongoClient(connect=False) as one, pymongo.MongoClient(connect=False) as other:
        assert with_value(one.db.rates) == with_value(other.db.rates)


class Count(MapBuilder):
    def __init__(self, source, target, token, **kwargs):
        self.token = token
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"n": item["text"].count(self.token), "headers": HEADERS}


@pytest.mark.parametrize("word", ["a", "banana", "<pad>", "[UNKNOWN]", "Zürich"])
def test_a_word_given_as_a_token_counts_and_is_not_masked(word):
    builder = Count(*stores(), word)
    builder.connect()
    assert of(builder) != of(Count(*stores(), "other"))
    assert redact(f"no {word} here") == f"no {word} here"
    assert builder.as_dict()["token"] == word


@pytest.mark.parametrize("token", ["tok_4f9Qx27Lm", SecretStr("plainlysecret")])
def test_a_real_token_is_masked(token):
    builder = Count(*stores(), token)
    builder.connect()
    assert redact(token if isinstance(token, str) else token.get_secret_value()) == "********"
    assert "token" not in builder.as_dict()


def _timeout_of(builder):
    return builder.timeout


@pytest.mark.parametrize(
    ("method", "counts"),
    [
        (lambda self, item: {"late": item["t"] > self.timeout}, True),
        (lambda self, item: {"late": item["t"] > _timeout_of(self)}, True),
        (lambda self, item: {"late": item["t"] > vars(self)["timeout"]}, True),
        (lambda self, item: {"late": item["timeout"].timeout}, False),
    ],
)
def test_a_setting_counts_only_if_the_users_code_reads_it(method, counts):
    kind = type("Late", (MapBuilder,), {"unary_function": method})
    assert (of(kind(*stores(), timeout=1)) != of(kind(*stores(), timeout=2))) is counts


def test_a_users_own_query_counts_and_the_templates_does_not():
    class Search(MapBuilder):
        def __init__(self, source, target, query, since):
            super().__init__(source, target, query=since)
            self.wanted = query

        def get_items(self):
            self.logger.info(self.query)
            return super().get_items()

        def unary_function(self, item):
            return {"hit": self.wanted in item["text"], "n": len(list(RATES.query()))}

    first = of(Search(*stores(), "a", {}))
    assert first == of(Search(*stores(), "a", {}), query={"k": 1}) != of(Search(*stores(), "b", {}))


@pytest.mark.parametrize("name", ["cache_on", "lookups", "unary_function"])
def test_what_our_classes_read_counts_when_it_is_assigned(name):
    assert with_value(2, **{name: ["a"]}) != with_value(2)


def test_untracked_leaves_out_parameters_and_variables(monkeypatch):
    untracked = ["token", "HEADERS"]
    before = of(Count(*stores(), "one"), untracked=untracked)
    monkeypatch.setitem(HEADERS, "id", 2)
    assert of(Count(*stores(), "two"), untracked=untracked) == before
    assert of(Count(*stores(), "one"), untracked=["token"]) != before


class Options(BaseModel):
    rate: int = 1
    trace: str = ""


@pytest.mark.parametrize("kind", [Options, SimpleNamespace, argparse.Namespace])
def test_untracked_leaves_out_a_field_of_an_object(kind):
    def digest(**fields):
        return with_value(kind(**fields), untracked=["trace"])

    assert digest(rate=1, trace="a") == digest(rate=1, trace="b") != digest(rate=2, trace="a")


def test_a_field_that_cannot_be_left_out_is_refused():
    limits = namedtuple("limits", "most")(5)
    builder = MapBuilder.from_function(lambda doc: limits.most, *stores(), untracked=["most"])
    with pytest.raises(ConfigurationError, match="untracked names 'most'"):
        of(builder)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"untracked": ["tokn"]}, "untracked names 'tokn'.*Did you mean 'token'"),
        ({"untracked": ["text"]}, "untracked names 'text'"),  # a field of the item
        ({"untracked": ["id"]}, "untracked names 'id'"),  # a key of HEADERS
        ({"untracked": [1]}, "untracked must be a list of names"),
        ({"track": [Path("gone.pkl")]}, "there is no file .*gone.pkl"),
        ({"track": ["nummpy"]}, "no installed library or module has that name"),
        ({"track": [""]}, "track names ''"),
        ({"track": [np]}, "track must be a list of libraries and files"),
    ],
)
def test_a_mistaken_declaration_is_refused(declared, message):
    with pytest.raises(ConfigurationError, match=message):
        of(Count(*stores(), "a"), **declared)


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("entry", [os.fspath, Path, lambda path: path.parent])
def test_a_tracked_file_counts_by_content(tmp_path, entry, version):
    def holding(folder, text):
        write(tmp_path / folder, {"model.pkl": text})
        return with_value(2, track=[entry(tmp_path / folder / "model.pkl")], version=version)

    assert holding("here", "one") == holding("moved", "one") != holding("there", "two")
    # This process may still hold the old model, so its results pass for neither's.
    assert holding("here", "two") not in (holding("moved", "one"), holding("there", "two"))


def test_a_tracked_module_counts_by_its_code(tmp_path):
    def holding(folder, text):
        write(tmp_path / folder, {"plugins/__init__.py": "", "plugins/one.py": text})
        with importable(tmp_path / folder):
            return with_value(2, track=["plugins"])

    assert holding("a", "N = 1") == holding("b", "N = 1  # one") != holding("c", "N = 2")


def test_a_library_is_tracked_by_either_of_its_names():
    assert (
        with_value(2, track=["sklearn"]) == with_value(2, track=["scikit-learn"]) != with_value(2)
    )


def test_a_value_past_the_limit_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(values, "MAX_OBJECTS", 500)
    large = [[n] for n in range(500)]
    with pytest.raises(ConfigurationError, match=r"parameter multiplier is too large.*untracked"):
        with_value(large)
    assert with_value(large, untracked=["multiplier"]) == with_value(2, untracked=["multiplier"])


def test_the_stores_that_code_can_reach():
    Theirs = pytest.importorskip("maggma.stores").MemoryStore  # `make newest` lacks maggma.

    closed, given, late = MemoryStore("closed"), Theirs("given"), MemoryStore("late")

    class Reads(MapBuilder):
        def __init__(self, orders, views, others):
            self.held = SimpleNamespace(others=others)
            super().__init__(orders, views)

        def connect(self):
            self.opened = [late]

        def unary_function(self, item):
            return RATES, closed, self.held, self.opened, self.target

    builder = Reads(*stores(), given)
    builder.connect()
    expected = {"RATES": RATES, "closed": closed, "others": given, "held": given, "late": late}
    expected |= {"opened": late, "target": builder.target}
    assert dict(walk_of(builder).stores.keys()) == {n: id(s) for n, s in expected.items()}
    assert "RATES" not in dict(walk_of(builder, untracked=frozenset({"RATES"})).stores.keys())
