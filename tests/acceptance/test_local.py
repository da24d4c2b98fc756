"""The commands that never import Prefect: `run --local`, `run --pdb`, and those that only look."""

import json
import signal
import subprocess

import pytest

from prefect_builders.stores import SQLiteStore
from tests.support.command import COMMAND, command
from tests.support.servers import wait_for

HEAD = """
import atexit, os, pathlib, sys, time
from prefect_builders import Builder, CopyBuilder, MapBuilder
from prefect_builders.stores import SQLiteStore

source, target, last = (SQLiteStore("shop.db", name, key="k") for name in "abc")
atexit.register(lambda: "prefect" in sys.modules and pathlib.Path("imported").touch())

def first_time(name):
    seen = os.path.exists(name)
    pathlib.Path(name).touch()
    return not seen
"""


@pytest.fixture
def job(tmp_path):
    with SQLiteStore(tmp_path / "shop.db", "a", key="k") as source:
        source.update([{"k": k} for k in range(4)])
    yield lambda code: (tmp_path / "job.py").write_text(HEAD + code)
    assert not (tmp_path / "imported").exists()


def stored(tmp_path, name):
    with SQLiteStore(tmp_path / "shop.db", name, key="k") as store:
        return {doc["k"]: doc for doc in store.query()}


def test_a_pipeline_runs_on_workers_and_retries_items_and_writes(job, tmp_path):
    job("""
def flaky(doc):
    if doc["k"] == 2 and first_time("item"):
        raise ConnectionError("try again")
    return {"parent": os.getppid()}

class ByHand(Builder):
    def get_items(self):
        return target.query()

    def update_targets(self, items):
        if first_time("write"):
            raise ConnectionError("try again")
        last.update(items)

__builders__ = [ByHand(target, last), MapBuilder.from_function(flaky, source, target)]
print(os.getpid(), file=sys.stderr)
""")
    done = command("run", "job.py", "--local", "--json", "--retry-delay", 0, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["built"]) == (0, 8), done.stderr
    parents = {doc["parent"] for doc in stored(tmp_path, "c").values()}
    assert parents == {int(done.stderr.split()[0])}
    assert (tmp_path / "item").exists()
    assert (tmp_path / "write").exists()


def test_a_lasting_failure_is_red_and_holds_back_what_follows(job, tmp_path):
    job("""
def ratio(doc):
    return {"r": 1 / doc["k"]}

__builders__ = [MapBuilder.from_function(ratio, source, target), CopyBuilder(target, last)]
""")
    done = command("run", "job.py", "--local", "--retry-delay", 0, "-n", 1, cwd=tmp_path)
    assert done.returncode == 1
    assert "3 built, 0 unchanged, 1 failed" in done.stdout
    assert "CopyBuilder: skipped" in done.stdout


def test_ctrl_c_stops_a_local_run(job, tmp_path):
    job("""
def slow(doc):
    first_time("began")
    time.sleep(600)

__builder__ = MapBuilder.from_function(slow, source, target)
""")
    with subprocess.Popen([COMMAND, "run", "job.py", "--local"], cwd=tmp_path) as process:
        wait_for((tmp_path / "began").exists)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    assert not stored(tmp_path, "b")


def debug(tmp_path, typed, *arguments):
    line = [COMMAND, "run", "job.py", "--pdb", *arguments]
    return subprocess.run(line, cwd=tmp_path, input=typed, capture_output=True, text=True)


def test_pdb_stops_at_a_failing_item_whatever_the_timeout(job, tmp_path):
    job("""
def ratio(doc):
    return {"r": 1 / (doc["k"] - 2)}

__builder__ = MapBuilder.from_function(ratio, source, target, timeout=30)
""")
    done = debug(tmp_path, "p ('key', doc['k'])\nc\n")
    assert done.stdout.count("('key', 2)") == 1
    assert done.returncode == 1
    assert "3 built, 0 unchanged, 1 failed" in done.stdout


def test_quitting_at_a_breakpoint_fails_no_item(job, tmp_path):
    job("""
def ratio(doc):
    breakpoint()
    return {}

__builder__ = MapBuilder.from_function(ratio, source, target)
""")
    done = debug(tmp_path, "p ('key', doc['k'])\nq\n", "--query", '{"k": 3}')
    assert "('key', 3)" in done.stdout
    assert done.returncode == 128 + signal.SIGINT
    assert not stored(tmp_path, "b")


