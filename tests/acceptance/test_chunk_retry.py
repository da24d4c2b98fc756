"""What a colleague is told who retries one chunk of a fanned-out run, and not the run itself."""

import sys
from contextlib import closing

from prefect_builders import deploy
from tests.support.operating import Api, Project, pool_worker


def test_a_retried_chunk_counts_its_own_work_and_points_to_its_parent(
    prefect, tmp_path, monkeypatch
):
    project = Project(tmp_path).fill()
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "fail-7").touch()
    with closing(Api(prefect)) as api:
        pool = api.pool()
        [made] = deploy("shop.py", pool=pool, fan_out=True, chunks=1, workers=1, retries=0)
        with pool_worker(prefect, pool, tmp_path):
            parent = api.start(made.id)
            assert api.ending(parent)["type"] == "FAILED"
            of_parent = {"parent_flow_run_id": {"any_": [parent]}}
            [chunk] = api.post("flow_runs/filter", flow_runs=of_parent)
            assert "Retry the parent run, and not this chunk" in chunk["state"]["message"]

            (tmp_path / "fail-7").unlink()
            api.set_state(chunk["id"], "SCHEDULED", "AwaitingRetry")
            message = api.ending(chunk["id"])["message"]
    assert "chunk 1/1: 1 built, 11 unchanged, 0 failed" in message
    assert "If the parent run has failed, retry it too" in message
