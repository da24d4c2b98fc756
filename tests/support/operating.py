"""A project on disk, a real pool worker, and what Prefect says of their runs."""

import os
import sqlite3
import subprocess
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path
from string import Template

import httpx
import psutil

from tests.support.servers import BIN, Service, wait_for

QUICK_POLLS = {
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_WORKER_PREFETCH_SECONDS": "0",
    "PREFECT_RUNNER_POLL_FREQUENCY": "1",
}
FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")

# Each item leaves a line in `seen`. It fails while `fail-KEY` exists, and waits while `hold` does.
BUILDERS = '''
import os, random, time
from pathlib import Path

from prefect_builders import Builder, MapBuilder
from prefect_builders.stores import BlockSecret, EnvSecret, MongoStore, MongoURIStore, SQLiteStore

SIGNALS = Path("$folder")


def store(name):
    return $store


def times(item, multiplier):
    with (SIGNALS / "seen").open("a") as seen:
        print(item["k"], os.getpid(), file=seen)
    while (SIGNALS / "hold").exists():
        time.sleep(0.05)
    if item.get("error") or (SIGNALS / f"fail-{item['k']}").exists():
        raise ValueError(item.get("error") or "no price")
    return item["n"] * multiplier


class Multiply(MapBuilder):
    """Multiplies each item's n.

    Parameters
    ----------
    multiplier : int
        What to multiply by.
    """

    def __init__(self, source, target, multiplier: int = 2, **kwargs):
        self.multiplier, self.name = multiplier, "$name"
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"n": times(item, self.multiplier)}


class Shuffled(Builder):
    name = "$name-shuffled"

    def __init__(self, source, target, query=None):
        self.source, self.target, self.query = source, target, query
        super().__init__(source, target)

    def prechunk(self, number_splits):
        keys = self.source.distinct("k")
        random.shuffle(keys)
        for start in range(number_splits):
            yield {"query": {"k": {"$$in": keys[start::number_splits]}}}

    def get_items(self):
        return self.source.query(self.query)

    def process_item(self, item):
        return {"k": item["k"], "n": times(item, 2)}

    def update_targets(self, items):
        self.target.update(items)


__builder__ = Multiply(store("items"), store("doubled"))
shuffled = Shuffled(store("items"), store("shuffled"))
'''


def poll(question, seconds=120):
    """`wait_for`, at a pace that leaves the server time for its work."""
    return wait_for(lambda: question() or time.sleep(0.25), seconds)


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:6]}"


class Project:
    """A folder with `shop.py`, whose builder has a name of its own and 12 items to build."""

    def __init__(self, folder, extra="", store=None, name=None):
        self.folder, self.name = Path(folder), name or unique("Multiply")
        self.code = self.folder / "code"
        self.code.mkdir(parents=True)
        store = store or 'SQLiteStore(SIGNALS / "shop.db", name, key="k")'
        text = Template(BUILDERS).substitute(folder=folder, name=self.name, store=store)
        (self.code / "shop.py").write_text(text + extra)

    def store(self, name):
        from prefect_builders.stores import SQLiteStore

        return SQLiteStore(self.folder / "shop.db", name, key="k")

    def fill(self, documents=None, store=None):
        with store or self.store("items") as items:
            items.update(documents or [{"k": k, "n": k, "last_updated": 1} for k in range(12)])
        return self

    def built(self, name="doubled", store=None):
        with store or self.store(name) as target:
            return {document["k"]: document.get("n") for document in target.query()}

    def seen(self):
        """The key and the process id of each item that was processed, in order."""
        path = self.folder / "seen"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def keys_seen(self):
        """The keys processed since this was last asked."""
        keys = sorted(key for key, _ in self.seen())
        (self.folder / "seen").unlink(missing_ok=True)
        return keys

    def run(self, program, *arguments, env=None):
        return subprocess.run(
            [BIN / program, *map(str, arguments)],
            cwd=self.code,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )

    def service(self, program, *arguments):
        command = [BIN / program, *arguments]
        return Service(command, self.folder / "service.log", QUICK_POLLS, self.code)

    def commit(self):
        """Make the code a git repository, and return its URL."""
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-b", "main"], ["add", "shop.py"], [*who, "commit", "-m", "Add"]):
            subprocess.run(["git", *step], cwd=self.code, check=True, capture_output=True)
        return self.code.as_uri()


