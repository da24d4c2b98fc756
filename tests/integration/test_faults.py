"""Real hangs, crashes and failed writes. Nothing here is timed: a hang left alone never ends."""

import ctypes
import hashlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from bson import ObjectId

from prefect_builders import BuildFailed, MapBuilder, builder_flow, grouper
from prefect_builders.incremental import ledger
from prefect_builders.stores import MemoryStore, MongoStore
from tests.support.runs import task_runs
from tests.support.servers import Mongod, wait_for
from tests.support.shop import THEN, ChunkedDouble, Double, Multiply, column, docs

pytestmark = pytest.mark.usefixtures("prefect")


def spin():
    while True:
        pass


FAULTS = {
    1: (lambda: time.sleep(3600), "timed out after 0.5 s"),
    3: (spin, "timed out after 0.5 s"),
    5: (lambda: hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1), "timed out after 0.5 s"),
    6: (lambda: ctypes.string_at(0), "Segmentation fault"),
    7: (lambda: os.kill(os.getpid(), signal.SIGKILL), "lack of memory"),
    8: (lambda: os._exit(3), "exited with status 3"),
    9: (lambda: 1 / 0, "ZeroDivisionError"),
}


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs(12))
    return source, sqlite("target", key="k")


def failing(builder, **options):
    """Run a flow that must fail, and return its state and report."""
    answers = {name: options.pop(name) for name in ["retry_failed"] if name in options}
    state = builder_flow(builder, retry_delay=0, **options)(**answers, return_state=True)
    assert state.is_failed()
    with pytest.raises(BuildFailed) as caught:
        state.result()
    return state, caught.value.report


def test_each_kind_of_bad_item_costs_one_item(pair, calls):
    def risky(doc):
        calls.add(doc["k"])
        if doc["k"] in FAULTS:
            FAULTS[doc["k"]][0]()
        return {"a": doc["a"]}

    state, report = failing(MapBuilder.from_function(risky, *pair, timeout=0.5), retries=0)
    assert (report.built, report.failed, report.failed_chunks) == (5, 7, 0)
    assert "5 built, 0 unchanged, 7 failed" in state.message
    errors = column(pair[1], "error")
    assert [k for k, (_, reason) in FAULTS.items() if reason not in errors[k]] == []
    assert not any(map(psutil.pid_exists, calls.pids()))


def test_a_timeout_works_without_prefect_and_from_a_thread():
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update(docs(3))
    builder = MapBuilder.from_function(lambda d: spin() if d["k"] == 1 else d, source, target)
    builder.timeout = 0.3
    with ThreadPoolExecutor() as threads:
        report = threads.submit(builder.run).result()
    assert (report.built, column(target, "state")[1]) == (2, "failed")


def test_a_retry_does_only_what_is_left(pair, calls, prefect):
    def flaky(doc):
        attempt = calls.add(doc["k"])
        if (doc["k"] == 4 and attempt == 1) or doc["k"] == 5:
            raise ConnectionError("not now")
        return {"blob": "x" * 17_000_000} if doc["k"] == 6 else {}

    state, report = failing(MapBuilder.from_function(flaky, *pair), chunks=1)
    assert calls.counts() == {str(k): {4: 2, 5: 3}.get(k, 1) for k in range(12)}
    assert (report.built, sorted(f.key for f in report.failures)) == (10, [5, 6])
    assert task_runs(prefect, state, 4)["process_item 1/1"]["run_count"] == 3


def test_max_failures_and_earlier_failures(pair):
    pair[0].update({"k": 0, "a": None})
    flow = builder_flow(Multiply(*pair), retries=0, max_failures=1)
    assert (flow().failed, flow().failed, flow(retry_failed=False).failed_earlier) == (1, 1, 1)


def test_a_chunk_timeout_keeps_what_was_written_and_then_finishes(pair, calls):
    def hangs_once(doc):
        if calls.add(doc["k"]) == 1 and doc["k"] == 6:
            FAULTS[5][0]()
        return {}

    builder = MapBuilder.from_function(hangs_once, *pair)
    assert builder_flow(builder, chunks=1, chunk_timeout=6, retry_delay=0)().built == 12
    assert calls.counts() == {str(k): 2 if k == 6 else 1 for k in range(12)}


def test_a_broken_builder_stops_early(pair):
    pair[0].update(docs(500))
    Multiply(*pair).run()
    state, report = failing(Multiply(*pair, multiplier=None), workers=2)
    assert "stopped early" in state.message
    assert (report.failed, pair[1].count({"state": "failed"})) == (24, 0)


class Hooked(Multiply):
    def update_targets(self, items):
        self.hook("write", items)
        super().update_targets(items)

    def unary_function(self, item):
        self.hook("process", item["k"])
        return {"a": item["a"] * 2}


@pytest.mark.parametrize("kind", [Double, ChunkedDouble, Hooked])
def test_a_failed_write_is_retried_without_computing_again(pair, calls, prefect, kind):
    def hook(step, value):
        if step == "process":
            calls.add(value)
        elif step == "write" and calls.add("write") in (1, 4):
            value.pop()["a"] = "spoilt"
            raise ConnectionError("lost")

    builder = kind(*pair, chunk_size=5)
    builder.hook = hook
    state = builder_flow(builder, chunks=1, retry_delay=0)(return_state=True)
    assert state.result().built == 12
    assert calls.counts() == {"write": 5, **{str(k): 1 for k in range(12)}}
    assert column(pair[1], "a") == {k: 2 * k + 2 for k in range(12)}


