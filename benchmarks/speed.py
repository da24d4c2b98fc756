"""Time us, maggma and a hand-written script side by side, and print a Markdown table."""

import argparse
import statistics
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import psutil

from benchmarks import (
    calls,
    enrich,
    interfaces,
    lookups,
    rebuilds,
    reruns,
    small_rows,
    totals,
    watch,
    watch_cost,
)
from benchmarks.bench import BY_HAND, EMPTY_FLOW, MAGGMA, OURS, SERIAL, Bench, document
from benchmarks.chart import draw
from benchmarks.table import HEAD, compared, row
from prefect_builders import CopyBuilder, grouper
from prefect_builders.stores import MemoryStore, SQLiteStore
from tests.support.clusters import ReplicaSet
from tests.support.servers import Mongod, PrefectServer

ALL = {"ours": OURS, "maggma": MAGGMA, "by_hand": BY_HAND}
BY_DATES = ["env", "BENCH_BY_DATES=1", *OURS]


def build(bench, size):
    bench.load(count := int(500_000 * size))
    row(f"first build, {count:,}", *bench.race(before=bench.drop, **ALL))
    bench.drop("maggma")

    def edit(target):  # or MongoDB would skip the script's writes, as they would change nothing
        bench.database.source.update_many({}, {"$inc": {"a": 1}})

    ours, by_hand = bench.race(before=edit, ours=[*OURS, "--full"], by_hand=[*BY_HAND, "--full"])
    row(f"rebuild over an existing target, {count:,}", ours, None, by_hand)


def update(bench, size):
    count = growth(bench, size, "map")
    bench.once(BY_HAND, "by_hand")
    bench.copy_for_maggma()
    row(f"nothing changed, {count:,}", *bench.race("idle", **ALL))

    def edit(target):
        change = {"$set": {"last_updated": datetime.now(UTC)}, "$inc": {"a": 1}}
        bench.database.source.update_many({"k": {"$in": list(range(0, count, 100))}}, change)

    row(f"1% changed, {count:,}", *bench.race(before=edit, **ALL))


def scans(bench, size):
    bench.load(count := int(1_000_000 * size))
    bench.once(OURS, "ours")
    bench.once(BY_DATES, "dates")
    race_scans(bench, count)


def race_scans(bench, count):
    content, dates = bench.race("idle", ours=OURS, dates=BY_DATES)
    note = f"{content.seconds / dates.seconds:.2f}× the time with `compare_content=False` ({dates})"
    row(f"nothing changed, compared by content, {count:,}", content, note=note)


def growth(bench, size, job):
    timings = []
    for count in (small := int(100_000 * size), int(1_000_000 * size)):
        bench.load(count)
        timings += bench.race(job, bench.drop, ours=OURS)
    smaller, larger = timings
    times = f"{larger.seconds / smaller.seconds:.1f}× the time"
    memory = f"{larger.megabytes / smaller.megabytes:.2f}× the memory"
    row(f"{job}, first build, {count:,}", larger, note=f"{times} and {memory} of {small:,}")
    return count


def group(bench, size):
    bench.load(count := int(500_000 * size))
    (unindexed,) = bench.race("group", bench.drop, ours=OURS)
    bench.database.source.create_index("g")
    ours, *others = bench.race("group", bench.drop, **ALL)
    row(f"groups of 10, indexed, {count:,}", ours, *others)
    note = f"{unindexed.seconds / ours.seconds:.2f}× our indexed time"
    row(f"groups of 10, no index, {count:,}", unindexed, note=note)
    growth(bench, size, "group")


def cpu(bench, size):
    bench.load(count := int(5_000 * size))
    ours, serial = bench.race("cpu", bench.drop, ours=OURS, serial=SERIAL)
    note = f"{serial.seconds / ours.seconds:.2f}× the speed of `run()` ({serial})"
    row(f"5 ms of CPU for each, {count:,}", ours, note=note)


