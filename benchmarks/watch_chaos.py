"""Watch a pipeline on a replica set of three, with its source edited and its processes killed."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

from pymongo.errors import PyMongoError

from benchmarks.watch_under_faults import (
    PATIENCE_SECONDS,
    Chaos,
    Editor,
    differences,
    kill_all,
    main,
    shuffled,
)
from tests.support.clusters import ReplicaSet
from tests.support.servers import wait_for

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
FAULTS_PER_AUDIT = 25


class UndatedEditor(Editor):
    """Edits, moves, inserts and deletes. A kill can roll its writes back, and no date moves."""

    def __init__(self, source, documents, seed):
        super().__init__(source, documents, seed)
        source.create_index("k", unique=True)
        source.insert_many({"k": k, **self.fields()} for k in range(documents))

    def fields(self):
        a = self.chance.randrange(10**6)
        g = self.chance.randrange(self.documents // 4)
        return {"a": a, "g": g, "last_updated": datetime(2024, 1, 1)}

    def edit(self):
        key = {"k": self.chance.randrange(self.documents)}
        luck = self.chance.random()
        with suppress(PyMongoError):
            if luck < 0.15:
                self.source.delete_one(key)
            elif luck < 0.5:
                self.source.update_one(key, {"$set": self.fields()}, upsert=True)
            else:
                self.source.update_one(key, {"$inc": {"a": 1}})
            self.edits += 1


class ClusterChaos(Chaos):
    def __init__(self, folder, cluster, database, threads, seed):
        super().__init__(folder, BUILDERS.format(uri=cluster.uri))
        self.cluster = cluster
        self.database = database
        self.threads = threads
        self.chance = random.Random(seed)
        self.restarting = threads.submit(lambda: None)
        (folder / "calls").touch()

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
            self.restart_watch()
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
        workers = self.workers()
        return bool(workers) and kill_all([self.chance.choice(workers)])

    def compare(self):
        doubled = {doc["k"]: (2 * doc["a"], doc["g"]) for doc in self.database.source.find()}
        totals = {}
        for k, (a, g) in sorted(doubled.items()):
            total, members = totals.get(g, (0, []))
            totals[g] = total + a, [*members, k]
        wrong = differences(self.held("doubled", "k", "g"), doubled)
        return wrong + differences(self.held("totals", "g", "members"), totals)

    def held(self, name, key, other):
        return [(doc[key], (doc.get("a"), doc.get(other))) for doc in self.database[name].find()]


def run(folder, documents, faults, seed, show=lambda result: None):
    folder = Path(folder)
    with ExitStack() as stack:
        cluster = ReplicaSet(folder / "rs", "--wiredTigerCacheSizeGB", "0.25", size=3)
        database = stack.enter_context(stack.enter_context(cluster).client(w=1)).chaos
        editor = stack.enter_context(UndatedEditor(database.source, documents, seed))
        threads = stack.enter_context(ThreadPoolExecutor())
        chaos = stack.enter_context(ClusterChaos(folder, cluster, database, threads, seed))
        return chaos.endure(shuffled(FAULTS, faults, seed), editor, FAULTS_PER_AUDIT, show)


if __name__ == "__main__":
    main(run, __doc__)
