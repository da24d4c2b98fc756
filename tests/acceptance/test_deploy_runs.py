"""Deployments run by real `process` pool workers."""

import shutil
import sys
from contextlib import closing

import pytest

from prefect_builders import deploy
from tests.support.operating import Api, Project, is_alive, poll, pool_worker

DOUBLED = {k: 2 * k for k in range(12)}


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path).fill()
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return project


def test_a_schedule_from_git_builds_what_changed_and_outlives_a_dead_machine(api, project):
    pool, hold = api.pool(), project.folder / "hold"
    settings = {"pool": pool, "source": project.commit(), "branch": "main", "crash_after": 40}
    [made] = deploy("shop.py", interval="8s", workers=1, **settings)
    (project.code / "shop.py").unlink()  # only the repository has it now

    with pool_worker(api.server, pool, project.folder):
        [first, *_] = poll(lambda: api.runs(made.id, "COMPLETED"))
        assert project.built() == DOUBLED
        assert project.keys_seen() == list(range(12))
        hold.touch()
        project.fill([{"k": 3, "n": 50, "last_updated": 2}])
        poll(project.seen)
        [doomed] = api.runs(made.id, "RUNNING")
    hold.unlink()
    assert project.keys_seen() == [3]

    with pool_worker(api.server, pool, project.folder):
        ending = api.ending(doomed["id"])
        assert (ending["type"], project.seen()) == ("CRASHED", [])
        assert "No heartbeat for 40 s" in ending["message"]
        poll(lambda: sum(event["built"] for event in api.events(project.name)) == 13)
    assert project.keys_seen() == [3]
    assert project.built() == DOUBLED | {3: 100}
    counts = [(event["built"], event["unchanged"]) for event in api.events(project.name)]
    assert (counts[0], (1, 11) in counts) == ((12, 0), True)
    assert all(run["auto_scheduled"] for run in api.runs(made.id))
    assert api.state(first["id"])["type"] == "COMPLETED"  # though it has long been silent


def test_retry_on_another_worker_redoes_only_what_failed(api, project):
    pool, settings = api.pool(), {"chunks": 4, "workers": 1, "retries": 0}
    [template] = deploy("shop.py", pool=pool, **settings)
    [shuffled] = deploy("shop.py:shuffled", pool=pool, **settings)
    (project.folder / "fail-5").touch()
    with pool_worker(api.server, pool, project.folder):
        runs = [api.start(template.id), api.start(shuffled.id)]
        assert [api.ending(run)["type"] for run in runs] == ["FAILED", "FAILED"]
    lost = set(range(12)) - set(project.built("shuffled"))
    assert len(lost) == 3
    project.keys_seen()

    (project.folder / "fail-5").unlink()
    with pool_worker(api.server, pool, project.folder):
        for run in runs:
            api.set_state(run, "SCHEDULED", "AwaitingRetry")
        for run in runs:
            api.completes(run)
    assert project.keys_seen() == sorted([5, *lost])
    assert project.built() == project.built("shuffled") == DOUBLED


def test_a_second_run_waits_and_cancel_leaves_no_process(api, project, tmp_path):
    """The builder is an installed module here, and another deployment runs after it."""
    site, follower = tmp_path / "site", Project(tmp_path / "follower").fill()
    site.mkdir()
    shutil.move(project.code / "shop.py", site / "installed_shop.py")
    sys.path.append(str(site))
    pool, hold = api.pool(), project.folder / "hold"
    [made] = deploy("installed_shop", pool=pool, workers=1)
    [after] = deploy("shop.py", pool=pool, source=follower.code, after=project.name, workers=1)
    assert str(tmp_path) not in str(api.deployment(made.name))
    hold.touch()
    with pool_worker(api.server, pool, tmp_path, PYTHONPATH=str(site)):
        first = api.start(made.id)
        [(_, pid)] = poll(project.seen)
        second = api.start(made.id)
        poll(lambda: api.state(second)["name"] == "AwaitingConcurrencySlot")

        api.set_state(first, "CANCELLING", "Cancelling")
        assert api.ending(first, seconds=20)["type"] == "CANCELLED"
        poll(lambda: not is_alive(pid), 5)
        assert (project.built(), api.runs(after.id)) == ({}, [])

        hold.unlink()
        api.completes(second)
        [triggered] = poll(lambda: api.runs(after.id))
        api.completes(triggered["id"])
    assert project.built() == follower.built() == DOUBLED
