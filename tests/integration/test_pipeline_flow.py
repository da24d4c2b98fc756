"""Pipelines on a real Prefect server."""

import json
import os
import signal
import subprocess
import threading
import time
import uuid
from contextvars import copy_context
from datetime import datetime

import psutil
import pytest
from prefect import flow

from prefect_builders import (
    Builder,
    BuildFailed,
    ConfigurationError,
    CopyBuilder,
    MapBuilder,
    builder_flow,
    pipeline_flow,
)
from prefect_builders.dataflow import DataFlow, FunctionNode
from prefect_builders.flows.as_flow import as_flow
from prefect_builders.loading.files import load
from prefect_builders.mapreduce import ChainReducer, MapReduceBuilder
from prefect_builders.stores import JSONStore, MemoryStore, SQLiteStore
from tests.support.servers import BIN, Service, wait_for

pytestmark = pytest.mark.usefixtures("prefect")


def filled(store, count=3):
    store.update([{"k": k, "n": k, "last_updated": 1} for k in range(count)])
    return store


def mapper(name, source, target, function=lambda item: {"n": item["n"] + 1}):
    return MapBuilder.from_function(function, source, target, name=name)


def runs_of(server, name):
    return server.post("flow_runs/filter", flows={"name": {"any_": [name]}})


