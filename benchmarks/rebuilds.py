"""A rebuild after an edit of the code, beside the first build of the same target."""

import itertools

from benchmarks.bench import OURS
from benchmarks.table import row


def rebuilds(bench, size):
    """On a standalone server."""
    bench.load(count := int(200_000 * size))
    race_rebuilds(bench, f"{count:,}")


def replicated_rebuilds(bench, size):
    bench.load(count := int(200_000 * size))
    race_rebuilds(bench, f"{count:,}, replica set")


def race_rebuilds(bench, label):
    versions = itertools.count()
    target = bench.database.ours

    def edit_the_code(step):
        if step == "first":
            bench.drop("ours")
        bench.env["BENCH_VERSION"] = str(next(versions))
        bench.env["BENCH_FACTOR"] = "3" if step == "logic" else "2"

    def check(step):
        factor = int(bench.env["BENCH_FACTOR"])
        right = {"$expr": {"$eq": ["$a", {"$multiply": [factor, {"$mod": ["$k", 997]}]}]}}
        assert target.count_documents(right) == bench.database.source.estimated_document_count()
        if step == "refactoring":
            written = {"_build.version": bench.env["BENCH_VERSION"]}
            assert target.find_one(written) is None, "a document was written"

    command = ["env", "BENCH_TARGET=ours", *OURS]
    steps = dict.fromkeys(["first", "refactoring", "logic"], command)
    first, refactoring, logic = bench.race("map", edit_the_code, check, **steps)
    row(f"first build, {label}", first)
    for name, timing in [("a refactoring", refactoring), ("new logic, in place", logic)]:
        note = f"{timing.seconds / first.seconds:.2f}× the first build's time"
        row(f"{name}, {label}", timing, note=note)
