"""Build while workers, the flow and mongod are killed at random, and then check every document."""

import argparse
import os
import random
import signal
import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.bench import document
from prefect_builders import grouper
from tests.support.servers import BIN, NO_ANALYTICS, Mongod, PrefectServer, wait_for

BUILDER = """
import os, time
from prefect_builders import MapBuilder
from prefect_builders.stores import MongoStore

def double(doc):
    with open("calls", "ab") as calls:
        calls.write(b".")
    time.sleep(0.001)
    return dict(a=2 * doc["a"], rows=doc["rows"])

source, target = (MongoStore("chaos", name, "127.0.0.1", {port}, key="k") for name in ("s", "t"))
__builder__ = MapBuilder.from_function(double, source, target)
"""
FAULTS = ["worker", "worker", "worker", "flow", "mongod"]


@dataclass
class Result:
    faults: Counter
    runs: int
    lost: int
    duplicated: int
    different: int
    processes_left: int
    redone: float


class Chaos:
    def __init__(self, folder, mongod, prefect):
        self.folder, self.mongod, self.runs = Path(folder), mongod, 0
        self.marker = uuid.uuid4().hex
        self.env = {**os.environ, **NO_ANALYTICS, "CHAOS_RUN": self.marker}
        self.env |= {"PREFECT_API_URL": prefect.api, "PREFECT_HOME": str(prefect.home)}
        (self.folder / "job.py").write_text(BUILDER.format(port=mongod.port))
        (self.folder / "calls").touch()
        self.start()

    def start(self):
        self.runs += 1
        command = [BIN / "prefect-builders", "run", "job.py", "--retry-failed", "--workers", "2"]
        with (self.folder / "log").open("ab") as log:
            self.flow = psutil.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)

    def calls(self):
        return (self.folder / "calls").stat().st_size

    def converged(self):
        """Whether a run has succeeded. One that ended otherwise is started again."""
        if self.flow.poll():
            self.start()
        return self.flow.poll() == 0

    def strike(self, fault, chance):
        if fault == "mongod":
            self.mongod.stop(signal.SIGKILL)
            self.mongod.start()
            return True
        with suppress(psutil.NoSuchProcess, IndexError):
            (self.flow if fault == "flow" else chance.choice(self.flow.children())).kill()
            return True
        return False

    def survivors(self):
        """Live processes that descend from our runs. They are counted, and left alone."""
        everyone = psutil.process_iter(["environ"])
        return sum((p.info["environ"] or {}).get("CHAOS_RUN") == self.marker for p in everyone)


def run(folder, prefect, documents, faults, seed):
    chance, struck = random.Random(seed), Counter()
    with Mongod(Path(folder) / "mongod") as mongod, mongod.client() as client:
        for keys in grouper(range(documents), 10_000):
            client.chaos.s.insert_many(document(k, documents) for k in keys)
        kinds = (FAULTS * faults)[:faults]
        chance.shuffle(kinds)
        chaos = Chaos(folder, mongod, prefect)
        try:
            # Each fault comes after some more work, so that it hits a build that is under way.
            for fault in kinds:
                due = chaos.calls() + chance.uniform(0.3, 1.4) * documents / (faults + 1)
                wait_for(lambda due=due: chaos.calls() >= due or chaos.converged(), 300)
                if not chaos.converged():
                    struck[fault] += chaos.strike(fault, chance)
            wait_for(chaos.converged, 900)
        finally:
            with suppress(psutil.NoSuchProcess):
                chaos.flow.kill()
        built, different = Counter(), 0
        for doc in client.chaos.t.find():
            built[doc["k"]] += 1
            clean = document(doc["k"], documents)
            expected = (2 * clean["a"], clean["rows"], clean["last_updated"], "successful")
            different += expected != tuple(map(doc.get, ("a", "rows", "last_updated", "state")))
    lost, duplicated = documents - len(built), built.total() - len(built)
    redone = chaos.calls() / documents - 1
    return Result(struck, chaos.runs, lost, duplicated, different, chaos.survivors(), redone)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, PrefectServer(f"{folder}/prefect") as prefect:
        result = run(folder, prefect, options.documents, options.faults, options.seed)
    print(result)
    raise SystemExit(any([result.lost, result.duplicated, result.different, result.processes_left]))


if __name__ == "__main__":
    main()
