"""What a watch costs: when it is idle, over many rounds, and beside other writers of its target."""

import time
from contextlib import ExitStack, suppress

import psutil

from benchmarks.bench import document
from benchmarks.table import row
from benchmarks.watch import watching
from tests.support.servers import wait_for

SETTLE_SECONDS = 15
IDLE_SECONDS = 60
UNRELATED_WRITES = 13_000
ROUNDS = 100_000


def _status(bench):
    return bench.database.client.admin.command("serverStatus")


def _requests(status):
    return status["network"]["numRequests"]


def _entries_read(status):
    """The documents, oplog entries and index entries that the server has looked at."""
    executor = status["metrics"]["queryExecutor"]
    return executor["scanned"] + executor["scannedObjects"]


def _megabytes(service):
    """The resident memory of the watch's own process, and then that of each of its workers."""
    process = psutil.Process(service.process.pid)
    sizes = []
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            sizes.append(each.memory_info().rss / 1e6)
    return sizes


def idle_watch(bench, size, counts=(20, 100)):
    """Connections and memory are the most that was seen in any second of the idle minute."""
    for builders in counts:
        bench.database.client.drop_database("bench")
        for n in range(builders):
            bench.database[f"source{n}"].insert_many(document(k, 10) for k in range(10))
        others = _status(bench)["connections"]["current"]
        with watching(bench, "many.py", builders, BENCH_BUILDERS=str(builders)) as service:
            time.sleep(SETTLE_SECONDS)
            first = last = _status(bench)
            began = time.monotonic()
            connections = megabytes = 0
            for _ in range(IDLE_SECONDS):
                time.sleep(1)
                last = _status(bench)
                connections = max(connections, last["connections"]["current"] - others)
                megabytes = max(megabytes, sum(_megabytes(service)))
            requests = _requests(last) - _requests(first) - IDLE_SECONDS  # less our own
            rate = requests / (time.monotonic() - began)
            threads = psutil.Process(service.process.pid).num_threads()
            row(
                f"`watch`, {builders} idle builders",
                f"{connections} connections, {rate:.0f} requests a second, {megabytes:,.0f} MB",
                note=f"{threads} threads",
            )
            _unrelated_writes(bench, builders)


def _unrelated_writes(bench, builders):
    """Write to another collection, and then wait until every builder has had a round."""
    before = _entries_read(_status(bench))
    for _ in range(UNRELATED_WRITES):
        bench.database.unrelated.insert_one({})
    for n in range(builders):
        bench.database[f"source{n}"].update_one({"k": 0}, {"$set": {"a": -1}})
    for n in range(builders):
        wait_for(lambda n=n: bench.database[f"target{n}"].find_one({"k": 0})["a"] == -2, 300)
    read = _entries_read(_status(bench)) - before
    title = f"`watch`, {builders} builders, {UNRELATED_WRITES:,} unrelated writes"
    row(title, f"{read:,} entries read")


def long_watch(bench, size):
    """Each round builds one edit, whose item looks up a document of 1 MB."""
    rounds = max(int(ROUNDS * size), 100)
    bench.load(10, lambda k, count: {"k": k, "a": 0, "g": 0})
    bench.database.prices.insert_one({"g": 0, "list": "x" * 1_000_000})
    samples = []
    with watching(bench, "priced.py", 1) as service, bench.database.priced.watch() as built:
        for number in range(1, rounds + 1):
            bench.database.source.update_one({"k": number % 10}, {"$set": {"a": number}})
            built.next()
            if number % (rounds // 5) == 0:
                own, *workers = _megabytes(service)
                samples.append(f"{own:.0f} + {max(workers):.0f}")
    note = "after each fifth of them: the watch, and its largest worker"
    row(f"`watch`, {rounds:,} rounds", f"{', '.join(samples)} MB", note=note)


def watches_side_by_side(bench, size):
    """The entries that the server reads for 40 edits, with a pause after each."""
    count = max(int(30_000 * size), 1_000)
    cases = {
        "one watch": ["live.py:double"],
        "two watches": ["live.py:double", "live.py:double"],
        "a shared target": ["halves.py:even", "halves.py:odd"],
    }
    for case, files in cases.items():
        bench.load(count)
        with ExitStack() as watches:
            for file in files:
                watches.enter_context(watching(bench, file, builders=1))
            for first in (0, 2):  # so that each watch has passed over the other's first build
                _edit(bench, range(first, first + 2))
            before = _entries_read(_status(bench))
            _edit(bench, range(4, 44))
            read = _entries_read(_status(bench)) - before
        bench.check("ours", "map")
        row(f"`watch`, 40 edits in {count:,}, {case}", f"{read:,} entries read")


def _edit(bench, keys):
    for k in keys:
        bench.database.source.update_one({"k": k}, {"$set": {"a": -1}})
        time.sleep(0.3)
    last_two = {"k": {"$in": list(keys[-2:])}, "a": -2}  # one for each half
    wait_for(lambda: bench.database.ours.count_documents(last_two) == 2)
