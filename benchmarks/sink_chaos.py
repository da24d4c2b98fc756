"""Watch two builders that write to PostgreSQL, with their source edited and everything killed."""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.clusters import ReplicaSet
from tests.support.servers import BIN, wait_for
from tests.support.services import Postgres

BUILDERS = """
from prefect_builders import GroupBuilder, MapBuilder
from prefect_builders.stores import MongoStore, PostgresSink

def double(doc):
    return dict(a=2 * doc["a"])

def total(docs):
    return dict(a=sum(doc["a"] for doc in docs))

def store(name):
    return MongoStore("chaos", name, uri="{mongodb}", key="k")

def sink(table, key):
    return PostgresSink("{postgresql}", table, key=key, state=store(table))

__builders__ = [
    MapBuilder.from_function(double, store("source"), sink("doubled", "k")),
    GroupBuilder.from_function(total, store("source"), sink("totals", "g"), ["g"]),
]
"""
# Each commit takes a moment, so that a kill often falls between the table's write and the state's.
TABLES = """
CREATE TABLE doubled (k int PRIMARY KEY, a int);
CREATE TABLE totals (g int PRIMARY KEY, a int);
CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('chaos.lingered', true) IS DISTINCT FROM 'yes' THEN
        PERFORM set_config('chaos.lingered', 'yes', true), pg_sleep(0.05);
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER slow AFTER INSERT OR UPDATE OR DELETE ON doubled
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
CREATE CONSTRAINT TRIGGER slow AFTER INSERT OR UPDATE OR DELETE ON totals
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
"""
FAULTS = {"worker": 9, "watch": 4, "connections": 4, "postgresql": 2, "other run": 1}
"""How many of each in 20. The other run overlaps the watch, and is killed while it writes."""
FAULTS_PER_AUDIT = 10
EDITS_PER_SECOND = 20
UNDONE_AFTER_EDITS = 10
PATIENCE_SECONDS = 180


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    edits: int = 0
    audits: int = 0
    wrong: Counter = field(default_factory=Counter)
    """Rows that were lost, different or left over, in all audits together."""


class Editor:
    """Edits, inserts and deletes. It soon undoes half of that, which only an intent can reveal."""

    def __init__(self, source, documents, seed):
        self.source = source
        self.documents = documents
        self.chance = random.Random(seed)
        self.turn = threading.Lock()
        self.stopped = threading.Event()
        self.edits = 0
        source.create_index("g")
        source.create_index("k", unique=True)
        source.insert_many(self.document(k) for k in range(documents) if k % 4)

    def document(self, k):
        group = self.chance.randrange(self.documents // 4)
        return {"_id": k, "k": k, "a": self.chance.randrange(10**6), "g": group}

    def edit(self):
        to_undo = {}
        while not self.stopped.wait(1 / EDITS_PER_SECOND):
            with self.turn:
                self.edits += 1
                if self.edits in to_undo:
                    self.write(*to_undo.pop(self.edits))
                k = self.chance.randrange(self.documents)
                before = self.source.find_one({"_id": k})
                self.write(k, None if self.chance.random() < 0.25 else self.document(k))
                if self.chance.random() < 0.5:
                    to_undo[self.edits + UNDONE_AFTER_EDITS] = k, before

    def write(self, k, document):
        if document is None:
            self.source.delete_one({"_id": k})
        else:
            self.source.replace_one({"_id": k}, document, upsert=True)


class Chaos:
    def __init__(self, folder, postgres):
        self.folder = folder
        self.postgres = postgres
        self.watch = self.start("watch")

    def start(self, verb):
        command = [BIN / "prefect-builders", verb, "job.py", "--local", "--workers", "1"]
        command += ["--retry-delay", "0.2"]
        with (self.folder / "log").open("ab") as log:
            return psutil.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def await_commit(self):
        """Return while a write is being committed."""
        query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self.postgres.connect() as connection:
            while not connection.execute(query).fetchone():
                is_hopeless = self.watch.poll() is not None or time.monotonic() > deadline
                assert not is_hopeless, (self.folder / "log").read_text()[-3000:]
                time.sleep(0.01)

    def strike(self, fault):
        if fault == "other run":
            other = self.start("run")
            wait_for(lambda: other.poll() is not None or other.children(), PATIENCE_SECONDS)
            self.await_commit()
            kill(other)
        elif fault == "worker":
            wait_for(self.kill_workers, PATIENCE_SECONDS)
        elif fault == "watch":
            self.await_commit()
            kill(self.watch)
            self.watch = self.start("watch")
        elif fault == "connections":
            self.await_commit()
            with self.postgres.connect() as connection:
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE application_name = 'prefect-builders'"
                )
        else:
            self.await_commit()
            self.postgres.stop()
            self.postgres.start()

    def kill_workers(self):
        self.await_commit()
        has_killed = False
        for worker in self.watch.children():
            with suppress(psutil.NoSuchProcess):
                if worker.status() != psutil.STATUS_ZOMBIE:
                    worker.kill()
                    has_killed = True
        return has_killed


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


