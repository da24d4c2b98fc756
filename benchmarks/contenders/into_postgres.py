"""A light map from one PostgreSQL table into another, with its state in SQLite."""

import os

from prefect_builders import MapBuilder
from prefect_builders.stores import PostgresSink, PostgresSource, SQLiteStore

URI = os.environ["BENCH_POSTGRES"]


def transform(row):
    return {"a": 2 * row["a"], "text": row["text"].upper()}


source = PostgresSource(URI, "source", key="k")
state = SQLiteStore(os.environ["BENCH_STATE"], "target")
target = PostgresSink(URI, "ours", key="k", state=state)
__builder__ = MapBuilder.from_function(transform, source, target)

if __name__ == "__main__":
    __builder__.run()