@pytest.mark.parametrize("kind", [Double, ChunkedDouble])
@pytest.mark.parametrize("fault", [5, 6, 9])
def test_a_hand_written_builders_bad_item_costs_its_chunk(pair, calls, kind, fault):
    def hook(step, value):
        if step == "finalize":
            calls.add(step)
        elif value == 5:
            FAULTS[fault][0]()

    _, report = failing(kind(*pair, hook=hook, chunk_size=4, timeout=0.5), chunks=3, retries=0)
    assert (report.built, report.failed, report.failed_chunks) == (8, 1, 1)
    assert FAULTS[fault][1] in report.errors[0]
    assert "while processing the item with k 5" in report.errors[0]
    assert not calls.counts()


@pytest.mark.parametrize("kind", [Double, ChunkedDouble])
def test_writes_that_are_not_idempotent_are_never_repeated(pair, calls, kind):
    def hook(step, value):
        if step == "process" and calls.add(value) == 1 and value == 0:
            raise ConnectionError("before any write, so worth a retry")
        if step == "write" and calls.add(f"write {value[0]['k']}") and value[0]["k"] == 4:
            raise ConnectionError("perhaps written")

    builder = kind(*pair, hook=hook, chunk_size=4)
    builder.idempotent = False
    assert failing(builder, chunks=3)[1].built == 8
    _, report = failing(builder, chunks=3, retry_failed=True)
    assert "not idempotent" in report.errors[0]
    assert [calls.counts()[f"write {k}"] for k in (0, 4, 8)] == [1, 1, 1]


def test_an_oversized_document_is_not_retried(pair, calls):
    def hook(step, value):
        if step == "write":
            calls.add(step)
            value[0]["blob"] = "x" * 17_000_000

    assert "16 MB" in failing(Double(*pair, hook=hook))[1].errors[0]
    assert calls.counts() == {"write": 1}


class Shuffled(Double):
    padding = ""

    def get_items(self):
        assert (len(self.padding), type(self.query["last_updated"])) == (6_000_000, datetime)
        return super().get_items()

    def prechunk(self, number_splits):
        ids = self.source.distinct("_id")
        assert isinstance(ids[0], ObjectId)
        for some in grouper(random.sample(ids, len(ids)), 4):
            yield {
                "query": {"_id": {"$in": some}, "last_updated": THEN},
                "padding": "x" * 6_000_000,
            }


@pytest.mark.parametrize("kind", [Double, Shuffled])
@pytest.mark.parametrize("by", ["retry_failed", "prefect"])
def test_retrying_a_run_does_only_its_failed_chunk(mongo, calls, kind, by):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs(12))

    def hook(step, value):
        if step == "write":
            if any(doc["k"] == 5 for doc in value) and calls.add("tried") == 1:
                raise ConnectionError("lost")
            calls.add("written")
        elif step == "finalize":
            calls.add(step)

    builder = kind(source, target, hook=hook, chunk_size=4)
    flow = builder_flow(builder, retries=0)
    if by == "prefect":
        report = flow.with_options(retries=1)()
    else:
        failing(builder, retries=0)
        report = flow(retry_failed=True)
    assert (report.built, target.count()) == (4, 12)
    assert calls.counts() == {"tried": 2, "written": 3, "finalize": 1}
    left = mongo("target._runs", key="entry").distinct("entry")
    assert len([entry for entry in left if not entry.endswith("/value/note")]) == 1


def test_old_ledger_entries_are_pruned():
    store = MemoryStore(key=ledger.KEY)
    long_ago = datetime.now(UTC) - timedelta(days=31)
    store.update(
        {"entry": "gone/1", "run": "gone/1", "builder": "gone", "format": 1, "at": long_ago}
    )
    for run in range(30):
        book = ledger.Ledger(store, "builder", str(run))
        book.open(resume_last=False)
        book.mark("chunk/1", "done")
    assert store.count() == 2 * ledger.KEEP_RUNS
    assert store.count({"builder": "gone"}) == 0


def test_a_database_restart_costs_nothing(needs_mongod, tmp_path, calls):
    with Mongod(tmp_path) as server, ThreadPoolExecutor() as threads:
        source, target = (MongoStore("db", n, server.host, server.port, key="k") for n in "st")
        source.update(docs(40))

        def waits(doc):
            calls.add(doc["k"])
            wait_for(lambda: doc["k"] != 25 or calls.counts()["down"])
            return {}

        def restart():
            wait_for(lambda: calls.counts()["25"] and target.count() >= 20)
            target._collection.database.client.admin.command("fsync")
            server.stop(signal.SIGKILL)
            calls.add("down")
            wait_for(lambda: calls.counts()["29"])
            server.start()

        restarted = threads.submit(restart)
        builder = MapBuilder.from_function(waits, source, target, chunk_size=10)
        assert builder_flow(builder, chunks=1, retries=5)().built == 40
        restarted.result()
        with target:
            assert (target.count(), max(calls.counts().values())) == (40, 1)


def test_two_runs_at_once_duplicate_nothing(mongo, calls):
    pairs = [(mongo("source", key="k"), mongo("target", key="k")) for _ in range(3)]
    pairs[0][0].update(docs(3000))

    class Meeting(Multiply):
        def unary_function(self, item):
            if item["k"] == 0:
                calls.add("here")
                wait_for(lambda: calls.counts()["here"] >= 2)
            return super().unary_function(item)

    with ThreadPoolExecutor() as threads:
        earlier = threads.submit(Meeting(*pairs[0], multiplier=2).run)
        wait_for(lambda: calls.counts()["here"])
        later = threads.submit(Meeting(*pairs[1], multiplier=3).run)
    assert (earlier.result().ok, later.result().ok) == (False, True)  # the later code stands
    assert pairs[2][1].count() == 3000
    Meeting(*pairs[2], multiplier=3).run()
    assert column(pairs[2][1], "a") == {k: 3 * k + 3 for k in range(3000)}
