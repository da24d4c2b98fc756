"""Dataflows on a real Prefect server and a real MongoDB."""

import ctypes
import json
import os
import threading
import time

import pandas as pd
import psutil
import pytest

from prefect_builders import BuildFailed, MapBuilder, dataflow_flow
from prefect_builders.dataflow import (
    BuilderNode,
    DataFlow,
    FunctionNode,
    MongoCSVReader,
    MongoCSVWriter,
    StoreReader,
    StoreWriter,
)
from prefect_builders.stores import MemoryStore, SQLiteStore
from tests.integration.stores.test_servers import write_certificate
from tests.support.runs import logs, task_runs
from tests.support.servers import BIN, Mongod, Service, wait_for


def dataflow_of(*parts):
    dataflow = DataFlow("test")
    for part in parts:
        (dataflow.add_edge if hasattr(part, "source") else dataflow.add_node)(part)
    return dataflow


def test_nodes_are_tasks_that_run_side_by_side_and_retry_with_fresh_inputs(prefect):
    meeting, seen = threading.Barrier(2), []

    def left(numbers: list, more) -> int:
        seen.append(numbers + more)
        more.append("spoilt")
        numbers.append("spoilt")
        if len(seen) == 1:
            raise OSError("away")
        meeting.wait(60)
        return 1

    def right(numbers: list) -> int:
        meeting.wait(60)
        return len(numbers)

    source, add = FunctionNode("{source}", lambda: [1, 2]), FunctionNode("add", lambda a, b: a + b)
    one, other = FunctionNode("left", left, more=[]), FunctionNode("right", right)
    dataflow = dataflow_of(
        source @ "result" > one @ "numbers",
        source @ "result" > other @ "numbers",
        one @ "result" > add @ "a",
        other @ "result" > add @ "b",
    )
    state = dataflow_flow(dataflow, retry_delay=0)(return_state=True)
    assert (state.is_completed(), add.result, seen) == (True, 3, [[1, 2], [1, 2]])
    tasks = task_runs(prefect, state, 4)
    assert {name: run["run_count"] for name, run in tasks.items()} == {
        "{source}": 1,
        "left": 2,
        "right": 1,
        "add": 1,
    }
    waited_for = {each["id"] for each in tasks["add"]["task_inputs"]["wait_for"]}
    assert waited_for == {tasks["left"]["id"], tasks["right"]["id"]}


def test_a_timeout_stops_a_sleep_a_loop_and_a_c_call(prefect, tmp_path):
    def stuck(how: str) -> None:
        (tmp_path / f"{os.getpid()}.pid").touch()
        if how == "sleep":
            time.sleep(600)
        if how == "c":
            ctypes.PyDLL(None).sleep(600)  # it holds the GIL
        while True:
            pass

    nodes = [FunctionNode(how, stuck, how=how) for how in ("sleep", "loop", "c")]
    patient = FunctionNode("patient", lambda: os.getpid()).with_options(timeout=120)
    with pytest.raises(BuildFailed) as raised:
        dataflow_flow(dataflow_of(*nodes, patient), retries=0, node_timeout=1, workers=4)()
    errors = [step.error for step in raised.value.report.steps.values()]
    assert errors == ["timed out after 1 s"] * 3 + [""]
    assert patient.result not in (None, os.getpid())
    assert [psutil.pid_exists(int(path.stem)) for path in tmp_path.glob("*.pid")] == [False] * 3


def test_a_timeout_stops_a_builder(prefect):
    (source := MemoryStore(key="k")).update({"k": 1, "last_updated": 1})
    builder = MapBuilder.from_function(lambda item: time.sleep(600), source, MemoryStore(key="k"))
    with pytest.raises(BuildFailed, match="build: failed: timed out after 1 s"):
        dataflow_flow(dataflow_of(BuilderNode("build", builder).with_options(timeout=1)))()


def test_stores_in_memory_serve_nodes_that_run_in_workers(prefect):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    builder = MapBuilder.from_function(lambda item: {"n": item["k"] * 2}, source, target)
    read = StoreReader("read", target).with_options(timeout=120)
    write = StoreWriter("write", source).with_options(timeout=120)
    make = FunctionNode("make", lambda: pd.DataFrame({"k": [1, 2]}))
    dataflow = dataflow_of(read, BuilderNode("build", builder), make @ "result" > write @ "dataset")
    assert dataflow_flow(dataflow)().built == 2
    assert read.dataset["n"].tolist() == [2, 4]


