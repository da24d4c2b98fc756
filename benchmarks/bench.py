"""The test bed: sample data, the contenders as whole processes, and a stopwatch."""

import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import psutil

from prefect_builders import grouper
from tests.support.servers import BIN, NO_ANALYTICS, ROOT

FOLDER = Path(__file__).with_name("contenders")
THEN = datetime(2024, 1, 1)
OURS = [BIN / "prefect-builders", "run", "ours.py"]
SERIAL = [sys.executable, "ours.py"]
BY_HAND = [sys.executable, "by_hand.py"]
MAGGMA = [BIN / "mrun", "--no_bars", "with_maggma.py"]
MAGGMA_SERIAL = [sys.executable, "with_maggma.py"]
EMPTY_FLOW = [sys.executable, "-c", "from prefect import flow; flow(lambda: None)()"]
LONG_SECONDS = 60


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    largest_megabytes: float
    run_seconds: float
    runs: int = 1

    def of_run(self):
        """With the time of `run()` alone, in place of the whole process's."""
        return self._replace(seconds=self.run_seconds)

    def __str__(self):
        once = "" if self.runs > 1 else "*"
        return f"{self.seconds:.{1 if self.seconds >= 1 else 3}f} s{once}, {self.megabytes:,.0f} MB"


def document(k, count):
    """About 0.9 KB. A group's ten members lie far apart, as they do in real data."""
    rows = [
        {"n": n, "value": k * 0.5 + n, "label": f"sample {k:09d} row {n} of ten", "good": n > 2}
        for n in range(10)
    ]
    scalars = {"a": k % 997, "g": k % max(1, count // 10), "name": f"document {k}"}
    return {"k": k, **scalars, "last_updated": THEN + timedelta(seconds=k), "rows": rows}


class Bench:
    def __init__(self, mongod, prefect, repeats):
        self.database, self.repeats = mongod.client().bench, repeats
        self.env = {**os.environ, **NO_ANALYTICS, "BENCH_PORT": str(mongod.port)}
        self.env |= {"PREFECT_API_URL": prefect.api, "PREFECT_HOME": str(prefect.home)}
        self.env["PYTHONPATH"] = os.pathsep.join(map(str, [FOLDER, ROOT]))

    def load(self, count, make=document, batch=10_000):
        """Start afresh with a source of `count` documents."""
        self.database.client.drop_database("bench")
        for keys in grouper(range(count), batch):
            self.database.source.insert_many(make(k, count) for k in keys)
        for fields in (["k"], ["last_updated"], ["k", "last_updated"]):
            self.database.source.create_index(fields)

    def once(self, command, target, job="map", limit=None):
        """Time a command, and sample the resident memory of it and all that it starts."""
        self.database.client.admin.command("fsync")  # so that no one pays for another's writes
        env = self.env | {"BENCH_SOURCE": "source", "BENCH_TARGET": target, "BENCH_JOB": job}
        samples, done = [[0]], threading.Event()

        def sample():
            while not done.wait(0.25):
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    samples.append([each.memory_info().rss / 1e6 for each in family])

        started = time.perf_counter()
        process = psutil.Popen(
            command, cwd=FOLDER, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        threading.Thread(target=sample, daemon=True).start()
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            process.communicate()
            return None
        finally:
            done.set()
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{output.decode()[-3000:]}")
        seconds, told = time.perf_counter() - started, re.search(rb"run\(\) took (.*)", output)
        memory = max(map(sum, samples)), max(map(max, samples))
        return Timing(seconds, *memory, float(told[1]) if told else seconds)

    def race(self, job="map", before=lambda target: None, check=None, **commands):
        """The median for each command, whose keyword names its target.

        They take turns, so that a change in the machine's speed meets them all. One that takes
        over `LONG_SECONDS` runs once. `check` takes the place of the usual look at the output.
        """
        timings = {target: [] for target in commands}
        for _ in range(self.repeats):
            for target, runs in timings.items():
                if not (runs and runs[0].seconds > LONG_SECONDS):
                    before(target)
                    runs.append(self.once(commands[target], target, job))
                    if len(runs) == 1 and check:
                        check(target)
                    elif len(runs) == 1:
                        self.check(target, job)
                    if len(runs) == 1 and commands[target] is MAGGMA:
                        commands[target], runs[0] = self._faster_maggma(runs[0], job, before)
        return [_median(runs) for runs in timings.values()]

    def _faster_maggma(self, serial, job, before):
        """The command for the faster of its modes, and that time. The loser is not waited for."""
        before("maggma")
        command = [*MAGGMA, "-n", "2"]
        if parallel := self.once(command, "maggma", job, limit=serial.seconds):
            self.check("maggma", job)
        return (command, parallel) if parallel else (MAGGMA, serial)

    def copy_for_maggma(self):
        """What maggma would have built, from the hand-written script's output, without the wait."""
        copy = [{"$addFields": {"state": "successful"}}, {"$out": "maggma"}]
        self.database.by_hand.aggregate(copy)
        for field in ("k", "last_updated", "state"):
            self.database.maggma.create_index(field)

    def drop(self, target):
        self.database.drop_collection(target)

    def check(self, target, job):
        """Compare a contender's output with what the source should give."""
        if job == "group":
            sums = Counter()
            for doc in self.database.source.find({}, ["g", "a"]):
                sums[doc["g"]] += doc["a"]
            found = sorted((doc["g"], doc["a"]) for doc in self.database[target].find())
            assert found == sorted(sums.items()), f"{target} has wrong sums"
        elif job == "flat":
            given = [doc["a"] for doc in self.database.source.find({}, ["a"])]
            made = Counter(doc["a"] for doc in self.database[target].find({}, ["a"]))
            assert made == Counter(2 * a for a in given for _ in range(1 + a % 2))
        elif job == "flights":
            totals = Counter()
            for doc in self.database.flights.find({}, ["origin", "dest", "distance"]):
                totals[doc["origin"]] += doc["distance"]
                totals[doc["dest"]] += doc["distance"]
            assert totals == {d["airport"]: d["distance"] for d in self.database[target].find()}
        elif job in ("map", "cpu"):
            cursors = (
                self.database[n].find(sort=["k"], batch_size=1000) for n in ("source", target)
            )
            for given, made in zip(*cursors, strict=True):
                right = (given["k"], 2 * given["a"], given["g"], given["rows"])
                assert (made["k"], made["a"], made["g"], made["rows"]) == right, f"{target} differs"


def _median(runs):
    columns = list(zip(*runs, strict=True))[:4]
    return Timing(*map(statistics.median, columns), runs=len(runs))
