"""Time a release beside a first build, and a rollback: `python -m benchmarks.releases`.

Each figure is that of whole commands, with their start, on a replica set or in SQLite.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.bench import THEN, document
from benchmarks.table import HEAD, row
from prefect_builders import grouper
from prefect_builders.stores import MongoStore, SQLiteStore
from tests.support.clusters import ReplicaSet
from tests.support.servers import BIN

JOB = """
from prefect_builders import MapBuilder
from prefect_builders.stores import MongoStore, SQLiteStore

def transform(doc):
    return dict(a=doc["a"] * {factor}, g=doc["g"], rows=doc["rows"])

source, target = ({store} for name in ("source", "target"))
__builder__ = MapBuilder.from_function(transform, source, target)
"""


class Project:
    """A source and a target, in MongoDB if `uri` is given, and otherwise in SQLite."""

    def __init__(self, folder, uri):
        self.folder = Path(folder)
        names = ("source", "target")
        if uri:
            self.store = f"MongoStore('bench', name, uri={uri!r}, key='k')"
            self.source, self.target = (MongoStore("bench", n, uri=uri, key="k") for n in names)
        else:
            self.store = "SQLiteStore('bench.db', name, key='k')"
            path = self.folder / "bench.db"
            self.source, self.target = (SQLiteStore(path, n, key="k") for n in names)

    def load(self, count, make):
        self.source.prepare(["k", "last_updated"])
        for keys in grouper(range(count), 10_000):
            self.source.put([self.source.encode(make(k, count)) for k in keys], new=True)

    def seconds(self, factor, verb, *flags):
        file = self.folder / f"job_{factor}.py"
        file.write_text(JOB.format(factor=factor, store=self.store))
        started = time.perf_counter()
        command = [BIN / "prefect-builders", verb, file.name, *flags]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        return time.perf_counter() - started

    def check(self, factor, count):
        assert self.target.count() == count
        assert self.target.query_one({"k": 996})["a"] == 996 * factor


def small(k, count):
    return {"k": k, "a": k % 997, "g": k % 10, "rows": [], "last_updated": THEN}


def measure(uri, count, make):
    """Return the seconds of each command in the life of one release."""
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, uri)
        with project.source, project.target:
            project.load(count, make)
            seconds = {"first build": project.seconds(2, "run", "--local")}
            seconds["stage"] = project.seconds(3, "run", "--local", "--stage")
            seconds["publish"] = project.seconds(3, "publish")
            project.check(3, count)
            seconds["next run"] = project.seconds(3, "run", "--local")
            seconds["rollback"] = project.seconds(3, "rollback")
            project.check(2, count)
    return seconds


def padded_rollback(count):
    """Time a rollback of small documents. The server fills both releases, to spare two builds."""
    built = 1_000
    copies = [
        {"$set": {"copy": {"$range": [1, count // built]}}},
        {"$unwind": "$copy"},
        {"$set": {"k": {"$add": ["$k", {"$multiply": ["$copy", built]}]}}},
        {"$unset": ["_id", "copy"]},
    ]
    with tempfile.TemporaryDirectory() as folder, ReplicaSet(folder) as cluster:
        project = Project(folder, cluster.uri)
        with project.source, project.target, cluster.client() as client:
            project.load(built, small)
            project.seconds(2, "run", "--local")
            project.seconds(3, "run", "--local", "--stage")
            project.seconds(3, "publish")
            [previous] = project.target.generations().numbers()
            for name in ("target", f"target._release_{previous}"):
                insert = {"$merge": {"into": name, "whenMatched": "fail"}}
                client.bench[name].aggregate([{"$match": {"k": {"$lt": built}}}, *copies, insert])
            seconds = project.seconds(3, "rollback")
            project.check(2, count)
    return seconds


def on_a_new_server(count, make):
    options = ("--wiredTigerCacheSizeGB", 2, "--oplogSize", 10_000)
    with tempfile.TemporaryDirectory() as folder, ReplicaSet(folder, *options) as cluster:
        return measure(cluster.uri, count, make)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000)
    parser.add_argument("--rollback-of", type=int, default=1_000_000, help="0 leaves it out")
    parser.add_argument("--small", action="store_true", help="documents without their ten rows")
    parser.add_argument("--sqlite", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    count, make = options.documents, small if options.small else document
    turns = [
        measure(None, count, make) if options.sqlite else on_a_new_server(count, make)
        for _ in range(options.repeats)
    ]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
    where = "SQLite" if options.sqlite else "replica set"
    release = seconds["stage"] + seconds["publish"]
    note = f"{release / seconds['first build']:.2f}× a first build ({seconds['first build']:.1f} s)"
    parts = f"{seconds['stage']:.1f} s + {seconds['publish']:.1f} s"
    print(HEAD)
    row(f"{where}: new logic, staged and published, {count:,}", parts, note=note)
    row(f"{where}: the run after `publish`, {count:,}", f"{seconds['next run']:.1f} s")
    row(f"{where}: `rollback`, {count:,}", f"{seconds['rollback']:.1f} s")
    if options.rollback_of and not options.sqlite:
        padded = f"{padded_rollback(options.rollback_of):.1f} s"
        row(f"{where}: `rollback`, {options.rollback_of:,} small documents", padded)


if __name__ == "__main__":
    main()
