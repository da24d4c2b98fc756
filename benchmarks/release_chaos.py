"""Release a pipeline again and again under a watch, with its processes killed and a reader looking.

Each document names the version that built it. The reader reads whole targets without a pause, and
counts each reading that is not all of one version, lacks a document, or failed its check.
"""

import argparse
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from pymongo.errors import PyMongoError

from tests.support.clusters import ReplicaSet
from tests.support.servers import BIN

BUILDERS = """
from prefect_builders import GroupBuilder, MapBuilder
from prefect_builders.stores import MongoStore

class Scale(MapBuilder):
    def unary_function(self, doc):
        return dict(a={version} * doc["a"], g=doc["g"], version={version})

class Total(GroupBuilder):
    def unary_function(self, docs):
        return dict(a=sum(doc["a"] for doc in docs), version=min(doc["version"] for doc in docs))

def positive(target):
    return not target.count({{"version": {{"$lt": 0}}}})

def store(name, key):
    return MongoStore("chaos", name, uri="{uri}", key=key)

__builders__ = [
    Scale(store("source", "k"), store("scaled", "k")),
    Total(store("scaled", "k"), store("totals", "g"), ["g"], checks=[positive]),
]
"""
GROUPS = 50
EDITS_PER_SECOND = 20
PATIENCE_SECONDS = 180
STORIES = ["finished", "undone", "rolled back", "bad", "mongod"]
"""A publish is killed and finished, or killed and undone. A rollback is killed and finished. A
version fails its check. mongod is killed during a publish."""


@dataclass
class Result:
    stories: Counter = field(default_factory=Counter)
    kills: Counter = field(default_factory=Counter)
    readings: int = 0
    interrupted: int = 0
    """Readings that a swap or a restart ended with an error."""
    wrong: Counter = field(default_factory=Counter)


