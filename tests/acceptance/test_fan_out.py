"""Chunks as flow runs, on real `process` pool workers that share no folder of Prefect's."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import version

import psutil
import pytest

from prefect_builders import ConfigurationError, deploy
from tests.support.command import command
from tests.support.operating import Api, Project, is_alive, poll, pool_worker, tables_with, unique
from tests.support.proxy import Proxy
from tests.support.servers import BIN

WORKERS = ["prefect-docker", "prefect-kubernetes"]


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


def project_in(tmp_path, monkeypatch, **settings):
    project = Project(tmp_path, **settings)
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return project


@pytest.fixture
def project(tmp_path, monkeypatch):
    return project_in(tmp_path, monkeypatch).fill()


def children(api, run):
    return api.post("flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [run]}})


def states(api, run):
    return sorted(child["state_type"] for child in children(api, run))


def test_a_lost_worker_costs_its_chunk_and_retry_redoes_only_what_failed(api, project):
    pool, hold, fail = api.pool(), project.folder / "hold", project.folder / "fail-11"
    settings = {"chunks": 2, "max_jobs": 1, "workers": 1, "retries": 1, "crash_after": 40}
    [made] = deploy("shop.py", pool=pool, fan_out=True, **settings)
    hold.touch()
    fail.touch()
    with ExitStack() as stack:
        workers = [pool_worker(api.server, pool, project.folder) for _ in range(3)]
        for worker in workers:
            worker.command += ["--limit", "1"]  # so the parent and its chunk have one each
        for worker in workers[:2]:
            stack.enter_context(worker)
        poll(lambda: len(api.post(f"work_pools/{pool}/workers/filter")) == 2)
        run = api.start(made.id, multiplier=3)
        [(_, pid)] = poll(project.seen)
        assert states(api, run) == ["RUNNING"]
        above = {process.pid for process in psutil.Process(pid).parents()}
        next(worker for worker in workers[:2] if worker.process.pid in above).stop()
        hold.unlink()
        stack.enter_context(workers[2])
        ending = api.ending(run, 200)
        assert (ending["type"], "11 built" in ending["message"]) == ("FAILED", True)
        assert states(api, run) == ["COMPLETED", "CRASHED", "FAILED"]
        assert project.keys_seen() == [0, *range(12), 11]

        fail.unlink()
        api.set_state(run, "SCHEDULED", "AwaitingRetry")
        api.completes(run)
    assert project.keys_seen() == [11]
    assert project.built() == {k: 3 * k for k in range(12)}


def test_error_details_stay_out_of_prefect(api, tmp_path, monkeypatch):
    secret = unique("ada")
    project = project_in(tmp_path, monkeypatch, extra="__builder__.error_details = False\n")
    project.fill([{"k": 1, "n": 1}, {"k": secret, "error": secret}])
    pool = api.pool()
    [made] = deploy("shop.py", pool=pool, fan_out=True, chunks=1, workers=1, retries=0)
    with pool_worker(api.server, pool, project.folder):
        ending = api.ending(api.start(made.id))
    assert (ending["type"], "1 failed" in ending["message"]) == ("FAILED", True)
    assert tables_with(api.server, secret) == set()


def test_cancel_stops_every_chunk(api, project):
    pool = api.pool()
    [made] = deploy("shop.py", pool=pool, fan_out=True, chunks=3, max_jobs=2, workers=1)
    (project.folder / "hold").touch()
    with pool_worker(api.server, pool, project.folder):
        run = api.start(made.id)
        poll(lambda: len(project.seen()) == 2)
        api.set_state(run, "CANCELLING", "Cancelling")
        assert api.ending(run)["type"] == "CANCELLED"
        poll(lambda: not any(is_alive(pid) for _, pid in project.seen()), 30)
        poll(lambda: states(api, run) == ["CANCELLED"] * 2)
    assert project.built() == {}


def test_a_lost_answer_starts_no_chunk_twice_and_waiting_costs_few_requests(api, project):
    pool, hold = api.pool(), project.folder / "hold"
    [made] = deploy("shop.py", pool=pool, fan_out=True, chunks=3, max_jobs=3, workers=1)
    hold.touch()
    with Proxy(api.server.api, lose="/create_flow_run") as proxy:
        with pool_worker(proxy, pool, project.folder):
            run = api.start(made.id)
            poll(lambda: len(project.seen()) >= 3, 200)
            time.sleep(5)  # for the logs of the chunks' start
            before = len(proxy.requests)
            time.sleep(15)
            waiting = proxy.requests[before:]
            hold.unlink()
            api.completes(run)
        starts = [each for each in proxy.requests if each.endswith("/create_flow_run")]
    assert len(starts) > 3
    assert states(api, run) == ["COMPLETED"] * 3
    assert project.keys_seen() == list(range(12))
    of_the_runs = [each for each in waiting if "/work_pools/" not in each]
    assert 0 < len(of_the_runs) <= 80 / 4, of_the_runs


def test_a_pipeline_in_a_pool_with_one_slot(api, tmp_path, monkeypatch):
    both = "\n__builders__ = [__builder__, shuffled]\n"
    project, pool = project_in(tmp_path, monkeypatch, extra=both).fill(), api.pool()
    api.request("PATCH", f"work_pools/{pool}", {"concurrency_limit": 1}).raise_for_status()
    [made] = deploy("shop.py", pool=pool, fan_out=True, chunks=2, workers=2)
    with pool_worker(api.server, pool, project.folder):
        api.completes(api.start(made.id))
    assert project.built() == project.built("shuffled") == {k: 2 * k for k in range(12)}
    chunks = api.runs(api.deployment("pipeline chunk/shop")["id"])
    assert [chunk["state_name"] for chunk in chunks] == ["Skipped"] * 4


JOB = """
import asyncio, json, sys
from prefect.client.schemas.objects import FlowRun, WorkPool
from prefect.client.schemas.responses import DeploymentResponse
from prefect_docker.worker import DockerWorker
from prefect_kubernetes.worker import KubernetesWorker

