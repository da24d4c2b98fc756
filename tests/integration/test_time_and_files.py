"""Files and time through the other ways of running: the command, the flow, steps and a watch."""

import functools
import importlib
import json
import shutil
import signal
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from prefect_builders import ConfigurationError, CopyBuilder, MapBuilder, builder_flow
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.stores import SQLiteStore
from prefect_builders.watch import builder_loop
from tests.integration.test_steps import OPTIONS, in_steps, process_all
from tests.integration.test_watch import held, watching
from tests.support import model
from tests.support.clock import Clock
from tests.support.command import command
from tests.support.model_with_time_and_files import ProjectInTime

SHOP = """
import functools, json, os, signal
from pathlib import Path
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

HERE = Path(__file__).parent
TABLE = json.loads((HERE / "at_import.json").read_text())

@functools.cache
def settings():
    return json.loads((HERE / "config.json").read_text())

settings()

def convert(doc):
    if doc["k"] == 3 and Path("kill").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return {"a": doc["a"] * settings()["rate"] + TABLE["fee"]}

source, target = (SQLiteStore("shop.db", name, key="k") for name in ("sales", "euros"))
__builder__ = MapBuilder.from_function(convert, source, target, chunk_size=1)
if __name__ == "__main__":
    __builder__.run(chunks=4)
"""


@pytest.fixture
def shop(tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "shop.py").write_text(SHOP)
    (code / "config.json").write_text('{"rate": 2}')
    (code / "at_import.json").write_text('{"fee": 0}')
    with SQLiteStore(tmp_path / "shop.db", "sales", key="k") as source:
        source.update([{"k": k, "a": k} for k in range(4)])
    return tmp_path


def euros(shop):
    with SQLiteStore(shop / "shop.db", "euros", key="k") as target:
        return list(held(target).values())


def is_fresh(shop, file="code/shop.py"):
    return command("status", file, cwd=shop).returncode == 0


def test_the_command_follows_a_file_wherever_the_project_is_checked_out(shop):
    assert command("run", "code/shop.py", "--local", "--workers", 1, cwd=shop).returncode == 0
    shutil.move(shop / "code", shop / "other")
    (shop / "other/at_import.json").write_text('{ "fee":   0 }')
    assert is_fresh(shop, "other/shop.py")
    (shop / "other/config.json").write_text('{"rate": 3}')
    assert not is_fresh(shop, "other/shop.py")
    assert "config.json" in command("plan", "other/shop.py", cwd=shop).stdout
    assert command("run", "other/shop.py", "--local", "--workers", 1, cwd=shop).returncode == 0
    assert sorted(euros(shop)) == [0, 3, 6, 9]


def test_a_killed_first_run_has_recorded_its_files(shop):
    (shop / "kill").touch()
    assert command("code/shop.py", cwd=shop, program=sys.executable).returncode == -signal.SIGKILL
    assert sorted(euros(shop)) == [0, 2, 4]
    (shop / "kill").unlink()
    (shop / "code/config.json").write_text('{"rate": 3}')
    assert command("code/shop.py", cwd=shop, program=sys.executable).returncode == 0
    assert sorted(euros(shop)) == [0, 3, 6, 9]


@pytest.fixture
def pair(replicated):
    source = replicated("source", key="k")
    source.update([{"k": k, "a": k} for k in range(4)])
    return source, replicated("target", key="k")


@pytest.fixture
def rate(tmp_path):
    (path := tmp_path / "rate.json").write_text("2")
    return path


def converting(pair, path):
    """Only its workers open the file, and each does so once."""
    load = functools.cache(lambda: json.loads(Path(path).read_text()))
    return MapBuilder.from_function(lambda doc: {"a": doc["a"] * load()}, *pair)


def times(factor):
    return {k: k * factor for k in range(4)}


@pytest.mark.usefixtures("prefect")
def test_the_flow_rebuilds_for_a_file_and_for_expiry(pair, rate, replicated, monkeypatch):
    flow = builder_flow(converting(pair, rate))
    assert flow(workers=1).built == 4
    rate.write_text("3")
    assert (flow(workers=1).built, held(pair[1])) == (4, times(3))
    flow = builder_flow(CopyBuilder(pair[0], replicated("copy", key="k"), expires=timedelta(1)))
    flow(workers=1)
    Clock(monkeypatch).advance(timedelta(days=2))
    assert flow(workers=1).built == 4


