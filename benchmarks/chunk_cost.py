"""What one more chunk costs, in each way of running: `python -m benchmarks.chunk_cost [WAY...]`.

Each chunk has one item, which only notes the time, and the chunks run one after another. The cost
is the median time from one item to the next.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

from tests.support.airflow import Airflow
from tests.support.command import command
from tests.support.operating import Api, pool_worker
from tests.support.servers import BIN, Mongod, PrefectServer, Service, free_port

CHUNKS = 6
FLAGS = ["--chunks", CHUNKS, "--workers", 1]
BUILDER = """
import time
from prefect_builders import MapBuilder
from prefect_builders.stores import MongoStore

source, target = (MongoStore("cost", n, "127.0.0.1", {port}, key="k") for n in ("items", {way!r}))
__builder__ = MapBuilder.from_function(lambda item: {{"at": time.time()}}, source, target,
                                       untracked=["clock"])
"""


def call(folder, *arguments):
    done = command(*arguments, cwd=folder)
    done.check_returncode()
    return done.stdout


def flow(folder, server):
    call(folder, "run", "job.py", *FLAGS)


def dask(folder, server):
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        for words in (["scheduler", "--port", port], ["worker", address, "--nthreads", 1]):
            service = Service([BIN / "dask", *words, *local], folder / "dask.log")
            stack.callback(service.start().stop, signal.SIGKILL)
        call(folder, "run", "job.py", "--dask", address, *FLAGS)


def steps(folder, server):
    run = json.loads(call(folder, "step", "prechunk", "job.py", "--json", *FLAGS))["run"]
    for chunk in range(1, CHUNKS + 1):
        call(folder, "step", "process", "job.py", "--run", run, "--chunk", chunk)
    call(folder, "step", "finalize", "job.py", "--run", run)


def fan_out(folder, server):
    with closing(Api(server)) as api:
        pool = api.pool()
        call(folder, "deploy", "job.py", "--pool", pool, "--fan-out", "--max-jobs", 1, *FLAGS)
        [parent] = [d for d in api.post("deployments/filter") if d["global_concurrency_limit"]]
        with pool_worker(server, pool, folder):
            api.completes(api.start(parent["id"]))


def airflow(folder, server):
    installed = Airflow(folder)
    installed.add("job", "job.py", *FLAGS, cwd=folder)
    installed.test("job")


def main(names):
    ways = {way.__name__: way for way in (flow, dask, steps, fan_out, airflow)}
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mongod = stack.enter_context(Mongod(root / "mongod"))
        server = stack.enter_context(PrefectServer(root / "prefect"))
        os.environ.update(PREFECT_API_URL=server.api, PREFECT_HOME=str(root / "home"))
        database = stack.enter_context(mongod.client())["cost"]
        database["items"].insert_many([{"k": k} for k in range(CHUNKS)])
        for name in names or ways:
            (folder := root / name).mkdir()
            (folder / "job.py").write_text(BUILDER.format(port=mongod.port, way=name))
            ways[name](folder, server)
            times = sorted(document["at"] for document in database[name].find())
            assert len(times) == CHUNKS
            gaps = [later - earlier for earlier, later in pairwise(times)]
            spread = f"{min(gaps):.3f} to {max(gaps):.3f}"
            print(f"{name}: {statistics.median(gaps):.3f} s ({spread})", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
