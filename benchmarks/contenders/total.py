"""One total of all the source's documents, by `run()`. The benchmark may set the buckets' size."""

import math
import os

from work import PORT, SOURCE, TARGET, timed_run

from prefect_builders import limits
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MongoStore

limits.BUCKET_SIZE = int(os.environ.get("BENCH_BUCKET_SIZE", limits.BUCKET_SIZE))


def emit(doc):
    yield "all", doc["a"]


def add_up(key, values):
    return math.fsum(values)


def total(key, values):
    return {"a": add_up(key, values)}


if __name__ == "__main__":
    source, target = (MongoStore("bench", n, "127.0.0.1", PORT, key="k") for n in (SOURCE, TARGET))
    timed_run(MapReduceBuilder(source, target, [emit], total, add_up))