def subflows(server, run):
    """The states of a run's subflows, by the name of their flow."""
    found = server.post("flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [run]}})
    flows = server.post("flows/filter", flows={"id": {"any_": [r["flow_id"] for r in found]}})
    names = {each["id"]: each["name"] for each in flows}
    return sorted((names[r["flow_id"]], r["state_type"]) for r in found)


def hand_written(source, target, log):
    class Noting(Builder):
        def get_items(self):
            return self.sources[0].query()

        def update_targets(self, items):
            with log.open("a") as file:
                print(self.sources[0].name, file=file)
            self.targets[0].update([{"k": item["k"], "n": item["n"]} for item in items])

    return Noting(source, target)


def test_side_by_side_builders_share_a_store_that_the_first_to_end_does_not_close(
    prefect, mongo, tmp_path
):
    items, shared, quick, slow = (mongo(name, key="k") for name in ("items", "a", "quick", "slow"))
    started, ended = tmp_path / "started", tmp_path / "ended"

    class Quick(MapBuilder):
        def unary_function(self, item):
            while not started.exists():
                time.sleep(0.02)
            return {}

        def finalize(self):
            super().finalize()
            ended.touch()

    class Slow(Builder):
        def get_items(self):
            for item in shared.query(batch_size=1):  # a cursor that needs its client to the end
                started.touch()
                wait_for(ended.exists)
                yield item

        def update_targets(self, items):
            slow.update(items)

    builders = [Slow(shared, slow), Quick(shared, quick), mapper("First", filled(items), shared)]
    state = pipeline_flow(builders, workers=2, retries=0)(return_state=True)
    report = state.result()
    assert (report.built, quick.count(), slow.distinct("n")) == (9, 3, [1, 2, 3])
    assert subflows(prefect, str(state.state_details.flow_run_id)) == [
        (name, "COMPLETED") for name in ("First", "Quick", "Slow")
    ]
    assert "close" not in vars(shared)


def test_the_builders_share_one_budget(sqlite, tmp_path):
    def busy(item):
        (mine := tmp_path / f"{uuid.uuid4()}.busy").touch()
        for _ in range(300):  # long enough to meet any other that is busy
            most = len(list(tmp_path.glob("*.busy")))
            (tmp_path / f"{most}.seen").touch()
        mine.unlink()
        return {}

    source = filled(sqlite("items", key="k"), 40)
    builders = [mapper(name, source, sqlite(name, key="k"), busy) for name in "ab"]
    assert pipeline_flow(builders, workers=2)().built == 80
    assert max(int(path.stem) for path in tmp_path.glob("*.seen")) <= 2


def test_a_failure_skips_its_dependents_and_a_retry_resumes_there(prefect, sqlite, tmp_path):
    log, mended, attempts = tmp_path / "log", tmp_path / "mended", []
    items, a, b, c, d = (sqlite(name, key="k") for name in ("items", *"abcd"))

    def fragile(item):
        if item["k"] == 1 and not mended.exists():
            raise ValueError("no price")
        return {"n": item["n"]}

    def mend(flow, run, state):
        attempts.append((c.count(), d.count()))
        if len(attempts) == 2:
            mended.touch()

    builders = [
        mapper("Last", b, c),
        mapper("Fragile", a, b, fragile),
        hand_written(filled(items), a, log),
        mapper("Other", a, d),
    ]
    # Prefect's own retry reruns the body under the same id, as Retry in the UI does.
    retrying = pipeline_flow(builders, retries=0).with_options(retries=1, on_running=[mend])
    state = retrying(return_state=True)
    assert attempts == [(0, 0), (0, 3)]
    built = {name: step.report.built for name, step in state.result().steps.items()}
    assert built == {"Noting": 0, "Fragile": 1, "Other": 0, "Last": 3}
    assert len(log.read_text().splitlines()) == 1
    runs = subflows(prefect, str(state.state_details.flow_run_id))
    assert [run for run in runs if run[0] in ("Fragile", "Last")] == [
        ("Fragile", "COMPLETED"),
        ("Fragile", "FAILED"),
        ("Last", "COMPLETED"),
    ]


def test_twins_with_one_target_both_run_in_the_order_listed(sqlite, tmp_path):
    target, log = sqlite("out", key="k"), tmp_path / "log"
    sources = [JSONStore(tmp_path / f"{name}.json", read_only=False, key="k") for name in "ba"]
    report = pipeline_flow([hand_written(filled(s), target, log) for s in sources])()
    assert list(report.steps) == ["Noting.out.1", "Noting.out.2"]
    assert log.read_text().split() == ["b.json", "a.json"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:maggma")
def test_maggma_and_map_reduce_builders(mongod, database, mongo):
    from maggma.builders import CopyBuilder as TheirCopy
    from maggma.stores import MongoStore as TheirStore

    def theirs(name):
        return TheirStore(database, name, host=mongod.host, port=mongod.port, key="k")

    mongo("items", key="k").update(
        [{"k": k, "last_updated": datetime(2020, 1, 1)} for k in range(5)]
    )
    sums = mongo("sums", key="k")
    parity = MapReduceBuilder(
        mongo("copy", key="k"),
        sums,
        [lambda item: [(item["k"] % 2, item["k"])]],
        lambda key, values: {"value": sum(values)},
        name="Parity",
    )
    builders = [parity, TheirCopy(theirs("items"), theirs("copy"))]
    assert list(pipeline_flow(builders)().steps) == ["CopyBuilder", "Parity"]
    assert {doc["k"]: doc["value"] for doc in sums.query()} == {0: 6, 1: 4}


def test_a_query_narrows_only_the_first_builders():
    items, a, b = filled(MemoryStore(key="k")), MemoryStore(key="k"), MemoryStore(key="k")
    pipeline_flow([mapper("B", a, b), mapper("A", items, a)])(query={"n": 0})
    assert b.distinct("n") == [2]


STUCK = """
import os, time
from pathlib import Path
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

HERE = Path(__file__).parent

def store(name):
    return SQLiteStore(HERE / "shop.db", name, key="k")

def work(item):
    (HERE / f"{os.getpid()}.pid").touch()
    while (HERE / "hold").exists():
        time.sleep(0.05)
    return {"n": 1 / item["n"]}

__builders__ = [
    MapBuilder.from_function(work, store(source), store(target), name=target)
    for source, target in [("left", "last"), ("items", "left"), ("items", "right")]
]
"""


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "stuck_shop.py").write_text(STUCK)
    with SQLiteStore(tmp_path / "shop.db", "items", key="k") as items:
        items.update({"k": 1, "n": 4, "last_updated": 1})
    return tmp_path


def two_workers(shop):
    pids = wait_for(lambda: len(found := list(shop.glob("*.pid"))) == 2 and found)
    return [psutil.Process(int(path.stem)) for path in pids]


def test_cancel_stops_every_builders_workers(prefect, shop, monkeypatch):
    monkeypatch.syspath_prepend(shop)
    (shop / "hold").touch()
    name, states = f"cancelled-{uuid.uuid4()}", []
    pipeline = as_flow(load(str(shop / "stuck_shop.py")), workers=2, name=name)
    thread = threading.Thread(
        target=copy_context().run, args=[lambda: states.append(pipeline(return_state=True))]
    )
    thread.start()
    workers = two_workers(shop)
    [run] = runs_of(prefect, name)
    prefect.post(f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    thread.join()
    assert states[0].is_cancelled()
    assert not any(worker.is_running() for worker in workers)
    assert subflows(prefect, run["id"]) == [("left", "CANCELLED"), ("right", "CANCELLED")]


def test_ctrl_c_stops_every_builders_workers(shop):
    (shop / "hold").touch()
    command = [BIN / "prefect-builders", "run", "stuck_shop.py", "--workers", "2"]
    with Service(command, shop / "log", cwd=shop) as run:
        workers = two_workers(shop)
        os.kill(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) != 0
        assert not any(worker.is_running() for worker in workers)
    assert "Traceback" not in (shop / "log").read_text()


def test_run_takes_a_selection_and_reports_each_builder(shop):
    with SQLiteStore(shop / "shop.db", "items", key="k") as items:
        items.update({"k": 0, "n": 0, "last_updated": 1})
    command = ["run", "stuck_shop.py", "--select", "left", "--downstream", "--retries=0", "--json"]
    ran = subprocess.run([BIN / "prefect-builders", *command], cwd=shop, capture_output=True)
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["ok"], report["built"], report["failed"]) == (1, False, 1, 1)
    assert {n: s["state"] for n, s in report["steps"].items()} == {
        "left": "failed",
        "last": "skipped",
    }


def test_a_failed_pipeline_raises_with_its_report():
    items, a = filled(MemoryStore(key="k")), MemoryStore(key="k")
    builders = [
        mapper("A", items, a, lambda item: {"n": 1 / item["n"]}),
        CopyBuilder(a, MemoryStore()),
    ]
    with pytest.raises(BuildFailed, match=r"(?s)ZeroDivisionError.*CopyBuilder: skipped: A failed"):
        pipeline_flow(builders, retries=0)()


def test_as_flow_takes_whatever_a_file_holds():
    items, a, b = (MemoryStore(key="k") for _ in range(3))
    first, second = mapper("A", items, a), mapper("B", a, b)
    assert as_flow(first).name == as_flow([first]).name == "A"
    assert as_flow([second, first]).fn.builders == [first, second]
    assert as_flow([second, first], select="B").fn.builders == [second]

    settings = {"retries": 5, "workers": 3, "name": "mine", "timeout_seconds": 9}
    for own in (builder_flow(first, **settings), pipeline_flow([first, second], **settings)):
        assert as_flow(own) is own
        changed = as_flow(own, workers=1, version="2")
        assert (changed.name, changed.timeout_seconds, changed.version) == ("mine", 9, "2")
        assert (changed.fn.options.retries, changed.fn.options.workers) == (5, 1)
        assert "was 1 at" in changed.parameters.properties["workers"]["description"]
        assert own.fn.options.workers == 3
    assert as_flow(own, select="A").fn.builders == [first]

    (nodes := DataFlow("nodes")).add_node(FunctionNode("f", lambda: 1))
    chain = ChainReducer().add_data(([1, 2],)).set_reducer(sum)
    assert as_flow(as_flow(chain), retries=0)() == 3
    for obj, settings, message in [
        (first, {"node_timeout": 1}, "node_timeout does not apply"),
        (first, {"select": "B"}, "no 'B' to select"),
        (nodes, {"chunks": 2}, "chunks is for builders"),
        (chain, {"workers": 2}, "workers does not apply"),
        (chain, {"select": "A"}, "no parts to select"),
        (flow(lambda: 1, name="plain"), {"retries": 1}, "retries does not apply"),
        ("text", {}, "is not a builder"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            as_flow(obj, **settings)
