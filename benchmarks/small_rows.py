"""A first build of small rows in SQLite, beside CocoIndex.

CocoIndex needs an environment of its own. Set COCOINDEX_PYTHON to that environment's interpreter.
"""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.bench import BIN, THEN
from benchmarks.table import row
from prefect_builders.stores import SQLiteStore

OURS = [BIN / "prefect-builders", "run", "in_sqlite.py"]


def write_sources(folder, count):
    """The same rows of 200 bytes, in the form that each contender reads."""
    rows = [(k, k % 997, f"row {k:09d} ".ljust(150, "x")) for k in range(count)]
    with closing(sqlite3.connect(folder / "rows.db")) as connection, connection:
        connection.execute("CREATE TABLE source (k INTEGER PRIMARY KEY, a, text)")
        connection.executemany("INSERT INTO source VALUES (?, ?, ?)", rows)
    with closing(SQLiteStore(folder / "ours.db", "source", key="k")) as source:
        source.update([{"k": k, "a": a, "text": text, "last_updated": THEN} for k, a, text in rows])


def built_rows(folder):
    if (folder / "cocoindex.db").exists():
        with closing(sqlite3.connect(folder / "cocoindex.db")) as connection:
            return connection.execute("SELECT k, a FROM target ORDER BY k").fetchall()
    with closing(SQLiteStore(folder / "ours.db", "target", key="k")) as target:
        return sorted((doc["k"], doc["a"]) for doc in target.query())


def small_rows(bench, size):
    count = int(50_000 * size)
    commands = {
        "`run --local`": [*OURS, "--local"],
        "`run`": OURS,
        "a script with `run()`": [sys.executable, "in_sqlite.py"],
    }
    if python := os.environ.get("COCOINDEX_PYTHON"):
        commands["CocoIndex"] = [python, "with_cocoindex.py"]
    with tempfile.TemporaryDirectory() as temporary:
        sources = Path(temporary, "sources")
        folder = Path(temporary, "work")
        sources.mkdir()
        write_sources(sources, count)
        bench.env |= {"BENCH_FOLDER": str(folder), "COCOINDEX_DISABLE_USAGE_TRACKING": "1"}

        def start_afresh(name):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(sources, folder)

        def check(name):
            assert built_rows(folder) == [(k, 2 * (k % 997)) for k in range(count)], name

        timings = dict(
            zip(commands, bench.race("map", start_afresh, check, **commands), strict=True)
        )
    peer = timings.pop("CocoIndex", None)
    for name, ours in timings.items():
        note = f"{peer.seconds / ours.seconds:.1f}× CocoIndex's speed ({peer})" if peer else ""
        row(f"SQLite, first build, {count:,}, {name}", ours, note=note)
