"""The workloads on a replica set, where a rerun plans from change streams."""

import sys
from datetime import UTC, datetime

from benchmarks.bench import BY_HAND, EMPTY_FLOW, MAGGMA_SERIAL, OURS, SERIAL, THEN
from benchmarks.table import row
from tests.support.servers import ROOT

EDITS = 100


def rerun(bench, size):
    """Nothing changed, and then a few edits, for a map."""
    count = int(1_000_000 * size)
    edits(bench, size, "map")
    bench.once(BY_HAND, "by_hand")
    bench.copy_for_maggma()
    bench.once(SERIAL, "ours")  # passes over what the others wrote to the oplog
    ours, maggma = bench.race("idle", ours=SERIAL, maggma=MAGGMA_SERIAL)
    row(f"replica set: nothing changed, {count:,}, `run()`", ours.of_run(), maggma.of_run())
    ours, empty = bench.race("idle", ours=OURS, empty=EMPTY_FLOW)
    note = f"{ours.seconds / empty.seconds:.2f}× the time of an empty flow ({empty})"
    row(f"replica set: nothing changed, {count:,}", ours, note=note)


def group_edits(bench, size):
    edits(bench, size, "group")


def flat_edits(bench, size):
    edits(bench, size, "flat")


def edits(bench, size, job):
    small, count = 10_000, int(1_000_000 * size)
    (_, smaller), (first, larger) = (_edited(bench, each, job) for each in (small, count))
    row(f"replica set: {job}, first build, {count:,}", first)
    note = f"{larger.seconds / smaller.seconds:.2f}× the time in {small:,} ({smaller})"
    row(f"replica set: {job}, {EDITS} edits in {count:,}, `run()`", larger, note=note)


def _edited(bench, count, job):
    def edit(target):
        keys = [n * (count // EDITS) + n for n in range(EDITS)]  # each in a group of its own
        change = {"$set": {"last_updated": datetime.now(UTC)}, "$inc": {"a": 1}}
        bench.database.source.update_many({"k": {"$in": keys}}, change)

    bench.load(count)
    first = bench.once(OURS, "ours", job)
    return first, bench.race(job, edit, ours=SERIAL)[0].of_run()


def mapreduce(bench, size):
    bench.database.client.drop_database("bench")
    bench.env["MONGODB_URI"] = f"mongodb://127.0.0.1:{bench.env['BENCH_PORT']}/bench"
    bench.once([sys.executable, ROOT / "examples" / "flights.py"], "flights")
    flights, command = bench.database.flights, [sys.executable, "traffic.py"]
    flights.delete_many({"id": {"$gte": flights.estimated_document_count() * size}})
    flights.create_index(["id", "last_updated"])

    def edit(target):  # The distance also counts for the flight's origin, which is a common key.
        moved = "SFO" if flights.find_one({"id": 7})["dest"] == "LAX" else "LAX"
        change = {"dest": moved, "last_updated": datetime.now(UTC)}
        flights.update_one({"id": 7}, {"$set": change, "$inc": {"distance": 1}})

    def forget(target):
        for name in bench.database.list_collection_names(filter={"name": {"$regex": "^traffic"}}):
            bench.drop(name)

    first, again = (
        bench.race("flights", before, traffic=command)[0].of_run() for before in (forget, edit)
    )
    count = flights.estimated_document_count()
    row(f"replica set: map-reduce, first build, {count:,} flights, `run()`", first)
    note = f"{first.seconds / again.seconds:.1f}× the first build's speed"
    row("replica set: map-reduce, one edit, `run()`", again, note=note)


def ten_million(bench, size):
    def small(k, count):
        return {"k": k, "a": k % 997, "g": k % 10, "rows": [], "last_updated": THEN}

    bench.load(count := int(10_000_000 * size), small)
    first = bench.once(OURS, "ours")
    bench.check("ours", "map")
    row(f"replica set: first build, {count:,} small documents", first)
    for which in ("first", "second"):
        row(f"replica set: {which} rerun, {count:,} small documents", bench.once(OURS, "ours"))
