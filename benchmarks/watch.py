"""The workloads for `watch`: how soon an edit is visible, and how many it keeps up with."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from benchmarks.bench import FOLDER
from benchmarks.table import row
from tests.support.servers import BIN, Service, wait_for

DOCUMENTS = 100_000
SECONDS = 15
STEADY_RATE = 200
RATES = (4_000, 6_000, 8_000, 10_000)
KEEPING_UP_SECONDS = 2


def watch(bench, size):
    bench.load(count := max(int(DOCUMENTS * size), 5_000))
    with watching(bench, "live.py", builders=2):
        delays = _delays(bench.database, count)
    bench.check("ours", "map")
    median, worst = statistics.median(delays), statistics.quantiles(delays, n=100)[-1]
    title = f"`watch`, edit to visible through two builders, {STEADY_RATE} edits a second"
    row(title, f"median {median:.3f} s, 99% in {worst:.2f} s")

    with watching(bench, "live.py:double", builders=1):
        for rate in RATES:
            reached, behind = _sustain(bench.database, count, rate)
            note = f"all was built {behind:.1f} s after the last edit"
            row("`watch`, a light map", f"{reached:,.0f} edits a second", note=note)
            if behind > KEEPING_UP_SECONDS:
                break
    bench.check("ours", "map")


@contextmanager
def watching(bench, file, builders, **variables):
    """Start the command, and give its `Service` once all the builders have caught up."""
    with tempfile.NamedTemporaryFile() as log:
        command = [BIN / "prefect-builders", "watch", file]
        with Service(command, log.name, bench.env | variables, FOLDER) as service:
            wait_for(lambda: service.log.read_text().count("Caught up") == builders, 300)
            yield service


def _on_time(steps, per_second):
    started = time.time()
    for step in range(steps):
        time.sleep(max(0, started + step / per_second - time.time()))
        yield step


def _delays(database, count):
    """The seconds from sending each edit until a change stream shows it in the second target."""
    edits, delays = STEADY_RATE * SECONDS, {}

    def edit():
        for step in _on_time(edits, STEADY_RATE):
            change = {"$set": {"edited": time.time()}, "$inc": {"a": 1}}
            database.source.update_one({"k": step * 7_919 % count}, change)

    deadline = time.time() + 10 * SECONDS
    with database.totals.watch(max_await_time_ms=100) as stream, ThreadPoolExecutor() as threads:
        editing = threads.submit(edit)
        while len(delays) < edits:
            assert time.time() < deadline, "some edits never became visible"
            for edited in (stream.try_next() or {}).get("fullDocument", {}).get("edits", ()):
                delays.setdefault(edited, time.time() - edited)
        editing.result()
    return list(delays.values())


def _sustain(database, count, rate):
    """Edit 20 ranges of keys a second. Gives the rate reached, and the wait until all is built."""
    started, batch, latest = time.time(), min(rate // 20, count), {}

    def keys(first):
        return {"k": {"$gte": first, "$lt": first + batch}}

    def is_built(first):
        return database.ours.count_documents(keys(first) | {"edited": latest[first]}) == batch

    for step in _on_time(20 * SECONDS, 20):
        first = step % (count // batch) * batch
        latest[first] = time.time()
        change = {"$set": {"edited": latest[first]}, "$inc": {"a": 1}}
        database.source.update_many(keys(first), change)
    ended = time.time()
    for first in sorted(latest, key=latest.get):
        wait_for(partial(is_built, first), 300)
    return 20 * SECONDS * batch / (ended - started), time.time() - ended
