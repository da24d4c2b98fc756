"""Chunks on a real Dask scheduler with two worker processes."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from types import SimpleNamespace

import psutil
import pytest
from prefect.flows import load_flow_from_entrypoint

from prefect_builders import BuildFailed, ConfigurationError, builder_flow
from prefect_builders.deployments.dask import task_runner_for
from prefect_builders.deployments.entrypoint import Entrypoint
from prefect_builders.loading.files import load
from tests.support.operating import Api, Project, is_alive, tables_with, unique
from tests.support.servers import BIN, Service, free_port, wait_for

distributed = pytest.importorskip("distributed")

DOUBLED = {k: 2 * k for k in range(12)}
TROUBLED = """
class Troubled(Multiply):
    def unary_function(self, item):
        if item["k"] == 1:
            time.sleep(600)
        if item["k"] == 8 and not (SIGNALS / "failed-once").exists():
            (SIGNALS / "failed-once").touch()
            raise OSError("a passing fault")
        return super().unary_function(item)


troubled = Troubled(store("items"), store("doubled"), timeout=1)
pipeline = [__builder__, shuffled]
quiet = Multiply(store("items"), store("doubled"), error_details=False)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its workers know neither the builder's file nor Prefect's address."""
    folder, port = tmp_path_factory.mktemp("dask"), free_port()
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [BIN / "dask", "worker", address, "--nthreads", 1, "--no-nanny", *local]
    commands = [[BIN / "dask", "scheduler", "--port", port, *local], worker, worker]
    with ExitStack() as stack:
        _, *workers = services = [
            Service(command, folder / f"{n}.log", {"PREFECT_API_URL": ""}, folder)
            for n, command in enumerate(commands)
        ]
        for service in services:
            stack.callback(service.start().stop, signal.SIGKILL)
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield SimpleNamespace(address=address, workers=workers)


@pytest.fixture
def project(prefect, mongod, database, mongo, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    store = f"MongoStore({database!r}, name, {mongod.host!r}, {mongod.port}, key='k')"
    return Project(tmp_path, TROUBLED, store).fill(store=mongo("items", key="k"))


def flow_on(cluster, project):
    builder = load(str(project.code / "shop.py"))
    return builder_flow(builder, task_runner=task_runner_for(cluster.address))


def test_the_command_spreads_a_pipeline_with_a_hand_written_builder(cluster, project, mongo):
    arguments = ["shop.py:pipeline", "--dask", cluster.address, "--chunks", 1, "--json"]
    done = project.run("prefect-builders", "run", *arguments)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["built"] == 24
    for name in ("doubled", "shuffled"):
        assert project.built(store=mongo(name, key="k")) == DOUBLED


def test_timeouts_and_retries_keep_their_meaning(cluster, project, mongo):
    """The flow is the one that a worker makes for `deploy --dask`."""
    settings = {"chunks": 2, "retries": 1, "retry_delay": 0}
    entrypoint = Entrypoint(f"{project.code / 'shop.py'}:troubled", None, cluster.address, settings)
    with pytest.raises(BuildFailed) as failed:
        load_flow_from_entrypoint(entrypoint.path)()
    [failure] = failed.value.report.failures
    assert (failure.key, failure.error) == (1, "timed out after 1 s")
    assert project.built(store=mongo("doubled", key="k")) == DOUBLED | {1: None}
    assert [key for key in project.keys_seen() if key >= 6] == list(range(6, 12))  # once each


def test_error_details_stay_out_of_prefect(cluster, project, mongo, prefect):
    secret = unique("ada")
    mongo("items", key="k").update({"k": secret, "error": secret})
    arguments = ["shop.py:quiet", "--dask", cluster.address, "--chunks", 1, "--retries", 0]
    assert project.run("prefect-builders", "run", *arguments).returncode == 1
    assert secret in project.run("prefect-builders", "failures", "shop.py:quiet").stdout
    wait_for(lambda: "log" in tables_with(prefect, "(withheld)"))
    assert tables_with(prefect, secret) == set()


def test_cancel_stops_the_work_on_the_cluster(cluster, project, prefect):
    (project.folder / "hold").touch()
    with ThreadPoolExecutor(1) as thread, closing(Api(prefect)) as api:
        try:
            ended = thread.submit(copy_context().run, flow_on(cluster, project), return_state=True)
            wait_for(lambda: len(project.seen()) == 2)
            [run] = api.post("flow_runs/filter", flows={"name": {"any_": [project.name]}})
            api.set_state(run["id"], "CANCELLING", "Cancelling")
            assert ended.result(30).is_cancelled()
            wait_for(lambda: not any(is_alive(pid) for _, pid in project.seen()), 10)
        finally:
            (project.folder / "hold").unlink()


def test_a_worker_killed_mid_run_costs_only_its_work(cluster, project, mongo, monkeypatch):
    monkeypatch.setattr("prefect_builders.engine.run.cores", lambda: 1)
    (project.folder / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        try:
            ended = thread.submit(copy_context().run, flow_on(cluster, project))
            wait_for(lambda: len(project.seen()) == 2 or ended.done())
            busy = {psutil.Process(pid).ppid(): pid for _, pid in project.seen()}
            assert set(busy) == {worker.process.pid for worker in cluster.workers}
            (victim := cluster.workers[0].process).kill()
            wait_for(lambda: not is_alive(busy[victim.pid]), 10)
        finally:
            (project.folder / "hold").unlink()
        report = ended.result()
    assert (report.built, report.chunks) == (12, 8)  # four chunks for each of the cluster's threads
    assert project.built(store=mongo("doubled", key="k")) == DOUBLED
    assert len(project.seen()) == 13


def test_a_store_on_one_machine_is_refused(cluster, prefect, tmp_path):
    project = Project(tmp_path).fill()
    with pytest.raises(ConfigurationError, match="cannot be reached from other machines"):
        flow_on(cluster, project)()
    assert project.built() == {}


def test_a_bad_address_or_a_missing_extra_is_named(dead_port, monkeypatch):
    monkeypatch.setattr("prefect_builders.deployments.dask.CONNECT_SECONDS", 0.5)
    with pytest.raises(ConfigurationError, match="cannot reach a Dask scheduler"):
        task_runner_for(f"tcp://127.0.0.1:{dead_port}")
    with pytest.raises(ConfigurationError, match="not the address of a Dask scheduler"):
        task_runner_for("ftp://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "prefect_dask.task_runners", None)
    with pytest.raises(ConfigurationError, match=r"prefect-builders\[dask\]"):
        task_runner_for("tcp://127.0.0.1:1")