def test_the_commands_that_look_give_json_and_exit_codes_and_write_nothing(job, tmp_path):
    def ask(name, *arguments):
        done = command(name, "job.py", *arguments, "--json", cwd=tmp_path)
        return done.returncode, json.loads(done.stdout)

    code = """
def ratio(doc):
    print("working")
    return {"r": 6 / (doc["k"] + %d)}

__builders__ = [MapBuilder.from_function(ratio, source, target), CopyBuilder(target, last)]
"""
    job(code % 1)
    assert ask("status")[1][1]["problems"] == ["waiting on ratio"]
    assert ask("run", "--local", "-n", 1)[0] == 0
    assert [ask(name)[0] for name in ("status", "failures", "verify")] == [0, 0, 0]
    job(code % 0)
    before = (tmp_path / "shop.db").read_bytes()
    assert [ask(name)[0] for name in ("status", "verify")] == [1, 1]
    [step] = ask("plan", "--diff", 4, "--select", "ratio")[1]
    failing, changing, *_ = step["diff"]["differences"]
    assert failing["error"].startswith("ZeroDivisionError")
    assert changing["fields"] == [{"path": "r", "change": "changed", "stored": 3.0, "built": 6.0}]
    assert [each["state"] for each in ask("explain", "1")[1]] == ["waiting", "stale"]
    assert (tmp_path / "shop.db").read_bytes() == before
    assert ask("run", "--local", "--retries", 0, "-n", 1)[0] == ask("failures")[0] == 1


def test_verify_names_keys_and_counts_only_what_it_leaves_out(job, tmp_path):
    job("__builder__ = CopyBuilder(source, target)")
    cut, whole = (command("verify", "job.py", "--limit", n, cwd=tmp_path) for n in (1, 4))
    assert cut.stdout.splitlines()[1] == "  key 0 is missing from the target"
    assert (cut.stderr, whole.stderr) == ("3 more not listed. Use --limit 0 for all.\n", "")


def test_plan_says_that_a_failed_check_holds_a_builder_back(job, tmp_path):
    job("""
def never(target):
    return False

first = CopyBuilder(source, target, name="first", checks=[never])
second = CopyBuilder(target, last)
first.run()
""")
    said = command("plan", "job.py:second", cwd=tmp_path).stdout
    assert "held back, because shop.db:b failed the check never of first" in said


def test_explain_tells_a_source_that_is_yet_to_be_built_from_a_wrong_one(job, tmp_path):
    code = "__builders__ = [CopyBuilder(%s, target, name='first'), CopyBuilder(target, last)]"
    job(code % "source")
    assert command("explain", "job.py", 1, cwd=tmp_path).stdout.startswith("first 1: stale")
    job(code % "SQLiteStore('shop.db', 'typo', key='k')")
    done = command("explain", "job.py", 1, cwd=tmp_path)
    assert (done.returncode, "source shop.db:typo does not exist" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shop.db"], "give the file that defines the builders"),
        (["."], ". is a folder"),
        (["job.py", "Price"], "too many arguments: Price. Name a builder with --select"),
    ],
)
def test_a_wrong_argument_gets_its_remedy(job, tmp_path, arguments, message):
    done = command("status", *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_pipeline_that_is_refused_exits_as_a_builder_does(job, tmp_path):
    job("__builders__ = [CopyBuilder(source, target), CopyBuilder(target, last)]")
    done = command("run", "job.py", "--local", "--query", '{"k": {"$typo": 1}}', cwd=tmp_path)
    assert (done.returncode, "$typo" in done.stdout) == (2, True)


def test_the_last_step_says_why_a_query_matched_nothing(job, tmp_path):
    job("__builder__ = CopyBuilder(source, target)")
    plan = command("step", "prechunk", "job.py", "--query", '{"k": "1"}', "--json", cwd=tmp_path)
    run = json.loads(plan.stdout)["run"]
    done = command("step", "finalize", "job.py", "--run", run, cwd=tmp_path)
    assert (done.returncode, "Leave out the quotes" in done.stderr) == (0, True)