run, deployment = FlowRun(**json.loads(sys.argv[1])), DeploymentResponse(**json.loads(sys.argv[2]))
jobs = {}
for worker in (DockerWorker, KubernetesWorker):
    template = worker.get_default_base_job_template()
    making = worker.job_configuration.from_template_and_values(template, deployment.job_variables)
    job = asyncio.run(making)
    pool = WorkPool(name="pool", type=worker.type, default_queue_id=run.work_queue_id)
    job.prepare_for_flow_run(run, deployment, work_pool=pool)
    jobs[worker.type] = job.model_dump(mode="json")
print(json.dumps(jobs))
"""


def test_the_jobs_that_container_workers_would_submit(api, tmp_path, monkeypatch, dead_port):
    """The workers' packages get an environment of their own, as Prefect loads them in every run."""
    environment, versions = tmp_path / "environment", [f"prefect=={version('prefect')}"]
    install = ["pip", "install", "--python", environment, *versions]
    for step in (["venv", "--python", sys.executable, environment], [*install, *WORKERS]):
        subprocess.run([BIN / "uv", "-q", *step], check=True)
    variables = {"image": {"type": "string"}, "env": {"type": "object"}}
    template = {"job_configuration": {n: f"{{{{ {n} }}}}" for n in variables}}
    pool = api.pool("kubernetes", template | {"variables": {"properties": variables}})
    settings = {"pool": pool, "fan_out": True, "image": "shop:1", "cron": "0 3 * * *"}
    project_in(tmp_path / "local", monkeypatch)
    with pytest.raises(ConfigurationError, match="cannot be reached from other machines"):
        deploy("shop.py", **settings)

    login = f'"127.0.0.1", {dead_port}, username="u", password="hunter2-hunter2"'
    project = project_in(tmp_path / "a", monkeypatch, store=f'MongoStore("shop", name, {login})')
    deploy("shop.py", job_variables={"env.REGION": "eu"}, **settings)
    found = api.deployment(f"{project.name} chunk/shop")
    assert (found["schedules"], found["global_concurrency_limit"]) == ([], None)
    id = api.start(found["id"], builder=project.name, run="r", chunk=1, parameters={})
    given = [json.dumps(api.get(f"flow_runs/{id}")), json.dumps(found)]
    done = command("-c", JOB, *given, program=environment / "bin" / "python")
    assert done.returncode == 0, done.stderr
    assert "hunter2" not in f"{done.stdout} {given}"

    docker, kubernetes = json.loads(done.stdout).values()
    [container] = kubernetes["job_manifest"]["spec"]["template"]["spec"]["containers"]
    in_pod = {each["name"]: each.get("value") for each in container["env"]}
    for image, words, env in [
        (docker["image"], docker["command"].split(), docker["env"]),
        (container["image"], container["args"], in_pod),
    ]:
        assert (image, words) == ("shop:1", ["prefect", "flow-run", "execute"])
        assert (env["PREFECT__FLOW_RUN_ID"], env["REGION"]) == (id, "eu")
        assert env["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] == "30"