def test_a_failing_node_fails_the_run_and_prefect_sees_no_password_or_data(prefect):
    def send(dataset, connection: str):
        raise ValueError(f"refused by {connection.partition('//')[2]}")

    make = FunctionNode("make", lambda: pd.DataFrame({"cell": ["private" + "-cell"]}))
    uri = "mongodb://ann:flow-pass-1@localhost/"
    here = FunctionNode("here", send, connection=uri)
    there = FunctionNode("there", send, connection=uri).with_options(timeout=120)
    dataflow = dataflow_of(make @ "result" > here @ "dataset", make @ "result" > there @ "dataset")
    state = dataflow_flow(dataflow, retries=0)(return_state=True)
    assert state.is_failed()
    assert state.message.count("failed: ValueError: refused by ann:********@localhost") == 2
    wait_for(lambda: any("Finished in state Failed('Flow" in line for line in logs(prefect, state)))
    run = {"any_": [str(state.state_details.flow_run_id)]}
    known = [
        logs(prefect, state),
        task_runs(prefect, state, 3),
        prefect.post("flow_runs/filter", flow_runs={"id": run}),
        prefect.post("artifacts/filter", artifacts={"flow_run_id": run}),
    ]
    assert "flow-pass" not in json.dumps(known)
    assert "private-cell" not in json.dumps(known)


def test_a_retried_mongo_write_duplicates_nothing(prefect, mongod, database):
    table = pd.DataFrame({"state": ["NA", "NA", "NY"], "n": [1, 1, 2]})
    address, attempts = f"mongodb://{mongod.host}:{mongod.port}", []

    class LosesTheAnswer(MongoCSVWriter):
        def execute(self):
            super().execute()
            attempts.append(self.store.count())
            if len(attempts) == 1:
                raise ConnectionError

    read = MongoCSVReader("read", f"{mongod.host}:{mongod.port}", database, "rows")
    write = LosesTheAnswer("write", address, database, "rows")
    make = FunctionNode("make", lambda: table)
    dataflow_flow(dataflow_of(read, make @ "result" > write @ "dataset"), retry_delay=0)()
    assert attempts == [3, 3]
    assert read.dataset.equals(table)

    keyed = MongoCSVWriter("write", address, database, "keyed", key="state")
    read = MongoCSVReader("read", address, database, "keyed", columns=["state", "n"])
    for n in (1, 5):
        make = FunctionNode("make", lambda n=n: pd.DataFrame({"state": ["NA"], "n": [n]}))
        dataflow_of(read, make @ "result" > keyed @ "dataset").execute()
    assert read.dataset.to_dict("records") == [{"state": "NA", "n": 5}]


def test_the_mongo_nodes_verify_the_servers_certificate(needs_mongod, tmp_path):
    pem = write_certificate(tmp_path / "server.pem")
    options = ["--tlsMode", "requireTLS", "--tlsCertificateKeyFile", pem, "--tlsCAFile", pem]
    with Mongod(tmp_path, *options) as server:
        uri = f"mongodb://{server.host}:{server.port}/?tlsCertificateKeyFile={pem}"
        make = FunctionNode("make", lambda: pd.DataFrame({"n": [1]}))

        def round_trip(uri):
            read = MongoCSVReader("read", uri, "db", "rows", tls=True)
            write = MongoCSVWriter("write", uri, "db", "rows", tls=True)
            dataflow_of(read, make @ "result" > write @ "dataset").execute()
            return read.dataset["n"].tolist()

        assert round_trip(f"{uri}&tlsCAFile={pem}") == [1]
        with pytest.raises(BuildFailed, match="certificate is not trusted"):
            round_trip(f"{uri}&serverSelectionTimeoutMS=1500")


SERVED = """
from pathlib import Path
from prefect_builders import CopyBuilder
from prefect_builders.dataflow import BuilderNode, DataFlow, FunctionNode
from prefect_builders.stores import SQLiteStore

def store(name):
    return SQLiteStore(Path(__file__).with_name("shop.db"), name, key="k")

def fill():
    store("items").update({"k": 1, "last_updated": 1})

__builders__ = [CopyBuilder(store("b"), store("c")), CopyBuilder(store("a"), store("b"))]

source = FunctionNode("fill", fill)
build = BuilderNode("copy", CopyBuilder(store("items"), store("a")))
dataflow = DataFlow("served dataflow")
dataflow.add_edge(source @ "result" > build @ "after")
"""


def serve_and_run(server, folder, target, flow):
    """The state in which one run of a served deployment ends."""
    ours = {"flows": {"name": {"any_": [flow]}}, "deployments": {"name": {"like_": "served"}}}
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
    command = [BIN / "prefect-builders", "serve", target]
    with Service(command, folder / "log", {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}, folder):
        [deployment] = wait_for(lambda: server.post("deployments/filter", **ours))
        server.post(f"deployments/{deployment['id']}/create_flow_run")
        [run] = wait_for(lambda: server.post("flow_runs/filter", flow_runs=ended, **ours), 180)
    return run["state_type"]


def test_a_dataflow_and_a_pipeline_can_be_served(prefect, tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    assert serve_and_run(prefect, tmp_path, "served.py:dataflow", "served dataflow") == "COMPLETED"
    assert serve_and_run(prefect, tmp_path, "served.py", "pipeline") == "COMPLETED"
    with SQLiteStore(tmp_path / "shop.db", "c", key="k") as last:
        assert last.distinct("k") == [1]
