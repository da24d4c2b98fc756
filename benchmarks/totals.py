"""The workloads for a total with a combiner: what one edit costs as the total grows."""

import math
import random
import sys

from benchmarks.bench import THEN
from benchmarks.table import row

COMMAND = [sys.executable, "total.py"]


def totals(bench, size):
    for count in (10_000, 100_000, 1_000_000):
        _one_edit(bench, int(count * size))


def total_of_ten_million(bench, size):
    _one_edit(bench, int(10_000_000 * size))


def totals_in_tiny_buckets(bench, size):
    """Buckets of 20 give 10,000 pairs as many branches as 10,000,000 have with buckets of 200."""
    bench.env["BENCH_BUCKET_SIZE"] = "20"
    for count in (1_000, 10_000, 100_000):
        _one_edit(bench, int(count * size), ", buckets of 20")


def _one_edit(bench, count, remark=""):
    source = bench.database.source
    chance = random.Random(0)
    costs = []

    def small(k, count):
        return {"k": k, "a": k % 997 / 7, "last_updated": THEN}

    def rows_read():
        metrics = bench.database.command("serverStatus")["metrics"]
        return metrics["document"]["returned"]

    bench.load(count, small)
    first = bench.once(COMMAND, "total", "total")
    for _ in range(max(bench.repeats, 5)):
        source.update_one({"k": chance.randrange(count)}, {"$inc": {"a": 0.1}})
        before = rows_read()
        timing = bench.once(COMMAND, "total", "total").of_run()
        costs.append((timing, rows_read() - before))
    exact = math.fsum(doc["a"] for doc in source.find({}, ["a"]))
    assert math.isclose(bench.database.total.find_one()["a"], exact, rel_tol=1e-12)

    timings, rows = (sorted(column) for column in zip(*costs, strict=True))
    middle = len(costs) // 2
    note = (
        f"{rows[middle]:,} rows read, and at most {rows[-1]:,}; "
        f"the first build took {first.run_seconds:.1f} s"
    )
    title = f"replica set: one edit in a total of {count:,}{remark}, `run()`"
    row(title, timings[middle]._replace(runs=len(costs)), note=note)
