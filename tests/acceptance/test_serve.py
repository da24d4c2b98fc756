"""`serve`, and Prefect's own ways to deploy a module-level `builder_flow`."""

import pickle
import shutil
import signal
import sys
from contextlib import closing

import pytest

from prefect_builders import ConfigurationError, builder_flow, deploy, serve
from prefect_builders.loading.files import load
from prefect_builders.stores import SQLiteStore
from tests.support.operating import Api, Project, poll, pool_worker
from tests.support.servers import ROOT

DOUBLED = {k: 2 * k for k in range(12)}
FLOWS = """
from prefect_builders import builder_flow

plain = builder_flow(__builder__, workers=1)
renamed = plain.with_options(name=plain.name + "-renamed")

if __name__ == "__main__":
    renamed.serve("own")
"""


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path, FLOWS).fill()
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    return project


def test_serve_runs_its_schedule_and_pauses_it_when_stopped(api, project):
    """It serves a pipeline, which `deploy` then takes over."""
    with (project.code / "shop.py").open("a") as file:
        file.write("__builders__ = [__builder__, shuffled]")
    name = "pipeline/shop"
    arguments = ["serve", "shop.py", "--interval", "5s", "--workers", "1", "--chunks", "1"]
    with project.service("prefect-builders", *arguments) as server:
        deployment = poll(lambda: api.deployment(name))["id"]
        poll(lambda: api.runs(deployment, "COMPLETED"))
        assert project.built() == project.built("shuffled") == DOUBLED
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert f"Serving {name}" in server.log.read_text()
    assert api.deployment(name)["paused"]

    deploy("shop.py", pool=api.pool())
    assert not api.deployment(name)["paused"]
    with pytest.raises(ConfigurationError, match="is deployed on the pool"):
        serve("shop.py")


def test_prefects_own_serve(api, project):
    with project.service("python", "shop.py"):
        deployment = poll(lambda: api.deployment(f"{project.name}-renamed/own"))
        api.completes(api.start(deployment["id"]))
    assert deployment["global_concurrency_limit"]["limit"] == 1
    assert project.built() == DOUBLED
    assert load("shop.py").plan().to_build == 0  # the same code, however it travelled


def test_prefects_own_deploy_and_the_example_prefect_yaml(api, project, tmp_path):
    from prefect import flow

    pool = api.pool()
    sourced = flow.from_source(project.code, "shop.py:renamed").with_options(description="Ours")
    deployment = sourced.deploy("sourced", work_pool_name=pool, print_next_steps=False)

    example = Project(tmp_path / "example")
    shutil.copytree(ROOT / "examples" / "deploying", example.code, dirs_exist_ok=True)
    settings = example.code / "prefect.yaml"
    settings.write_text(settings.read_text().replace("name: builders", f"name: {pool}"))
    assert example.run("python", "shop.py").returncode == 0
    done = example.run("prefect", "--no-prompt", "deploy", "--all")
    assert done.returncode == 0, done.stdout + done.stderr

    with pool_worker(api.server, pool, tmp_path):
        nightly = api.deployment("Multiply/nightly")["id"]
        for run in [api.start(deployment), api.start(nightly)]:
            api.completes(run)
    assert project.built() == DOUBLED
    assert load("shop.py").plan().to_build == 0
    with SQLiteStore(example.code / "shop.db", "multiplied", key="id") as target:
        assert (target.count(), target.query_one({"id": 7})["price"]) == (1_000, 21)


def test_a_flows_entrypoint_is_its_variable(api, project):
    from prefect.flows import load_flow_from_entrypoint
    from prefect.types.entrypoint import EntrypointType

    renamed = load("shop.py:renamed")
    assert renamed.to_deployment("a").entrypoint == "shop.py:renamed"
    assert renamed.with_options(version="2").to_deployment("a").entrypoint == "shop.py:plain"
    assert renamed.to_deployment("a", concurrency_limit=3).concurrency_limit == 3
    made = renamed.deploy(
        "by-module", api.pool(), entrypoint_type=EntrypointType.MODULE_PATH, print_next_steps=False
    )
    assert load_flow_from_entrypoint(api.get(f"deployments/{made}")["entrypoint"]) is renamed
    with pytest.raises(ConfigurationError, match="top level of a Python file"):
        builder_flow(load("shop.py")).to_deployment("a")


def test_a_running_flow_is_pickled_without_its_builder(api):
    import cloudpickle

    from prefect_builders.flows.deployable import DeployableFlow

    payload = "the builder and its password"
    flow = DeployableFlow(lambda: payload and cloudpickle.dumps(flow), name="carrier")
    assert payload.encode() in cloudpickle.dumps(flow)
    sent = flow()
    assert payload.encode() not in sent
    assert pickle.loads(sent).name == "carrier"
