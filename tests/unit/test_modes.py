import os
import threading
from types import SimpleNamespace

import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.engine.door import define, is_incremental
from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.modes import decide
from prefect_builders.engine.options import Options
from prefect_builders.stores import MemoryStore
from prefect_builders.workers import cores
from tests.support.shop import ChunkedDouble, Double, Multiply, column, docs


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs())
    return source, sqlite("target", key="k")


class Counting(ChunkedDouble):
    seen = 0

    def process_item(self, item):
        self.seen += 1

    def finalize(self):
        print(self.seen)


class DropsAColumn(ChunkedDouble):
    def get_items(self):
        table = self.table(self.source.query()).drop("_id", axis=1)
        return table.drop(columns=["g"]).fillna("drop").reset_index(drop=True)


class DropsTheTarget(ChunkedDouble):
    def get_items(self):
        collection = self.target._collection
        collection.drop()


class DropsInASession(ChunkedDouble):
    def get_items(self):
        self.target._collection.drop(self.session)


def empty(store):
    store.remove_docs({})


class ClearsThroughAHelper(ChunkedDouble):
    def get_items(self):
        empty(self.target)


class Unpicklable(Multiply):
    def __init__(self, *stores):
        super().__init__(*stores)
        self.local = threading.local()


@pytest.mark.parametrize(
    ("kind", "declared", "mode", "reason"),
    [
        (Multiply, None, "chunks", "independent"),
        (Multiply, "one process", "one process", "build_mode"),
        (Unpicklable, None, "one process", "cannot be sent"),
        (Double, None, "batches", "no prechunk"),
        (Double, "one worker", "one worker", "build_mode"),
        (ChunkedDouble, None, "chunks", "has a prechunk"),
        (Counting, None, "one worker", "finalize uses seen"),
        (Counting, "chunks", "chunks", "build_mode"),
        (DropsAColumn, None, "chunks", "has a prechunk"),
        (DropsTheTarget, None, "batches", "get_items calls drop"),
        (DropsInASession, None, "batches", "get_items calls drop"),
        (ClearsThroughAHelper, None, "batches", "get_items calls remove_docs"),
    ],
)
def test_the_plan_has_the_mode_and_the_reason(pair, kind, declared, mode, reason):
    builder = kind(*pair)
    builder.build_mode = declared
    plan = plan_of(builder, Options())
    assert (plan.mode, reason in plan.mode_reason) == (mode, True)
    template = isinstance(builder, MapBuilder)
    assert (plan.kind, plan.to_build) == (("template", 6) if template else ("hand-written", None))


def test_a_declared_mode_yields_to_a_store_that_cannot_be_shared(pair):
    builder = ChunkedDouble(pair[0], MemoryStore(key="k"))
    builder.build_mode = "chunks"
    assert decide(define(builder), Options()).mode == "batches"


@pytest.mark.parametrize(
    ("kind", "declared", "message"),
    [
        (Double, "fast", "must be one of 'chunks', 'batches'"),
        (Double, "chunks", "needs a prechunk"),
        (Multiply, "batches", "must be one of 'chunks', 'one process'"),
    ],
)
def test_an_impossible_mode_is_refused(pair, kind, declared, message):
    builder = kind(*pair)
    builder.build_mode = declared
    with pytest.raises(ConfigurationError, match=message):
        builder.run()


def test_declaring_a_mode_rebuilds_nothing(pair):
    builder = Multiply(*pair)
    builder.run()
    builder.build_mode = "one process"
    assert builder.run().unchanged == 6


api = SimpleNamespace(get_items=lambda: docs(2))


class FromAnApi(Multiply):
    def get_items(self):
        return api.get_items()


class OverTheApi(FromAnApi):
    def get_items(self):
        return super().get_items()


class PastTheApi(FromAnApi):
    def get_items(self):
        return MapBuilder.get_items(self)


class ThroughAHelper(Multiply):
    def stale(self):
        return super().get_items()

    def get_items(self):
        return self.stale()


@pytest.mark.parametrize(
    ("kind", "built"), [(FromAnApi, 2), (OverTheApi, 2), (PastTheApi, 6), (ThroughAHelper, 6)]
)
def test_only_the_inherited_get_items_makes_a_template_incremental(pair, kind, built):
    assert is_incremental(kind(*pair)) == (built == 6)
    assert kind(*pair).run().built == built
    assert column(pair[1], "a") == {k: 2 * k + 2 for k in range(built)}


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores(tmp_path) == (1 if limited else 8)
