import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from prefect_builders import MapBuilder
from prefect_builders.loading.files import load
from prefect_builders.stores import MemoryStore, MongoStore
from tests.support.shop import Multiply

FILE = '''
from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore

from math import floor as whole
from pydantic import BaseModel

RATE = 2
UNUSED = 1
STEPS = []

def same(n):
    return lambda function: function

def step(function):
    STEPS.append(function)

@step
def increment(n):
    return n + 1

class Rules:
    pass

class Out(BaseModel):
    limit: int

Rules.scale = 1
if __name__ == "__main__":
    TAIL = 1

def helper(value):
    return f"{value * RATE:>{RATE}}", whole, STEPS, Rules, TAIL

class Scale(MapBuilder):
    """Scales."""
    offset = 1
    model = Out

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
        return load(str(tmp_path / "scale.py")).build_fingerprint().digest

    return of


def test_it_is_pinned_for_every_process_and_python(fingerprint, tmp_path):
    assert fingerprint(FILE) == "5228e165b73c"
    code = "from scale import __builder__ as b; print(b.build_fingerprint().digest)"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env)
        == b"5228e165b73c\n"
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
        ("helper(item", "helper(chunk_size=2, value=item"),
        ("    def unary_function", "    @same(2)\n    def unary_function"),
        ("import floor as", "import ceil as"),
        ("limit: int", "limit: float"),
        ("return n + 1", "return n + 2"),
        ("Rules.scale = 1", "Rules.scale = 2"),
        ("TAIL = 1", "TAIL = 2"),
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
    assert builder.build_fingerprint().digest == before


def test_addresses_and_credentials_do_not_count():
    here, there = MemoryStore(), MongoStore("db", "c", "example.test", username="u", password="pw1")
    assert (
        Multiply(here, here).build_fingerprint().digest
        == Multiply(there, there, multiplier=2).build_fingerprint().digest
    )


def test_parameters_count_by_present_value():
    def of(value):
        return Multiply(MemoryStore(), MemoryStore(), value).build_fingerprint().digest

    values = [2, 2.5, "2", None, [2], {"a": 2}, np.arange(2000), np.arange(2000) % 1999, len, abs]
    assert len(set(map(of, values))) == len(values)
    assert of({"a": 1, "b": {1, 2}}) == of({"b": {2, 1}, "a": 1})
    builder = Multiply(MemoryStore(), MemoryStore())
    builder.multiplier = 2.5
    assert builder.build_fingerprint().digest == of(2.5)


def test_functions_count_with_what_they_close_over_but_not_their_scratch():
    def of(function):
        return (
            MapBuilder.from_function(function, MemoryStore(), MemoryStore())
            .build_fingerprint()
            .digest
        )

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


def test_secrets_among_the_parameters_neither_count_nor_show():
    class Remote(Multiply):
        def __init__(self, source, target, token, address):
            super().__init__(source, target)

    old, new = (
        Remote(MemoryStore(), MemoryStore(), word, f"https://user:{word}@example.test")
        for word in ("first-secret", "second-secret")
    )
    assert old.build_fingerprint().digest == new.build_fingerprint().digest
    assert "first-secret" not in str(old.as_dict())


def test_an_instance_can_override_a_class_attribute_and_hold_a_lock():
    class Model:
        def __init__(self, weight):
            self.weight, self.lock = weight, threading.Lock()

    class Scored(Multiply):
        model = None

    def of(weight):
        builder = Scored(MemoryStore(), MemoryStore())
        builder.model = Model(weight)
        return builder.build_fingerprint().digest

    assert of(2) == of(2) != of(3)
