"""Stores shared between processes, and writers that are killed."""

import pickle
import subprocess
import sys
from contextlib import ExitStack

import pytest

from prefect_builders.stores import JSONStore, SQLiteStore

WRITER = """
import pickle, sys
store = pickle.loads(bytes.fromhex(sys.argv[1]))
print("ready", flush=True)
sys.stdin.readline()
for turn in range(int(sys.argv[2])):
    keys = range(turn * 200, turn * 200 + 200)
    store.put([store.encode({"k": k, "pad": "x" * 500}) for k in keys], new=True)
    print(turn, flush=True)
"""


def writer(store, turns):
    command = [sys.executable, "-c", WRITER, pickle.dumps(store).hex(), str(turns)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kind", ["mongo", "sqlite"])
def test_racing_writers_never_duplicate_a_key(kind, request, tmp_path):
    if kind == "mongo":
        store = request.getfixturevalue("mongo")("items", key="k")
        store.prepare([])
    else:
        store = SQLiteStore(tmp_path / "new" / "test.db", "items", key="k")
    with ExitStack() as stack:
        writers = [stack.enter_context(writer(store, 10)) for _ in range(3)]
        assert [process.stdout.readline() for process in writers] == ["ready\n"] * 3
        for process in writers:
            process.stdin.close()
        assert [process.wait() for process in writers] == [0] * 3
    assert [doc["k"] for doc in store.scan("k", [])] == list(range(2000))


@pytest.mark.parametrize("kind", ["sqlite", "json"])
def test_a_killed_writer_leaves_whole_batches(kind, tmp_path):
    if kind == "sqlite":
        store = SQLiteStore(tmp_path / "test.db", "items", key="k")
    else:
        store = JSONStore(tmp_path / "items.jsonl", read_only=False, key="k")
    with writer(store, 10_000) as process:
        process.stdin.close()
        next(line for line in process.stdout if line == "4\n")
        process.kill()
    count = store.count()
    assert count >= 1000
    assert count % 200 == 0
    assert len(list(store.fetch(range(count + 200)))) == count
    store.update({"k": -1})
    assert store.count() == count + 1
