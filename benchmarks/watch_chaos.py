"""Watch a pipeline on a replica set of three, with its source edited and its processes killed."""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import psutil
from pymongo.errors import PyMongoError

from tests.support.clusters import ReplicaSet
from tests.support.servers import BIN, wait_for

BUILDERS = """
from prefect_builders import GroupBuilder, MapBuilder
from prefect_builders.stores import MongoStore

def called():
    with open("calls", "ab") as calls:
        calls.write(b".")

class Double(MapBuilder):
    def unary_function(self, doc):
        called()
        return dict(a=2 * doc["a"], g=doc["g"])

class Total(GroupBuilder):
    def unary_function(self, docs):
        called()
        return dict(a=sum(doc["a"] for doc in docs), members=sorted(doc["k"] for doc in docs))

def store(name, key):
    return MongoStore("chaos", name, uri="{uri}", key=key)

__builders__ = [
    Double(store("source", "k"), store("doubled", "k"), delete_orphans=True),
    Total(store("doubled", "k"), store("totals", "g"), ["g"], delete_orphans=True),
]
"""
FAULTS = {"worker": 12, "watch": 3, "step-down": 2, "primary": 2, "secondary": 1}
"""How many of each in 20."""
EDITS_PER_SECOND = 20
FAULTS_PER_AUDIT = 25
PATIENCE_SECONDS = 180


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    edits: int = 0
    audits: int = 0
    wrong: Counter = field(default_factory=Counter)
    """Documents that were lost, duplicated, different or left over, in all audits together."""


class Editor:
    """Edits, moves, inserts and deletes. A kill can roll its writes back, and no date moves."""

    def __init__(self, source, documents, seed):
        self.source, self.documents, self.chance = source, documents, random.Random(seed)
        self.turn, self.stopped, self.edits = threading.Lock(), threading.Event(), 0
        source.create_index("k", unique=True)
        source.insert_many({"k": k, **self.fields()} for k in range(documents))

    def fields(self):
        a, g = self.chance.randrange(10**6), self.chance.randrange(self.documents // 4)
        return {"a": a, "g": g, "last_updated": datetime(2024, 1, 1)}

    def edit(self):
        while not self.stopped.wait(1 / EDITS_PER_SECOND):
            key, luck = {"k": self.chance.randrange(self.documents)}, self.chance.random()
            with self.turn, suppress(PyMongoError):
                if luck < 0.15:
                    self.source.delete_one(key)
                elif luck < 0.5:
                    self.source.update_one(key, {"$set": self.fields()}, upsert=True)
                else:
                    self.source.update_one(key, {"$inc": {"a": 1}})
                self.edits += 1


class Chaos:
    def __init__(self, folder, cluster, threads, seed):
        self.folder, self.cluster, self.threads = folder, cluster, threads
        self.chance, self.restarting = random.Random(seed), threads.submit(lambda: None)
        (folder / "job.py").write_text(BUILDERS.format(uri=cluster.uri))
        (folder / "calls").touch()
        self.start()

    def start(self):
        command = [BIN / "prefect-builders", "watch", "job.py", "--local", "--workers", "1"]
        command += ["--retry-delay", "0.2"]
        with (self.folder / "log").open("ab") as log:
            self.watch = psutil.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def kill_watch(self):
        assert self.watch.poll() is None, f"it ended:\n{(self.folder / 'log').read_text()[-3000:]}"
        self.watch.kill()
        self.watch.wait()

    def await_work(self):
        """So that a fault meets a watch that is building, and not one that is still down."""
        calls = self.folder / "calls"
        before = calls.stat().st_size
        wait_for(lambda: calls.stat().st_size > before or self.watch.poll(), PATIENCE_SECONDS)

    def strike(self, fault):
        if fault not in ("worker", "watch"):
            self.restarting.result()  # one member at a time, or no primary could be elected
        self.await_work()
        time.sleep(self.chance.uniform(0, 0.2))
        if fault == "worker":
            wait_for(self.kill_worker, PATIENCE_SECONDS)
        elif fault == "watch":
            self.kill_watch()
            self.start()
        elif fault == "step-down":
            self.cluster.step_down()
        else:
            primary = self.cluster.primary()
            others = [member for member in self.cluster.members if member is not primary]
            member = self.cluster.kill(
                primary if fault == "primary" else self.chance.choice(others)
            )
            self.restarting = self.threads.submit(self.cluster.restart, member)

    def kill_worker(self):
        with suppress(psutil.NoSuchProcess, IndexError):
            alive = [p for p in self.watch.children() if p.status() != psutil.STATUS_ZOMBIE]
            self.chance.choice(alive).kill()
            return True
        return False


def compare(database):
    """How both targets differ from what the source, as it is now, should give."""
    doubled = {doc["k"]: (2 * doc["a"], doc["g"]) for doc in database.source.find()}
    totals = {}
    for k, (a, g) in sorted(doubled.items()):
        total, members = totals.get(g, (0, []))
        totals[g] = total + a, [*members, k]
    wrong = Counter()
    for name, key, other, right in [
        ("doubled", "k", "g", doubled),
        ("totals", "g", "members", totals),
    ]:
        found = [(doc[key], (doc.get("a"), doc.get(other))) for doc in database[name].find()]
        held = dict(found)
        wrong["lost"] += len(right.keys() - held.keys())
        wrong["left over"] += len(held.keys() - right.keys())
        wrong["duplicated"] += len(found) - len(held)
        wrong["different"] += sum(held[k] != right[k] for k in held.keys() & right.keys())
    return +wrong


def audit(database):
    """What is still wrong once the watch has had ample time."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(PyMongoError):
            if not compare(database):
                return Counter()
        time.sleep(0.5)
    return compare(database)


def run(folder, documents, faults, seed, show=lambda result: None):
    result, folder = Result(), Path(folder)
    every_kind_first = [*FAULTS, *(Counter(FAULTS) - Counter(list(FAULTS))).elements()]
    kinds = (every_kind_first * faults)[:faults]
    random.Random(seed).shuffle(kinds)
    with ExitStack() as stack:
        cluster = ReplicaSet(folder / "rs", "--wiredTigerCacheSizeGB", "0.25", size=3)
        database = stack.enter_context(stack.enter_context(cluster).client(w=1)).chaos
        editor = Editor(database.source, documents, seed)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(editor.stopped.set)
        editing = threads.submit(editor.edit)
        chaos = Chaos(folder, cluster, threads, seed)
        stack.callback(chaos.kill_watch)
        for number, fault in enumerate(kinds, 1):
            chaos.strike(fault)
            result.faults[fault] += 1
            if number % FAULTS_PER_AUDIT == 0 or number == faults:
                with editor.turn:  # A later fault would hide a missed change, by causing a scan.
                    result.wrong += audit(database)
                result.audits, result.edits = result.audits + 1, editor.edits
                show(result)
        assert not editing.done(), editing.exception()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=2_000)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="keep the logs and the databases here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or temporary
        result = run(folder, options.documents, options.faults, options.seed, _show)
    raise SystemExit(bool(result.wrong))


def _show(result):
    print(time.strftime("%H:%M:%S"), result, flush=True)


if __name__ == "__main__":
    main()