def test_a_file_that_changes_between_steps_is_not_lost(pair, rate):
    make = functools.partial(converting, pair, rate)
    in_steps(make)
    rate.write_text("3")
    plan = prechunk(make(), OPTIONS)
    rate.write_text("4")
    process_all(make, plan)
    rate.write_text("3")
    finalize(make(), plan.run)
    assert [in_steps(make)[1].built, in_steps(make)[1].built] == [4, 0]
    assert held(pair[1]) == times(3)


def test_the_steps_follow_a_moving_query_and_expiry(pair, monkeypatch):
    clock = Clock(monkeypatch)
    pair[0].update([{"k": k, "a": k, "at": clock.now() + timedelta(k - 1.5)} for k in range(4)])

    def make():
        return CopyBuilder(*pair, query=lambda now: {"at": {"$lt": now}}, expires=timedelta(2.5))

    assert in_steps(make)[1].built == 2
    clock.advance(timedelta(days=1))
    assert make().plan().method.startswith("read the change feeds")
    assert in_steps(make)[1].built == 1
    clock.advance(timedelta(days=2))
    assert in_steps(make)[1].built == 4


@pytest.fixture
def never_restless(monkeypatch):
    """Without an alarm, a watch would then do no further round."""
    monkeypatch.setattr(builder_loop, "QUIET_SECONDS", 3600)


@pytest.mark.usefixtures("never_restless")
def test_a_watch_wakes_for_a_file_and_replaces_its_warm_workers(pair, rate):
    with watching(converting(pair, rate)) as until:
        until(lambda: held(pair[1]) == times(2))
        for factor in (3, 2):
            rate.write_text(str(factor))
            until(lambda factor=factor: held(pair[1]) == times(factor))


@pytest.mark.usefixtures("never_restless")
def test_a_watch_wakes_when_an_item_expires(pair):
    builder = MapBuilder.from_function(
        lambda doc: {"a": "due" in doc and doc["due"] < datetime.now(UTC).replace(tzinfo=None)},
        *pair,
        expires=lambda item, result: None if result["a"] else item.get("due"),
    )
    with watching(builder) as until:
        until(lambda: len(held(pair[1])) == 4)
        pair[0].update({"k": 9, "due": datetime.now(UTC) + timedelta(seconds=2)})
        until(lambda: held(pair[1]).get(9))


@pytest.mark.usefixtures("never_restless")
def test_a_watch_moves_its_query_and_outlives_a_run_of_the_same_builder(pair):
    def make():
        return CopyBuilder(*pair, query=lambda now: {"at": {"$lt": now}})

    with watching(make()) as until:
        pair[0].update({"k": 0, "a": 0, "at": datetime(2020, 1, 1)})
        until(lambda: held(pair[1]) == {0: 0})
        assert make().run().ok
        pair[0].update({"k": 1, "a": 1, "at": datetime.now(UTC) + timedelta(seconds=2)})
        until(lambda: held(pair[1]) == {0: 0, 1: 1})


QUERIES = """
import time
from datetime import date, datetime, timedelta
from prefect_builders import CopyBuilder

SINCE = (date.today() - timedelta(days=30)).isoformat()
STARTED = time.time()

def cutoff():
    return int(time.time()) - 3600

def by_constant(*stores):
    return CopyBuilder(*stores, query={"at": {"$gte": SINCE}})

def by_helper(*stores):
    query = {"at": {"$gte": cutoff()}}
    return CopyBuilder(
        *stores,
        query=query,
    )

class Recent(CopyBuilder):
    def __init__(self, *stores):
        super().__init__(*stores, {"at": {"$gte": datetime.now().replace(microsecond=0)}})

def fixed(*stores):
    return CopyBuilder(*stores, query={"at": {"$gte": datetime(2024, 1, 1)}})
"""


def test_a_watch_refuses_a_query_that_was_frozen_at_import(pair, tmp_path, monkeypatch):
    (tmp_path / "frozen_queries.py").write_text(QUERIES)
    monkeypatch.syspath_prepend(tmp_path)
    queries = importlib.import_module("frozen_queries")
    from_elsewhere = functools.partial(CopyBuilder, query={"at": datetime(2024, 1, 1, 0, 0, 0, 7)})
    for make in (queries.by_constant, queries.by_helper, queries.Recent, from_elsewhere):
        refusal = pytest.raises(ConfigurationError, match=r"stand still.*query=lambda now")
        with refusal, watching(make(*pair)):
            pass
    with watching(queries.fixed(*pair)) as until:
        until(pair[1].exists)


def test_a_green_run_is_right_as_days_pass_and_a_file_changes(sqlite, tmp_path):
    endings = model.live(sqlite, tmp_path, 150, first_seed=1, project=ProjectInTime)
    assert endings["green"]
    assert endings["from feeds"]
