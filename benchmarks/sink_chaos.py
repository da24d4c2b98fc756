"""Watch two builders that write to PostgreSQL, with their source edited and everything killed."""

import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.watch_under_faults import (
    EDITS_PER_SECOND,
    PATIENCE_SECONDS,
    Chaos,
    Editor,
    differences,
    kill,
    kill_all,
    main,
    shuffled,
)
from tests.support.clusters import ReplicaSet
from tests.support.servers import wait_for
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
UNDONE_AFTER_EDITS = 10


class UndoingEditor(Editor):
    """Edits, inserts and deletes. It soon undoes half of that, which only an intent can reveal."""

    def __init__(self, source, documents, seed):
        super().__init__(source, documents, seed)
        self.to_undo = {}
        source.create_index("g")
        source.create_index("k", unique=True)
        source.insert_many(self.document(k) for k in range(documents) if k % 4)

    def document(self, k):
        group = self.chance.randrange(self.documents // 4)
        return {"_id": k, "k": k, "a": self.chance.randrange(10**6), "g": group}

    def edit(self):
        self.edits += 1
        if self.edits in self.to_undo:
            self.write(*self.to_undo.pop(self.edits))
        k = self.chance.randrange(self.documents)
        before = self.source.find_one({"_id": k})
        self.write(k, None if self.chance.random() < 0.25 else self.document(k))
        if self.chance.random() < 0.5:
            self.to_undo[self.edits + UNDONE_AFTER_EDITS] = k, before

    def write(self, k, document):
        if document is None:
            self.source.delete_one({"_id": k})
        else:
            self.source.replace_one({"_id": k}, document, upsert=True)


class SinkChaos(Chaos):
    def __init__(self, folder, cluster, source, postgres):
        super().__init__(folder, BUILDERS.format(mongodb=cluster.uri, postgresql=postgres.uri()))
        self.source = source
        self.postgres = postgres

    def await_commit(self):
        """Return while a write is being committed."""
        query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self.postgres.connect() as connection:
            while not connection.execute(query).fetchone():
                is_hopeless = self.watch.poll() is not None or time.monotonic() > deadline
                assert not is_hopeless, self.end_of_log()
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
            self.restart_watch()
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
        return kill_all(self.workers())

    def compare(self):
        documents = list(self.source.find())
        doubled = {document["k"]: 2 * document["a"] for document in documents}
        totals = Counter()
        for document in documents:
            totals[document["g"]] += document["a"]
        return differences(self.held("doubled"), doubled) + differences(self.held("totals"), totals)

    def held(self, table):
        with self.postgres.connect() as connection:
            return connection.execute(f"SELECT * FROM {table}").fetchall()


def run(folder, documents, faults, seed, show=lambda result: None):
    folder = Path(folder)
    with ExitStack() as stack:
        cluster = stack.enter_context(ReplicaSet(folder / "rs", "--wiredTigerCacheSizeGB", "0.25"))
        source = stack.enter_context(cluster.client()).chaos.source
        postgres = stack.enter_context(Postgres())
        with postgres.connect() as connection:
            connection.execute(TABLES)
        editor = stack.enter_context(UndoingEditor(source, documents, seed))
        chaos = stack.enter_context(SinkChaos(folder, cluster, source, postgres))
        with editor.turn:
            assert not chaos.audit(), "the first build has not ended right"
        kinds = shuffled(FAULTS, faults, seed)
        seconds_to_undo = UNDONE_AFTER_EDITS / EDITS_PER_SECOND
        return chaos.endure(kinds, editor, FAULTS_PER_AUDIT, show, seconds_to_undo)


if __name__ == "__main__":
    main(run, __doc__)