class Api:
    """The server's own account of deployments and runs."""

    def __init__(self, server):
        self.server = server
        self.http = httpx.Client(base_url=server.api, timeout=60, headers={"Connection": "close"})

    def request(self, method, path, body=None):
        """As Prefect's own client does, ask again while the server's SQLite is locked."""

        def answer():
            response = self.http.request(method, path, json=body)
            return response.status_code != 503 and response

        return wait_for(answer)

    def get(self, path):
        return self.request("GET", path).raise_for_status().json()

    def post(self, path, **body):
        return self.request("POST", path, body).raise_for_status().json()

    def close(self):
        """Delete the deployments, whose schedules would keep the shared server busy."""
        for deployment in self.post("deployments/filter"):
            self.request("DELETE", f"deployments/{deployment['id']}")
        self.http.close()

    def pool(self, kind="process", template=None):
        from prefect.workers.process import ProcessWorker

        template = template or ProcessWorker.get_default_base_job_template()
        pool = self.post("work_pools/", name=unique(kind), type=kind, base_job_template=template)
        return pool["name"]

    def deployment(self, name):
        response = self.request("GET", f"deployments/name/{name}")
        return response.json() if response.is_success else None

    def start(self, deployment, **parameters):
        return self.post(f"deployments/{deployment}/create_flow_run", parameters=parameters)["id"]

    def state(self, run):
        return self.get(f"flow_runs/{run}")["state"]

    def set_state(self, run, kind, name):
        self.post(f"flow_runs/{run}/set_state", state={"type": kind, "name": name})

    def ending(self, run, seconds=120):
        return poll(lambda: (state := self.state(run))["type"] in FINAL and state, seconds)

    def completes(self, run):
        state = self.ending(run)
        assert state["type"] == "COMPLETED", (state["message"], self.logs(run))

    def runs(self, deployment, *states):
        return self.post(
            "flow_runs/filter",
            deployments={"id": {"any_": [str(deployment)]}},
            flow_runs={"state": {"type": {"any_": states}}} if states else {},
            sort="EXPECTED_START_TIME_ASC",
        )

    def logs(self, run):
        found = self.post("logs/filter", logs={"flow_run_id": {"any_": [run]}})
        return [log["message"] for log in found]

    def artifacts(self, run):
        return self.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}})

    def events(self, builder):
        """The payloads of a builder's run events, oldest first."""
        resource = {"id": [f"prefect-builders.builder.{builder}"]}
        page = self.post("events/filter", filter={"resource": resource, "order": "ASC"})
        return [event["payload"] for event in page["events"]]


def pool_worker(server, pool, folder, **env):
    """A worker whose home and working folder are new and empty."""
    home = Path(folder) / unique("worker")
    home.mkdir(parents=True)
    env |= {"HOME": str(home), "PREFECT_HOME": str(home), "PREFECT_API_URL": server.api}
    command = [BIN / "prefect", "worker", "start", "--pool", pool, "--install-policy", "never"]
    return Worker(command, home.with_suffix(".log"), QUICK_POLLS | env, home)


class Worker(Service):
    def stop(self, first=None):
        """Kill it and its runs, which have sessions of their own, as a power cut would."""
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tables_with(server, text):
    """Return the tables of a Prefect server's database that hold this text."""
    with closing(sqlite3.connect(f"file:{server.home}/prefect.db?mode=ro", uri=True)) as database:
        return {line.split('"')[1] for line in database.iterdump() if text in line}
