"""Time us, maggma and a hand-written script side by side, and print a Markdown table."""

import argparse
import statistics
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from benchmarks.bench import BY_HAND, MAGGMA, OURS, SERIAL, Bench, document
from benchmarks.chart import draw
from prefect_builders import CopyBuilder, grouper
from prefect_builders.stores import MemoryStore, SQLiteStore
from tests.support.servers import ROOT, Mongod, PrefectServer

EMPTY_FLOW = [sys.executable, "-c", "from prefect import flow; flow(lambda: None)()"]
ALL = {"ours": OURS, "maggma": MAGGMA, "by_hand": BY_HAND}
compared = []


def row(workload, ours, maggma=None, by_hand=None, note=""):
    notes = [f"{maggma.seconds / ours.seconds:.2f}× maggma's speed"] if maggma else []
    notes += [f"{ours.seconds / by_hand.seconds:.2f}× hand-written time"] if by_hand else []
    cells = [workload, ours, maggma or "", by_hand or "", "; ".join(filter(None, [*notes, note]))]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if maggma:
        compared.append((workload, ours.seconds, maggma.seconds))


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
    # What maggma would have built, without the wait.
    copy = [{"$addFields": {"state": "successful"}}, {"$out": "maggma"}]
    bench.database.by_hand.aggregate(copy)
    for field in ("k", "last_updated", "state"):
        bench.database.maggma.create_index(field)
    row(f"nothing changed, {count:,}", *bench.race("idle", **ALL))

    def edit(target):
        change = {"$set": {"last_updated": datetime.now(UTC)}, "$inc": {"a": 1}}
        bench.database.source.update_many({"k": {"$in": list(range(0, count, 100))}}, change)

    row(f"1% changed, {count:,}", *bench.race(before=edit, **ALL))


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
    bench.load(count := int(20_000 * size))
    ours, serial = bench.race("cpu", bench.drop, ours=OURS, serial=SERIAL)
    note = f"{serial.seconds / ours.seconds:.2f}× the speed of `run()` ({serial})"
    row(f"5 ms of CPU for each, {count:,}", ours, note=note)


def idle(bench, size):
    bench.load(1_000)
    bench.once(OURS, "ours")
    ours, empty = bench.race("idle", ours=OURS, empty=EMPTY_FLOW)
    note = f"{ours.seconds / empty.seconds:.2f}× the time of an empty flow ({empty})"
    row("nothing changed, 1,000", ours, note=note)


def large(bench, size):
    bench.load(count := int(2_000 * size), lambda k, n: document(k, n) | {"rows": "x" * 5_000_000})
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


def mapreduce(bench, size):
    bench.database.client.drop_database("bench")
    bench.env["MONGODB_URI"] = f"mongodb://127.0.0.1:{bench.env['BENCH_PORT']}/bench"
    example = ROOT / "examples" / "flights.py"
    bench.once([sys.executable, example], "flights")
    flights, command = bench.database.flights, [*OURS[:2], f"{example}:traffic"]
    flights.delete_many({"id": {"$gte": flights.estimated_document_count() * size}})
    flights.create_index(["id", "last_updated"])

    def edit(target):
        moved = "SFO" if flights.find_one({"id": 7})["dest"] == "LAX" else "LAX"
        flights.update_one({"id": 7}, {"$set": {"dest": moved, "last_updated": datetime.now(UTC)}})

    def forget(target):
        for name in bench.database.list_collection_names(filter={"name": {"$regex": "^traffic"}}):
            bench.drop(name)

    (first,), (again,) = (bench.race("flights", before, ours=command) for before in (forget, edit))
    row(f"map-reduce, first build, {flights.estimated_document_count():,} flights", first)
    row(
        "map-reduce, one edit",
        again,
        note=f"{first.seconds / again.seconds:.1f}× the first build's speed",
    )


WORKLOADS = {f.__name__: f for f in (build, update, group, cpu, idle, large, local, mapreduce)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="scale every workload, such as 0.05")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", type=Path, help="draw the comparison with maggma to this file")
    options = parser.parse_args()
    print("| workload | prefect-builders | maggma | hand-written | ratio |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        Mongod(f"{folder}/mongod") as mongod,
        PrefectServer(f"{folder}/prefect") as prefect,
    ):
        bench = Bench(mongod, prefect, options.repeats)
        for name in options.only:
            WORKLOADS[name](bench, options.size)
    print("\n\\* One run. The others are medians.")
    if options.chart:
        draw(compared, options.chart)


if __name__ == "__main__":
    main()
