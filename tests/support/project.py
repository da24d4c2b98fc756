"""A user's small project, which uses every way in which code can reach other code."""

import sys
from contextlib import contextmanager
from pathlib import Path

from prefect_builders.incremental.fingerprint import fingerprint

FILES = {
    "acme/__init__.py": "",
    "acme/late.py": "def tidy(n):\n    return n + 11\n",
    "acme/later.py": "def tidy(n):\n    return n + 12\n",
    "acme/by_name.py": "def double(n):\n    return n * 22\n",
    "acme/config.py": "LIMIT = 40\nSPARE = 1\n",
    "acme/helpers.py": '''
import functools
import threading
from pathlib import Path

RATE = 2
UNUSED = 1
STEPS = []
RULES = {"first": 1, "second": 2}
DATA = Path(__file__).parent / "rates.csv"
GATE = threading.Semaphore(3)

def step(function):
    STEPS.append(function)
    return function

@step
def increment(n):
    return n + 1

def rounded(digits):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            return round(function(*args), digits)
        return wrapper
    return decorate

@functools.lru_cache(maxsize=None)
def cached(n):
    return n - 7

@functools.singledispatch
def shown(value):
    return "any"

@shown.register(int)
def _(value):
    return "whole"

def clean(value, pad=5):
    """Cleans."""
    return f"{value * RATE:>{pad}} {value!r}", STEPS, RULES, DATA, GATE, cached(value), shown(value)

def unreached():
    return 1

def count(text, token):
    return text.count(token)

class GroceryStore:
    def __init__(self, size):
        self.size = size

class Adder:
    def __init__(self, amount):
        self.amount, self.lock = amount, threading.Lock()

    def add(self, n):
        return n + self.amount

    @property
    def twice(self):
        return self.amount * 2

def adding(adder):
    return lambda n: adder.add(n)
''',
    "acme/shapes.py": """
import dataclasses
import enum
import re
from collections import namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from operator import itemgetter
from typing import Annotated, Generic, Literal, NamedTuple, Optional, Protocol, TypedDict, TypeVar

T = TypeVar("T")

class Unit(enum.Enum):
    METRE = 1
    FOOT = 3

    def short(self):
        return self.name[0]

class Mode(enum.IntFlag):
    READ = 4

@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    width: Optional[int] = 8
    tags: list[str] = dataclasses.field(default_factory=list)
    kind: Literal["open"] | None = None

@dataclasses.dataclass(slots=True)
class Slim:
    depth: Annotated[int, "deep"] = 9

class Point(NamedTuple):
    x: int
    y: int = 6

class Row(TypedDict, total=False):
    cell: str

class Sized(Protocol):
    def size(self) -> int: ...

Pair = namedtuple("Pair", "left right", defaults=[13])
Made = dataclasses.make_dataclass("Made", [("part", int, 14)])

VALUES = [
    Unit, Unit.FOOT, Mode.READ, Box, Box(2), Slim(), Point, Point(1), Row, Sized, Pair(1), Made,
    Optional[int], int | str, re.compile("^a"), datetime(2020, 1, 2, tzinfo=UTC), UTC,
    timedelta(days=1), Decimal("1.5"), Fraction(1, 3), itemgetter("g"), ", ".join, str.lower,
    {"x", "y", "z"}, [str(n) for n in range(200)],
]
""",
    "acme/base.py": """
from prefect_builders import MapBuilder

class Base(MapBuilder):
    def shift(self, n):
        return n + 100
""",
    "acme/job.py": '''
import importlib
from math import floor as whole
from os import environ

import acme.config
from acme import by_name, helpers
from acme.base import Base
from acme.helpers import Adder, GroceryStore, adding, count, rounded
from acme.shapes import VALUES
from prefect_builders.stores import EnvSecret, MemoryStore, MongoStore

plus = adding(Adder(30))
RATES = MongoStore("db", "rates", username="me", password="first-password")

class Scale(Base):
    """Scales."""
    offset: int = 1
    chunk_size = 50

    def __init__(self, source, target, tags=frozenset("abc"), **kwargs):
        self.__hidden = 5
        self.login = EnvSecret("LOGIN")
        self.cache = MemoryStore("three")
        super().__init__(source, target, timeout=10, query={"a": 1}, **kwargs)

    @rounded(2)
    def price(self, item):
        return item["a"] / Scale.offset

    def unary_function(self, item):
        from .late import tidy

        match item:
            case {"skip": True}:
                return {**item, "skipped": None}
        live = MongoStore("db", "live", password="second-password")
        return {
            "a": helpers.clean(item["a"] + self.offset),
            "b": [x for x in item if x != "k"],
            "c": (tidy(1), importlib.import_module("acme.later").tidy(1), acme.config.LIMIT),
            "d": (GroceryStore(item["a"] * 2).size, count(item["name"], token="a"), plus(1)),
            "e": (getattr(by_name, item["f"]), whole, environ, VALUES, self.__hidden, self.login),
            "f": (RATES.query(), live, "https://me:third-password@example.test/?token=b"),
        }

job = Scale(MemoryStore("one"), MemoryStore("two"))
''',
}


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def edited(files, old, new):
    assert any(old in text for text in files.values()), f"no file has {old!r}"
    return {name: text.replace(old, new) for name, text in files.items()}


@contextmanager
def importable(*folders):
    """What is imported from these folders inside the block is forgotten after it."""
    places = tuple(map(str, folders))
    sys.path[:0] = places
    for folder in folders:  # an earlier test may have loaded a file of the same name
        for path in Path(folder).glob("*.py"):
            sys.modules.pop(path.stem, None)
    try:
        yield
    finally:
        for place in places:
            sys.path.remove(place)
            sys.path_importer_cache.pop(place, None)
        forget_modules_in(*folders)


def forget_modules_in(*folders):
    places = tuple(map(str, folders))
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(places):
            del sys.modules[name]


def fingerprint_in(folder, files=FILES, module="acme.job"):
    write(folder, files)
    with importable(folder):
        return fingerprint(__import__(module, fromlist=["job"]).job, {})


if __name__ == "__main__":
    print(fingerprint_in(sys.argv[1]).digest)
