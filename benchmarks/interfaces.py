"""The same builders through each way to call them: the builds, and the commands that look."""

import sys

from benchmarks.bench import OURS, SERIAL
from benchmarks.table import row
from tests.support.servers import BIN

BUILDS = {
    "`run`": OURS,
    "`run --local`": [*OURS, "--local"],
    "`run()`": SERIAL,
    "steps": [sys.executable, "in_steps.py"],
}
LOOKS = ["status", "plan", "verify"]


def interfaces(bench, size):
    """Each time is that of whole processes, and each builder has a small and a large source."""
    for count in (1_000, int(100_000 * size)):
        bench.load(count)
        bench.database.source.create_index("g")
        for job in ("map", "group", "flat"):
            _first_builds(bench, job, count)
            _looks(bench, job, count)


def _first_builds(bench, job, count):
    def start_afresh(_):
        for name in bench.database.list_collection_names():
            if name != "source":
                bench.drop(name)

    def check(_):
        bench.check("ours", job)

    commands = {way: ["env", "BENCH_TARGET=ours", *command] for way, command in BUILDS.items()}
    timings = bench.race(job, start_afresh, check, **commands)
    for way, timing in zip(commands, timings, strict=True):
        row(f"replica set: {job}, first build, {count:,}, {way}", timing)


def _looks(bench, job, count):
    """The target is up to date. Each command exits with an error if it finds otherwise."""
    program = ["env", "BENCH_TARGET=ours", BIN / "prefect-builders"]
    commands = {name: [*program, name, "ours.py"] for name in LOOKS}
    timings = bench.race(job, check=lambda _: bench.check("ours", job), **commands)
    for name, timing in zip(commands, timings, strict=True):
        row(f"replica set: {job}, {count:,}, `{name}`", timing)