def compare(source, postgres):
    """How both tables differ from what the source, as it is now, should give."""
    documents = list(source.find())
    totals = Counter()
    for document in documents:
        totals[document["g"]] += document["a"]
    expected = {"doubled": {doc["k"]: 2 * doc["a"] for doc in documents}, "totals": totals}
    wrong = Counter()
    with postgres.connect() as connection:
        for table, right in expected.items():
            held = dict(connection.execute(f"SELECT * FROM {table}").fetchall())
            wrong["lost"] += len(right.keys() - held.keys())
            wrong["left over"] += len(held.keys() - right.keys())
            wrong["different"] += sum(held[k] != right[k] for k in held.keys() & right.keys())
    return +wrong


def audit(source, postgres):
    """What is still wrong once the watch has had ample time."""
    with suppress(TimeoutError):
        wait_for(lambda: not compare(source, postgres), PATIENCE_SECONDS)
    return compare(source, postgres)


def run(folder, documents, faults, seed, show=lambda result: None):
    result = Result()
    folder = Path(folder)
    every_kind_first = [*FAULTS, *(Counter(FAULTS) - Counter(list(FAULTS))).elements()]
    kinds = (every_kind_first * faults)[:faults]
    random.Random(seed).shuffle(kinds)
    with ExitStack() as stack:
        cluster = stack.enter_context(ReplicaSet(folder / "rs", "--wiredTigerCacheSizeGB", "0.25"))
        source = stack.enter_context(cluster.client()).chaos.source
        postgres = stack.enter_context(Postgres())
        with postgres.connect() as connection:
            connection.execute(TABLES)
        job = BUILDERS.format(mongodb=cluster.uri, postgresql=postgres.uri())
        (folder / "job.py").write_text(job)

        editor = Editor(source, documents, seed)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(editor.stopped.set)
        editing = threads.submit(editor.edit)
        chaos = Chaos(folder, postgres)
        stack.callback(lambda: kill(chaos.watch))
        with editor.turn:
            assert not audit(source, postgres), "the first build has not ended right"
        for number, fault in enumerate(kinds, 1):
            chaos.strike(fault)
            result.faults[fault] += 1
            if number % FAULTS_PER_AUDIT == 0 or number == faults:
                time.sleep(UNDONE_AFTER_EDITS / EDITS_PER_SECOND)
                with editor.turn:
                    result.wrong += audit(source, postgres)
                result.audits += 1
                result.edits = editor.edits
                show(result)
        assert not editing.done(), editing.exception()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=2_000)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="keep the log and MongoDB's files here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or temporary
        result = run(folder, options.documents, options.faults, options.seed, _show)
    raise SystemExit(bool(result.wrong))


def _show(result):
    print(time.strftime("%H:%M:%S"), result, flush=True)


if __name__ == "__main__":
    main()
