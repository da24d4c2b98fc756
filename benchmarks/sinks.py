"""Rows of 200 bytes from one PostgreSQL table into another, beside CocoIndex.

Each time is that of a whole process. CocoIndex needs an environment of its own, with its `postgres`
extra. Set COCOINDEX_PYTHON to that environment's interpreter.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support.servers import BIN, NO_ANALYTICS
from tests.support.services import Postgres

FOLDER = Path(__file__).with_name("contenders")
PEER = "CocoIndex"
SOURCE = """
CREATE TABLE source (k bigint PRIMARY KEY, a bigint, text text);
INSERT INTO source SELECT k, k % 997, rpad('row ' || k, 184, 'x') FROM generate_series(0, {last}) k;
ANALYZE source
"""
NEW_TARGETS = "DROP TABLE IF EXISTS ours, cocoindex; CREATE TABLE ours (LIKE source INCLUDING ALL)"
CHANGES = {
    "first build": NEW_TARGETS,
    "1% changed": "UPDATE source SET a = a + 1 WHERE k % 100 = 7",
    "nothing changed": "",
}
WRONG_ROWS = """
SELECT count(*) FROM source FULL JOIN {table} AS made USING (k)
WHERE (made.a, made.text) IS DISTINCT FROM (2 * source.a, upper(source.text))
"""


def contenders():
    commands = {
        "`run()`": [sys.executable, "into_postgres.py"],
        "`run --local`": [BIN / "prefect-builders", "run", "into_postgres.py", "--local"],
    }
    if python := os.environ.get("COCOINDEX_PYTHON"):
        commands[PEER] = [python, "into_postgres_with_cocoindex.py"]
    return commands


def seconds_of(command, env):
    started = time.perf_counter()
    done = subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - started


def race(postgres, folder, rows, repeats):
    """Return each contender's times, by workload. They take turns, and each result is checked."""
    env = os.environ | NO_ANALYTICS | {"COCOINDEX_DISABLE_USAGE_TRACKING": "1"}
    env |= {"BENCH_POSTGRES": postgres.uri(), "BENCH_STATE": str(folder / "state")}
    times = defaultdict(lambda: defaultdict(list))
    with postgres.connect() as connection:
        connection.execute(SOURCE.format(last=rows - 1))
        for name, command in list(contenders().items()) * repeats:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for workload, change in CHANGES.items():
                connection.execute(change)
                times[workload][name].append(seconds_of(command, env))
                table = "cocoindex" if name == PEER else "ours"
                assert connection.execute(WRONG_ROWS.format(table=table)).fetchone() == (0,)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with Postgres() as postgres, tempfile.TemporaryDirectory() as temporary:
        times = race(postgres, Path(temporary, "work"), options.rows, options.repeats)
    for workload, by_name in times.items():
        medians = {name: statistics.median(seconds) for name, seconds in by_name.items()}
        for name, seconds in medians.items():
            has_peer = PEER in medians and name != PEER
            ratio = f", {medians[PEER] / seconds:.2f}× {PEER}'s speed" if has_peer else ""
            print(f"{workload}, {name}: {seconds:.2f} s{ratio}")


if __name__ == "__main__":
    main()
