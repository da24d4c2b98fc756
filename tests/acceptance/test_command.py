import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND, command
from tests.support.servers import ROOT, wait_for

HEAD = """
import hashlib, os, subprocess, sys, time
from functools import cache
from prefect_builders import Builder, MapBuilder
from prefect_builders.stores import MemoryStore, MongoStore, SQLiteStore

source, target = MemoryStore(key="k"), SQLiteStore("out.db", "out", key="k")
source.update([{"k": k} for k in range(4)])
"""


@pytest.fixture
def run(tmp_path):
    def run(code, *arguments, **options):
        (tmp_path / "job.py").write_text(HEAD + code)
        return command(*arguments, cwd=tmp_path, **options)

    return run


def test_the_demo_needs_no_server_and_a_second_run_builds_nothing(tmp_path, prefect):
    example = ROOT / "examples" / "airports.py"
    env = {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path)}
    first = command("run", example, cwd=tmp_path, env=env)
    assert first.stdout.startswith("NearestHubs: 3,376 built, 0 unchanged, 0 failed")
    assert "temporary server" in first.stderr
    assert "0 built, 3,376 unchanged" in command("run", example, cwd=tmp_path).stdout
    with SQLiteStore(tmp_path / "airports.db", "hubs", key="iata") as hubs:
        newark = hubs.query_one({"iata": "EWR"})
    assert (newark["state"], newark["hubs"][0]) == ("NJ", {"hub": "JFK", "km": 33})


@pytest.mark.usefixtures("prefect")
def test_the_resupply_example(tmp_path):
    assert command("run", ROOT / "examples" / "resupply.py", cwd=tmp_path).returncode == 0
    with SQLiteStore(tmp_path / "shop.db", "orders", key="type") as orders:
        fruit = orders.query_one({"type": "fruit"})
    assert fruit["resupply"] == {"Apples": 10, "Bananas": 0, "Grapes": 5}
    assert (fruit["names"], fruit["last_updated"].day) == (["Apples", "Bananas", "Grapes"], 3)


@pytest.mark.usefixtures("prefect")
def test_json_is_alone_on_stdout_and_failures_can_be_listed(run):
    code = """
print("loading")

@cache
def ratio(n):
    print("working", "prefect" in sys.modules)
    if n == 2:
        raise ValueError("\\x1b[2J bad")
    return {}

__builder__ = MapBuilder.from_function(lambda doc: ratio(doc["k"]), source, target)
"""
    done = run(code, "run", "job.py", "--json", "--retries", 0, "-n", 1)
    report = json.loads(done.stdout)
    assert (done.returncode, report["built"], report["failures"][0]["key"]) == (1, 3, 2)
    assert (done.stderr.count("loading"), done.stderr.count("working False")) == (1, 4)
    listed = run(code, "failures", "job.py").stdout
    assert "2: ValueError: \\x1b[2J bad" in listed
    assert 'job.py", line' in listed
    assert "raise ValueError" in listed
    assert (
        json.loads(run(code, "plan", "job.py", "--retry-failed", "--json").stdout)["to_build"] == 1
    )
    narrowed = run(code, "run", "job.py", "--full", "--query", '{"k": {"$lt": 2}}', "--limit", 1)
    assert "1 built" in narrowed.stdout
    assert (narrowed.returncode, "1 failed in earlier runs" in narrowed.stdout) == (1, True)


@pytest.mark.usefixtures("prefect")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    code = "__builder__ = MapBuilder.from_function(lambda d: time.sleep(0.3) or {}, source, target)"
    (tmp_path / "job.py").write_text(HEAD + code)
    screen, terminal = pty.openpty()
    env, shown = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen([COMMAND, "run", "job.py"], cwd=tmp_path, stderr=terminal, env=env):
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
            while data := file.read(4096):
                shown += data
    assert "━" in shown.decode()
    assert "4/4" in shown.decode()


