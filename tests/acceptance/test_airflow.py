"""The printed DAG under real Airflow, and the steps that it calls."""

import json
import shutil
import sys

import pytest

from prefect_builders import pipeline_flow
from prefect_builders.loading.files import load
from tests.support.airflow import Airflow
from tests.support.command import COMMAND
from tests.support.operating import Project, is_alive, poll
from tests.support.servers import ROOT
from tests.support.shop import contents

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    return Airflow(tmp_path_factory.mktemp("airflow"))


def test_the_flights_pipeline_gives_the_flows_targets(airflow, prefect, tmp_path, monkeypatch):
    def example(folder):
        monkeypatch.chdir(folder)
        return load(f"{ROOT}/examples/flights_pipeline.py:make_dataflow").__globals__

    def targets(builders):
        with_stores = [builder.target for builder in builders]
        found = [contents(store) for store in with_stores]
        for store in with_stores:
            store.close()
        return found

    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("flow", "dag"):
        (tmp_path / name).mkdir()
    by_flow = example(tmp_path / "flow")
    dataflow = by_flow["make_dataflow"]("month == 1 & day == 1")
    dataflow.select(["save flights", "save airports"], upstream=True).execute()
    shutil.copytree(tmp_path / "flow", tmp_path / "dag", dirs_exist_ok=True)
    pipeline_flow(by_flow["__builders__"])()

    file = ROOT / "examples" / "flights_pipeline.py"
    airflow.add(
        "flights", file, "--chunks", 2, "--workers", 1, "--retries", 0, cwd=tmp_path / "dag"
    )
    status, log = airflow.test("flights")
    assert status == 0, log
    expected = targets(by_flow["__builders__"])
    assert targets(example(tmp_path / "dag")["__builders__"]) == expected
    assert len(expected[-1]) == 831
    assets = airflow.ask("SELECT uri FROM asset JOIN asset_event ON asset_id = asset.id")
    names = ("destinations", "legs", "punctuality", "service")
    assert sorted(assets) == [(f"flights.db/{name}",) for name in names]

    status, log = airflow.test("flights")
    assert (status, log.count(": 0 built"), ", chunk " in log) == (0, 4, False)


NAME = """a'b" {{ 1/0 }} $(touch x) é\n-[1]"""
AWKWARD = f"""
from prefect_builders.mapreduce import MapReduceBuilder

def emit(item):
    return [(item["k"] % 2, times(item, 1))]

def total(key, values):
    return {{"n": sum(values)}}

__builder__ = MapReduceBuilder(store("items"), store("sums"), [emit], total, name={NAME!r})
"""


def test_names_stay_text_and_a_failed_chunk_names_its_keys(airflow, tmp_path):
    project, file = Project(tmp_path, AWKWARD).fill(), "-it's {{ ds }} $x.py"
    (project.code / "shop.py").rename(project.code / file)
    settings = ["--chunks", 2, "--workers", 1, "--retries", 0, "--cron", "0 3 * * *"]
    airflow.add("awkward", *settings, "--", file, cwd=project.code)
    (tmp_path / "fail-7").touch()
    status, log = airflow.test("awkward")
    assert (status, "failed: 7: ValueError: no price" in log) == (1, True), log
    query = "SELECT state FROM task_instance WHERE dag_id = 'awkward' AND task_id LIKE '%.process'"
    assert airflow.ask(f"{query} ORDER BY map_index") == [("success",), ("failed",)]
    assert project.keys_seen() == list(range(12))

    (tmp_path / "fail-7").unlink()
    # Without a scheduler to pick up a cleared task, this runs the one task again in its DAG run.
    failed = "SELECT task_id, run_id FROM task_instance WHERE state = 'failed' AND dag_id = ?"
    [(task, run)] = airflow.ask(failed, "awkward")
    done = airflow.call("tasks", "test", "awkward", task, run, "--map-index", 1)
    assert project.keys_seen() == [7], done.stdout + done.stderr
    status, log = airflow.test("awkward")
    assert status == 0, log
    assert (project.keys_seen(), project.built("sums")) == ([], {0: 30, 1: 36})
    assert not list(tmp_path.rglob("x"))