class Chaos:
    def __init__(self, folder, cluster, database, documents, seed):
        self.folder, self.cluster, self.database = Path(folder), cluster, database
        self.documents, self.chance = documents, random.Random(seed)
        self.result, self.stopped, self.turn = Result(), threading.Event(), threading.Lock()
        self.live, self.latest, self.watch = 1, 1, None
        database.source.create_index("k", unique=True)
        database.source.insert_many({"k": k, "a": k, "g": k % GROUPS} for k in range(documents))

    # The application

    def edit(self):
        chance = random.Random(0)
        while not self.stopped.wait(1 / EDITS_PER_SECOND):
            with self.turn, suppress(PyMongoError):
                key = {"k": chance.randrange(self.documents)}
                self.database.source.update_one(key, {"$inc": {"a": 1}})

    def read(self):
        while not self.stopped.wait(0.005):
            for name, size in (("scaled", self.documents), ("totals", GROUPS)):
                try:
                    versions = [doc["version"] for doc in self.database[name].find({}, ["version"])]
                except PyMongoError:
                    self.result.interrupted += 1
                    continue
                self.result.readings += 1
                self.result.wrong["mixed"] += len(set(versions)) > 1
                self.result.wrong["incomplete"] += len(versions) != size
                self.result.wrong["unchecked"] += min(versions, default=0) < 0

    def is_right(self):
        given = {doc["k"]: self.live * doc["a"] for doc in self.database.source.find()}
        totals = Counter()
        for k, a in given.items():
            totals[k % GROUPS] += a
        scaled = {doc["k"]: doc["a"] for doc in self.database.scaled.find()}
        return (given, totals) == (scaled, {d["g"]: d["a"] for d in self.database.totals.find()})

    # The commands

    def start(self, version, verb, *flags):
        file = self.folder / f"version_{abs(version)}.py"
        if not file.exists():
            file.write_text(BUILDERS.format(version=version, uri=self.cluster.uri))
        command = [BIN / "prefect-builders", verb, file.name, *flags]
        with (self.folder / "log").open("ab") as log:
            return psutil.Popen(command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)

    def must(self, version, *arguments, status=0):
        found = self.start(version, *arguments).wait(PATIENCE_SECONDS)
        assert found == status, (arguments, (self.folder / "log").read_text()[-3000:])

    def restart_watch(self):
        self.stop_watch()
        self.watch = self.start(self.live, "watch", "--local", "-n", "1", "--retry-delay", "0.2")

    def stop_watch(self):
        if self.watch and self.watch.poll() is None:
            self.watch.kill()
            self.watch.wait()

    def records(self):
        return [
            self.database[f"{name}._releases"].find_one() or {} for name in ("scaled", "totals")
        ]

    def await_record(self, process, fields, seconds):
        """Wait until a record has one of these fields, and then for up to so many seconds."""
        while process.poll() is None:
            if any(record.get(name) for record in self.records() for name in fields):
                time.sleep(self.chance.uniform(0, seconds))
                return
            time.sleep(0.002)

    def kill(self, process):
        """Return whether the kill has left a release unfinished."""
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
        time.sleep(0.3)  # mongod may still be carrying out its last command.
        return any(record.get("swap") or record.get("reserved") for record in self.records())

    def stage(self, version):
        staging = self.start(version, "run", "--stage", "--local", "-n", "1")
        self.await_record(staging, ["reserved", "staged"], 1)
        self.result.kills["stage"] += staging.poll() is None
        self.kill(staging)
        self.must(version, "run", "--stage", "--local", "-n", "1", status=int(version < 0))

    def killed_publish(self, version):
        """Most kills are aimed at the swap, which lasts only a moment."""
        publishing = self.start(version, "publish", "-n", "1")
        if self.chance.random() < 0.25:
            self.await_record(publishing, ["reserved"], 0.5)
        else:
            self.await_record(publishing, ["swap"], 0.25)
        is_unfinished = self.kill(publishing)
        self.result.kills["publish"] += is_unfinished
        return is_unfinished

    # The stories

    def tell(self, story):
        self.latest += 1
        version = -self.latest if story == "bad" else self.latest
        self.stage(version)
        if story == "bad":
            self.must(version, "publish", "-n", "1", status=1)
        elif story == "undone":
            self.killed_publish(version)
            self.must(version, "rollback")
        elif story == "rolled back":
            self.must(version, "publish", "-n", "1")
            rolling_back = self.start(version, "rollback")
            self.await_record(rolling_back, ["swap"], 0.2)
            if self.kill(rolling_back):
                self.result.kills["rollback"] += 1
                self.must(version, "rollback")
        else:
            self.publish_in_spite_of(story, version)
        self.result.stories[story] += 1
        self.audit()

    def publish_in_spite_of(self, story, version):
        if story == "mongod":
            publishing = self.start(version, "publish", "-n", "1")
            self.await_record(publishing, ["swap"], 0.2)
            self.cluster.restart(self.cluster.kill())
            self.cluster.primary()
            self.result.kills["mongod"] += 1
            publishing.wait(PATIENCE_SECONDS)
        else:
            self.killed_publish(version)
        if any(record["staged"] for record in self.records()):
            self.must(version, "publish", "-n", "1")
        self.live = version
        self.result.wrong["the old watch went on"] += not self.watch_ends()

    def watch_ends(self):
        with suppress(psutil.TimeoutExpired):
            self.watch.wait(PATIENCE_SECONDS)
            return True
        return False

    def audit(self):
        """With the edits paused, a watch of the live version must bring both targets up to date."""
        self.restart_watch()
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self.turn:
            while not self.is_right() and time.monotonic() < deadline:
                time.sleep(0.2)
            self.result.wrong["stale"] += not self.is_right()


def run(folder, documents, stories, seed, show=lambda result: None):
    """`stories` lists some of `STORIES`."""
    with ExitStack() as stack:
        cluster = stack.enter_context(ReplicaSet(Path(folder) / "rs"))
        database = stack.enter_context(cluster.client()).chaos
        chaos = Chaos(folder, cluster, database, documents, seed)
        chaos.must(1, "run", "--local", "-n", "1")
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(chaos.stopped.set)
        application = [threads.submit(chaos.edit), threads.submit(chaos.read)]
        stack.callback(chaos.stop_watch)
        chaos.restart_watch()
        for story in stories:
            chaos.tell(story)
            show(chaos.result)
        for thread in application:
            assert not thread.done(), thread.exception()
    chaos.result.wrong = +chaos.result.wrong
    return chaos.result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=2_000)
    parser.add_argument("--releases", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="keep the logs and the databases here")
    options = parser.parse_args()
    stories = (STORIES * options.releases)[: options.releases]
    with tempfile.TemporaryDirectory() as temporary:
        result = run(options.folder or temporary, options.documents, stories, options.seed, _show)
    raise SystemExit(bool(result.wrong))


def _show(result):
    print(time.strftime("%H:%M:%S"), result, flush=True)


if __name__ == "__main__":
    main()