def idle(bench, size):
    bench.load(1_000)
    bench.once(OURS, "ours")
    ours, empty = bench.race("idle", ours=OURS, empty=EMPTY_FLOW)
    note = f"{ours.seconds / empty.seconds:.2f}× the time of an empty flow ({empty})"
    row("nothing changed, 1,000", ours, note=note)
    row("nothing changed, 1,000, `--local`", *bench.race("idle", ours=[*OURS, "--local"]))


def large(bench, size):
    bench.load(
        count := int(2_000 * size), lambda k, n: document(k, n) | {"rows": "x" * 5_000_000}, 5
    )
    ours = bench.once(OURS, "ours")
    assert bench.database.ours.estimated_document_count() == count
    row(
        f"documents of 5 MB, {count:,}",
        ours,
        note=f"largest process {ours.largest_megabytes:.0f} MB",
    )


def local(bench, size):
    def seconds(make, count):
        source, target = make(), make()
        for keys in grouper(range(count), 5_000):
            source.update([document(k, count) for k in keys])
        return CopyBuilder(source, target).run().seconds

    with tempfile.TemporaryDirectory() as folder:
        kinds = {"SQLiteStore": lambda: SQLiteStore(f"{folder}/{uuid4()}.db", "docs", key="k")}
        kinds["MemoryStore"] = lambda: MemoryStore(key="k")
        for kind, make in kinds.items():
            small, count = int(10_000 * size), int(100_000 * size)
            turns = [(seconds(make, small), seconds(make, count)) for _ in range(bench.repeats)]
            smaller, larger = map(statistics.median, zip(*turns, strict=True))
            row(
                f"`{kind}`, `run()`, {count:,}",
                f"{larger:.1f} s",
                note=f"{larger / smaller:.1f}× the time of {small:,}",
            )


STANDALONE = [build, update, group, cpu, idle, large, local, calls.paid_calls]
REPLICATED = [reruns.rerun, reruns.group_edits, reruns.flat_edits, reruns.mapreduce]
STANDALONE += [lookups.lookups_by_scan, enrich.enrich_by_scan]
REPLICATED += [lookups.lookups, lookups.one_customer_for_all, watch.watch]
REPLICATED += [enrich.enrich]
REPLICATED += [totals.totals, totals.totals_in_tiny_buckets]
REPLICATED += [watch_cost.idle_watch, watch_cost.watches_side_by_side]
STANDALONE += [rebuilds.rebuilds, small_rows.small_rows, scans]
REPLICATED += [rebuilds.replicated_rebuilds, interfaces.interfaces]
ON_REQUEST = [totals.total_of_ten_million, reruns.ten_million, watch_cost.long_watch]
WORKLOADS = {each.__name__: each for each in STANDALONE + REPLICATED + ON_REQUEST}


def server_for(workload, folder):
    if workload in STANDALONE:
        return Mongod(folder)
    # The cache that a lone server would take, and an oplog that outlasts a first build.
    cache = round(psutil.virtual_memory().total / 2**31 - 0.5, 1)
    return ReplicaSet(folder, "--wiredTigerCacheSizeGB", cache, "--oplogSize", 10_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="scale every workload, such as 0.05")
    parser.add_argument("--repeats", type=int, default=3)
    usual = [each.__name__ for each in STANDALONE + REPLICATED]
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--chart", type=Path, help="draw the comparison with maggma to this file")
    options = parser.parse_args()
    print(HEAD)
    with tempfile.TemporaryDirectory() as home, PrefectServer(home) as prefect:
        for workload in map(WORKLOADS.get, options.only):
            with tempfile.TemporaryDirectory() as folder, server_for(workload, folder) as server:
                bench = Bench(server, prefect, options.repeats)
                with bench.database.client:
                    workload(bench, options.size)
    print("\n\\* One run. The others are medians.")
    if options.chart:
        draw(compared, options.chart)


if __name__ == "__main__":
    main()
