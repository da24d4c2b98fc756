import functools
import os
import subprocess
import sys

import numpy as np
import pytest

from prefect_builders import MapBuilder
from prefect_builders.deployments.loading import load
from prefect_builders.stores import MemoryStore, MongoStore
from tests.support.shop import Multiply

FILE = '''
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore

RATE = 2
UNUSED = 1

def helper(value):
    return f"{value * RATE:>{RATE}}"

class Scale(MapBuilder):
    """Scales."""
    offset = 1

    def __init__(self, source, target, tags=frozenset("abc"), **kwargs):
        self.hidden = 5
        super().__init__(source, target, timeout=10, query={"a": 1}, **kwargs)

    def unary_function(self, item):
        return {"a": helper(item["a"] + self.offset), "b": [x for x in item if x != "k"]}

__builder__ = Scale(MemoryStore("one"), MemoryStore("two"))
'''


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def of(text):
        (tmp_path / "scale.py").write_text(text)
        return load(str(tmp_path / "scale.py")).fingerprint()

    return of


def test_it_is_pinned_for_every_process_and_python(fingerprint, tmp_path):
    assert fingerprint(FILE) == "f01cbbd9989b"
    code = "from scale import __builder__ as b; print(b.fingerprint())"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env)
        == b"f01cbbd9989b\n"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Scales."""', '"""Other words."""  # and a comment'),
        ("self, item):\n", 'self, item: dict) -> dict:\n        """Doc."""\n\n'),
        ('{"a": helper(', "{\n            'a' : helper(  "),
        ("UNUSED = 1", "UNUSED = 2"),
        ("timeout=10", "timeout=20, chunk_size=7"),
        ('query={"a": 1}', "delete_orphans=True"),
        ('"one"', '"elsewhere"'),
        ("Scale", "Renamed"),
    ],
)
def test_what_does_not_count(fingerprint, old, new):
    assert old in FILE
    assert fingerprint(FILE) == fingerprint(FILE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ self.offset", "- self.offset"),
        ("RATE = 2", "RATE = 3"),
        ("value * RATE", "value + RATE"),
        ("offset = 1", "offset = 2"),
        ("hidden = 5", "hidden = 6"),
        ('"abc"', '"abd"'),
        ("timeout=10", 'projection=["a"]'),
        ("offset = 1", "offset = 1\n    version = 1"),
    ],
)
def test_what_counts(fingerprint, old, new):
    assert fingerprint(FILE) != fingerprint(FILE.replace(old, new))


def test_a_version_replaces_the_code(fingerprint):
    versioned = FILE.replace("offset = 1", "offset = 1\n    version = 1")
    assert fingerprint(versioned) == fingerprint(versioned.replace("RATE = 2", "RATE = 3"))
    assert fingerprint(versioned) != fingerprint(versioned.replace("version = 1", "version = 2"))


def test_a_file_edited_after_loading_does_not_count(fingerprint, tmp_path):
    before = fingerprint(FILE)
    builder = load(str(tmp_path / "scale.py"))
    (tmp_path / "scale.py").write_text(FILE.replace("RATE = 2", "RATE = 30"))
    assert builder.fingerprint() == before


def test_addresses_and_credentials_do_not_count():
    here, there = MemoryStore(), MongoStore("db", "c", "example.test", username="u", password="pw1")
    assert Multiply(here, here).fingerprint() == Multiply(there, there, multiplier=2).fingerprint()


def test_parameters_count_by_present_value():
    def of(value):
        return Multiply(MemoryStore(), MemoryStore(), value).fingerprint()

    values = [2, 2.5, "2", None, [2], {"a": 2}, np.arange(2000), np.arange(2000) % 1999, len, abs]
    assert len(set(map(of, values))) == len(values)
    assert of({"a": 1, "b": {1, 2}}) == of({"b": {2, 1}, "a": 1})
    builder = Multiply(MemoryStore(), MemoryStore())
    builder.multiplier = 2.5
    assert builder.fingerprint() == of(2.5)


def test_functions_count_with_what_they_close_over_but_not_their_scratch():
    def of(function):
        return MapBuilder.from_function(function, MemoryStore(), MemoryStore()).fingerprint()

    def times(n):
        return lambda doc: {"a": doc["a"] * n}

    assert of(times(2)) == of(times(2)) != of(times(3))
    assert of(functools.partial(pow, 2)) != of(functools.partial(pow, 3))
    one, other = lambda doc: {"a": 1}, lambda doc: {"a": 2}
    assert of(one) != of(other)
    seen = []
    before = of(recording := lambda doc: seen.append(doc))
    recording({})
    assert of(recording) == before