HAND_WRITTEN = """
class Job(Builder):
    def get_items(self): {}
    def update_targets(self, items): target.update(items)
    {}
__builder__ = Job(source, target)
"""
COPY = "__builder__ = MapBuilder.from_function(dict, {}, target)"


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        ("", ["nowhere.py"], "there is no file nowhere.py"),
        ("", ["job.py:absent"], "job.py has no absent"),
        ("mine = MapBuilder.from_function(dict, source, target)", ["job.py"], "Try job.py:mine"),
        ("1 / 0", ["job.py"], "cannot be loaded: ZeroDivisionError"),
        (COPY.format("source"), ["job.py", "--workers", "0"], "workers must be"),
        (COPY.format("source"), ["job.py", "--query", "{k: 1}"], "must be a JSON object"),
        (COPY.format("source"), ["job.py", "--wrokers", "2"], "--wrokers"),
        (
            COPY.format("MongoStore('d', 'c', '127.0.0.1', PORT)"),
            ["job.py"],
            "cannot reach MongoDB",
        ),
        ("source.key = 'id'\n" + COPY.format("source"), ["job.py"], "has no key field 'id'"),
        (HAND_WRITTEN.format("pass", ""), ["job.py"], "get_items returned None"),
        (HAND_WRITTEN.format("pass", "def process_items(self, i): 1"), ["job.py"], "Rename it"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_gets_one_message_and_no_write(
    run, tmp_path, dead_port, code, arguments, message
):
    done = run(code.replace("PORT", str(dead_port)), "run", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count(message)) == (2, "", 1)
    assert done.stderr.startswith("error: ")
    assert "prefect_builders/" not in done.stderr
    with SQLiteStore(tmp_path / "out.db", "out") as target:
        assert not target.exists()


@pytest.mark.parametrize("words", [["plan", "job.py"], ["graph", "job.py"], ["run", "--help"]])
def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path, words):
    (tmp_path / "job.py").write_text(HEAD + COPY.format("source"))
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run([COMMAND, *words], cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""
    assert done.returncode == 0 or "--help" in words


def test_the_flags_are_the_options():
    from prefect_builders.cli import app

    def given(*words):
        return app.parse_args(words)[1].kwargs

    switches = ["--take-over", "--allow-deletes", "--keep-results", "--no-retry-failed"]
    meant = {"take_over": True, "allow_deletes": True, "keep_results": True, "retry_failed": False}
    for name in ("run", "plan"):
        assert (given(name, "job.py"), given(name, "job.py", *switches)) == ({}, meant)
    for name in ("run", "serve"):
        assert given(name, "job.py", "--max-failures", "0.01") == {"max_failures": 0.01}


def test_an_unreachable_prefect_server(run, dead_port):
    env = {"PREFECT_API_URL": f"http://127.0.0.1:{dead_port}/api"}
    done = run(COPY.format("source"), "run", "job.py", env=env)
    assert (done.returncode, done.stderr.startswith("error: cannot reach Prefect")) == (2, True)


@pytest.mark.usefixtures("prefect")
def test_a_script_with_its_own_classes_and_no_main_guard(run):
    code = """
from dataclasses import dataclass
from prefect_builders import builder_flow

@dataclass
class Result:
    k: int

class Job(Builder):
    def get_items(self): return source.query()
    def process_item(self, item): return Result(item["k"])
    def update_targets(self, items): print([type(item) is Result for item in items])

builder_flow(Job(source, target))()
"""
    assert run(code, "job.py", program=COMMAND.with_name("python")).stdout == f"{[True] * 4}\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "cancel"])
def test_no_process_outlives_a_stopped_run(tmp_path, prefect, how):
    code = f"""
def hang(doc):
    subprocess.Popen(["sleep", "3600"])
    open(f"started-{{os.getpid()}}", "w").close()
    sum(range(10**15))  # a C loop that holds the GIL

__builder__ = MapBuilder.from_function(hang, source, target, name="{tmp_path.name}")
"""
    (tmp_path / "job.py").write_text(HEAD + code)
    words = [COMMAND, "run", "job.py", "-n", "2"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        wait_for(lambda: len(list(tmp_path.glob("started-*"))) == 2)
        children = psutil.Process(process.pid).children(recursive=True)
        if how == "cancel":
            (flow_run,) = prefect.post(
                "flow_runs/filter", flows={"name": {"any_": [tmp_path.name]}}
            )
            prefect.post(f"flow_runs/{flow_run['id']}/set_state", state={"type": "CANCELLING"})
        else:
            process.send_signal(how)
        _, printed = process.communicate(timeout=60)
    assert (len(children), process.returncode != 0, b"Traceback" in printed) == (4, True, False)
    assert wait_for(lambda: all(map(has_ended, children)))


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
