"""A hand-written builder gives a serial run's result on workers, wherever it keeps its state."""

import json
import sys
import textwrap

import pytest

from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import load

HELPERS = """
from collections import Counter
from functools import cache

COUNTS = Counter()
RATES = {}


def count(name):
    COUNTS[name] += 1


def load_rates():
    RATES["all"] = 10


def rate():
    return RATES.get("all", 1)


@cache
def fixed_rate():
    return 10


def remember(keys, items):
    keys.extend(item["k"] for item in items)


class Tracker:
    def __init__(self):
        self.keys = []

    def record(self, key):
        self.keys.append(key)


TRACKER = Tracker()


class Table:
    def __init__(self, store):
        self.store = store
        self.is_cleared = False

    def save(self, items):
        self.store.update(items)

    def replace(self, items):
        if not self.is_cleared:
            self.store.remove_docs({})
            self.is_cleared = True
        self.save(items)
"""

BUILDER = """
import uuid

import helpers_with_state as helpers
from prefect_builders import Builder
from prefect_builders.stores import SQLiteStore


class Plain(Builder):
    def __init__(self, source, target):
        self.source, self.target, self.query = source, target, None
        self.tracker, self.table, self.keys = helpers.Tracker(), helpers.Table(target), []
        super().__init__([source], [target], chunk_size=2)

    def get_items(self):
        return self.source.query(self.query, sort={{"k": 1}})

    def process_item(self, item):
        return {{"k": item["k"], "n": item["k"]}}

    def update_targets(self, items):
        self.target.update(items)

    def keep_only(self, keys):
        self.target.remove_docs({{"k": {{"$nin": keys}}}})


class Chunked(Plain):
    def prechunk(self, number_splits):
        for first in (0, 2, 4):
            yield {{"query": {{"k": {{"$in": [first, first + 1]}}}}}}


{case}

__builder__ = Case(*(SQLiteStore({path}, name, key="k") for name in ("source", "target")))
"""

ALL = {k: k for k in range(6)}
CASES = {
    "an object that finalize reads": (
        """
        class Case(Chunked):
            def update_targets(self, items):
                self.target.update(items)
                for item in items:
                    self.tracker.record(item["k"])
            def finalize(self):
                self.keep_only(self.tracker.keys)
        """,
        ALL,
    ),
    "an object that connect makes": (
        """
        class Case(Chunked):
            def connect(self):
                super().connect()
                self.late = helpers.Table(self.target)
            def update_targets(self, items):
                self.late.replace(items)
        """,
        ALL,
    ),
    "a list that a helper fills": (
        """
        class Case(Chunked):
            def update_targets(self, items):
                self.target.update(items)
                helpers.remember(self.keys, items)
            def finalize(self):
                self.keep_only(self.keys)
        """,
        ALL,
    ),
    "a stamp that connect makes": (
        """
        class Case(Chunked):
            def connect(self):
                super().connect()
                self.stamp = uuid.uuid4().hex
            def update_targets(self, items):
                self.target.update([item | {"stamp": self.stamp} for item in items])
            def finalize(self):
                self.target.remove_docs({"stamp": {"$ne": self.stamp}})
        """,
        ALL,
    ),
    "a running total": (
        """
        class Case(Chunked):
            def update_targets(self, items):
                self.keys.extend(item["k"] for item in items)
                self.target.update({"k": 0, "n": sum(self.keys)})
        """,
        {0: 15},
    ),
    "an object that process_item changes late": (
        """
        class Case(Plain):
            def process_item(self, item):
                if item["k"] > 3:
                    self.tracker.record(item["k"])
                return super().process_item(item)
            def finalize(self):
                self.keep_only(self.tracker.keys)
        """,
        {4: 4, 5: 5},
    ),
    "a list that a helper fills late, beside a counter": (
        """
        class Case(Plain):
            seen = 0
            def process_item(self, item):
                self.seen += 1
                if item["k"] > 3:
                    helpers.remember(self.keys, [item])
                return {"k": item["k"], "n": self.seen}
            def finalize(self):
                self.keep_only(self.keys)
        """,
        {4: 5, 5: 6},
    ),
    "a list that a helper fills late": (
        """
        class Case(Plain):
            def process_item(self, item):
                if item["k"] > 3:
                    helpers.remember(self.keys, [item])
                return super().process_item(item)
            def finalize(self):
                self.keep_only(self.keys)
        """,
        {4: 4, 5: 5},
    ),
    "a global object": (
        """
        class Case(Plain):
            def process_item(self, item):
                helpers.TRACKER.record(item["k"])
                return super().process_item(item)
            def finalize(self):
                self.keep_only(helpers.TRACKER.keys)
        """,
        ALL,
    ),
    "a table that get_items loads": (
        """
        class Case(Plain):
            def get_items(self):
                helpers.load_rates()
                return super().get_items()
            def process_item(self, item):
                return {"k": item["k"], "n": helpers.rate()}
        """,
        dict.fromkeys(range(6), 10),
    ),
    "a counter in a module": (
        """
        class Case(Chunked):
            def update_targets(self, items):
                helpers.COUNTS["rows"] += len(items)
            def finalize(self):
                self.target.update({"k": 0, "n": helpers.COUNTS["rows"]})
        """,
        {0: 6},
    ),
}


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Load a builder from loose files, as the command does. Its source has six documents."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "helpers_with_state.py").write_text(HELPERS)

    def make(case):
        text = BUILDER.format(case=textwrap.dedent(case), path=json.dumps(str(tmp_path / "a.db")))
        (tmp_path / "case.py").write_text(text)
        builder = load(str(tmp_path / "case.py"))
        with builder.source:
            builder.source.update([{"k": k} for k in range(6)])
        return builder

    yield make
    sys.modules.pop("helpers_with_state", None)


@pytest.mark.parametrize("name", CASES)
def test_workers_give_the_serial_result(make, name):
    case, expected = CASES[name]
    builder = make(case)
    assert run_locally(builder, Options(workers=2)).ok
    with builder.target:
        assert {each["k"]: each["n"] for each in builder.target.query()} == expected


def test_helpers_without_state_leave_the_chunks(make):
    builder = make("""
        class Case(Chunked):
            def process_item(self, item):
                return {"k": item["k"], "n": helpers.fixed_rate()}
            def update_targets(self, items):
                self.table.save(items)
            def finalize(self):
                self.logger.info("Built %s into %s.", self.query, self.target.name)
    """)
    assert plan_of(builder, Options()).mode == "chunks"


def test_a_timeout_beside_global_state_asks_for_a_declaration(make):
    builder = make("""
        class Case(Plain):
            timeout = 30
            def process_item(self, item):
                helpers.count("rows")
                return super().process_item(item)
    """)
    with pytest.raises(ConfigurationError, match=r"changes COUNTS.*declare a faster build_mode"):
        plan_of(builder, Options())
    builder.build_mode = "batches"
    assert plan_of(builder, Options()).mode == "batches"
