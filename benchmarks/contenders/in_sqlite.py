"""A light map between two collections of a SQLite file."""

import os
from pathlib import Path

from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

FILE = Path(os.environ["BENCH_FOLDER"], "ours.db")


def transform(row):
    return {"a": 2 * row["a"], "text": row["text"].upper()}


source = SQLiteStore(FILE, "source", key="k")
target = SQLiteStore(FILE, "target", key="k")
__builder__ = MapBuilder.from_function(transform, source, target)

if __name__ == "__main__":
    __builder__.run()
