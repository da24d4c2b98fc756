"""`watch` as a command, and `serve --watch` and `deploy --watch`, on a real Prefect server."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from prefect_builders import ConfigurationError, deploy
from tests.support.command import COMMAND
from tests.support.operating import Api, Project, is_alive, poll, pool_worker

DOUBLED = {k: 2 * k for k in range(12)}


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).fill()


def edit(project, k, n):
    project.fill([{"k": k, "n": n, "last_updated": 1}])


def test_a_watch_is_one_flow_run_that_tells_of_failures(api, project):
    def events():
        resource = {"id": [f"prefect-builders.builder.{project.name}"]}
        ours = {"resource": resource, "event": {"prefix": ["prefect-builders.watch"]}}
        found = api.post("events/filter", filter=ours | {"order": "ASC"})["events"]
        return {event["event"].rpartition(".")[2]: event["payload"] for event in found}

    with project.service("prefect-builders", "watch", "shop.py", "--retries", "0") as watch:
        poll(lambda: project.built() == DOUBLED)
        for n in range(50):
            edit(project, 0, n)
        poll(lambda: project.built()[0] == 98)
        (project.folder / "fail-3").touch()
        edit(project, 3, 100)
        assert "3: ValueError: no price" in poll(lambda: events().get("failing"))["message"]
        (project.folder / "fail-3").unlink()
        poll(lambda: events().get("recovered"))
        assert project.built()[3] == 200
        watch.process.send_signal(signal.SIGTERM)
        assert watch.process.wait(60) == 0
    (run,) = api.post("flow_runs/filter", flows={"name": {"any_": [project.name]}})
    assert run["state"]["type"] == "COMPLETED"
    assert not api.post("task_runs/filter", task_runs={"flow_run_id": {"any_": [run["id"]]}})
    assert len(api.logs(run["id"])) < 15
    (page,) = api.artifacts(run["id"])
    assert "its watch has ended" in page["data"]


def test_a_terminal_shows_the_lag_and_the_rate(project):
    ours, theirs = pty.openpty()
    command = [COMMAND, "watch", "shop.py", "--local"]
    env, shown = os.environ | {"TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen(command, cwd=project.code, env=env, stderr=theirs) as watch:
        os.close(theirs)
        try:
            while b"watching" not in shown:
                shown += os.read(ours, 4096)
        finally:
            watch.send_signal(signal.SIGINT)
    os.close(ours)
    assert watch.returncode == 0
    assert all(word in shown.decode() for word in (project.name, "lag", "rate", "/s", "12 built"))


def test_serve_keeps_exactly_one_watch_alive(api, project):
    def running():
        return [run["id"] for run in api.runs(deployment, "RUNNING")]

    with project.service("prefect-builders", "serve", "shop.py", "--watch") as server:
        deployment = poll(lambda: api.deployment(f"{project.name}/shop-watch"))["id"]
        poll(lambda: project.built() == DOUBLED)
        (first,) = running()
        psutil.Process(project.seen()[0][1]).parent().kill()
        edit(project, 0, 50)
        poll(lambda: project.built()[0] == 100)
        (second,) = running()
        assert api.state(first)["type"] == "CRASHED"

        process = psutil.Process(project.seen()[-1][1]).parent()
        third = api.start(deployment)  # as a person does, to load new code
        assert api.ending(second)["name"] == "Replaced"
        process.wait(60)
        edit(project, 0, 60)
        poll(lambda: project.built()[0] == 120)
        assert running() == [third]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert {run["id"] for run in api.runs(deployment) if run["run_count"]} == {first, second, third}


def test_deploy_starts_a_watch_beside_the_scheduled_deployment(api, project, monkeypatch):
    monkeypatch.chdir(project.code)
    pool = api.pool()
    with pytest.raises(ConfigurationError, match="give watch or cron"):
        deploy("shop.py", pool=pool, watch=True, cron="0 3 * * *")
    (nightly,) = deploy("shop.py", pool=pool, cron="0 3 * * *")
    (watch,) = deploy("shop.py", pool=pool, watch=True)
    assert watch.name == f"{nightly.name}-watch"
    assert [run["state"]["type"] for run in api.runs(watch.id)] == ["SCHEDULED"]


def test_a_pool_keeps_exactly_one_watch_alive(api, project, monkeypatch):
    def running():
        return [run["id"] for run in api.runs(watch.id, "RUNNING")]

    def builds(n):
        """Gives the process of the watch that built the edit."""
        edit(project, 0, n)
        poll(lambda: project.built().get(0) == 2 * n)
        return psutil.Process(project.seen()[-1][1]).parent()

    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    settings = {"pool": api.pool(), "watch": True, "workers": 1}
    (watch,) = deploy("shop.py", **settings)
    with pool_worker(api.server, settings["pool"], project.folder):
        process = builds(50)
        (first,) = running()
        helpers = process.children(recursive=True)
        process.kill()
        assert api.ending(first)["type"] == "CRASHED"
        poll(lambda: not any(is_alive(each.pid) for each in helpers))
        process = builds(60)
        (second,) = running()

        deploy("shop.py", **settings)
        assert api.ending(second)["name"] == "Replaced"
        poll(lambda: not is_alive(process.pid))
        builds(70)
        assert api.ending(second)["name"] == "Replaced"  # its own last word leaves that standing
        (third,) = running()
    assert [run["id"] for run in api.runs(watch.id)] == [first, second, third]
