"""What every contender computes, and where. The benchmark sets these variables."""

import os
import time

PORT = int(os.environ["BENCH_PORT"])
SOURCE, TARGET, JOB = (os.environ[f"BENCH_{name}"] for name in ("SOURCE", "TARGET", "JOB"))
COMPARE_CONTENT = False if "BENCH_BY_DATES" in os.environ else None
VERSION = os.environ.get("BENCH_VERSION")
FACTOR = int(os.environ.get("BENCH_FACTOR", "2"))
BUSY = JOB == "cpu"  # A function that read JOB itself would be other code in a rerun.


def transform(doc):
    if BUSY:
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            sum(range(200))
    return {"a": doc["a"] * FACTOR, "g": doc["g"], "rows": doc["rows"]}


def split(doc):
    return [{"a": doc["a"] * 2, **row} for row in doc["rows"][: 1 + doc["a"] % 2]]


def timed_run(builder):
    """Tell the benchmark how long `run()` takes, without the imports before it."""
    started = time.perf_counter()
    builder.run()
    print(f"run() took {time.perf_counter() - started}")


def summarise(docs):
    return {"a": sum(doc["a"] for doc in docs), "g": docs[0]["g"]}