# It starts the step as a child, beside a process that notes SIGTERM and goes on.
WRAPPER = f"""
if [ "$2" = process ]; then
    sh -c 'trap "touch asked" TERM; echo $$ > stubborn; while :; do sleep 0.1; done' &
fi
{COMMAND} "$@"
exit $?
"""


def test_a_timeout_stops_all_that_a_wrapper_started(airflow, tmp_path):
    project = Project(tmp_path).fill()
    (tmp_path / "hold").touch()
    (tmp_path / "wrapper.sh").write_text(f"cd {project.code}{WRAPPER}")
    settings = ["--chunks", 1, "--workers", 1, "--retries", 0, "--task-timeout", 15]
    wrapped = ["--command", f"sh {tmp_path}/wrapper.sh"]
    airflow.add("wrapped", "shop.py", *settings, *wrapped, cwd=project.code)
    try:
        status, log = airflow.test("wrapped")
        assert (status, "AirflowTaskTimeout" in log) == (1, True), log
        [(_, worker)] = project.seen()
        stubborn = int((project.code / "stubborn").read_text())
        poll(lambda: not (is_alive(worker) or is_alive(stubborn)), 10)
        assert (project.code / "asked").exists()
    finally:
        (tmp_path / "hold").unlink()


def test_a_task_that_airflow_stops_takes_its_step_with_it(airflow, tmp_path):
    project = Project(tmp_path).fill()
    sleeping = f"sh -c 'sleep 600 & echo $! > {tmp_path}/pid; wait'"
    airflow.add("stopped", "shop.py", "--command", sleeping, cwd=project.code)
    with airflow.python("stopped", "step('process', 'any')") as task:
        pid = int(poll(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        task.terminate()
    assert (task.returncode, is_alive(pid)) == (143, False)


def test_a_refusal_is_not_retried(airflow, tmp_path):
    project = Project(tmp_path).fill()
    airflow.add("refused", "shop.py", "--retries", 3, cwd=project.code)
    with project.store("doubled") as target:
        target.update({"k": 1, "by": "hand"})
    status, log = airflow.test("refused")
    assert (status, "--take-over" in log) == (1, True), log
    query = "SELECT try_number FROM task_instance WHERE dag_id = 'refused' AND state = 'failed'"
    assert airflow.ask(query) == [(1,)]


def test_a_store_that_is_out_of_reach_is_no_refusal(tmp_path, dead_port):
    uri = f"mongodb://127.0.0.1:{dead_port}/shop?serverSelectionTimeoutMS=200"
    store = f'MongoURIStore("{uri}", name)'
    done = Project(tmp_path, store=store).run("prefect-builders", "step", "prechunk", "shop.py")
    assert (done.returncode, str(dead_port) in done.stderr) == (1, True), done.stderr


def test_the_schedule_is_in_utc_whatever_airflows_zone(airflow, tmp_path):
    airflow.add("nightly", "shop.py", "--cron", "0 3 * * *", cwd=Project(tmp_path).code)
    zone = {"AIRFLOW__CORE__DEFAULT_TIMEZONE": "Asia/Tokyo"}
    show = "print('zone:', builds.popitem()[1].dag.timetable.timezone)"
    with airflow.python("nightly", show, zone) as shown:
        assert "zone: UTC" in shown.stdout.read()


def test_the_steps_from_a_shell_import_no_prefect(tmp_path):
    project = Project(tmp_path, "\n__builders__ = [__builder__, shuffled]\n").fill()

    def step(name, *flags):
        env = {"PYTHONPROFILEIMPORTTIME": "1"}
        done = project.run("prefect-builders", "step", name, "shop.py", *flags, env=env)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert ("bson" in imported, "prefect" in imported) == (True, False)
        return done

    assert "Add --select NAME" in step("prechunk").stderr
    select = f"--select={project.name}"
    plan = json.loads(step("prechunk", select, "--chunks", 1, "--json").stdout)
    run = [select, "--run", plan["run"]]
    assert (plan["chunks"], step("finalize", *run).returncode) == (1, 1)
    assert step("process", *run, "--chunk", 1).returncode == 0
    done = step("finalize", *run)
    assert (done.returncode, f"{project.name}: 12 built" in done.stdout) == (0, True)
