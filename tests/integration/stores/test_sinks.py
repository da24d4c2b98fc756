"""The mechanism behind every sink: intents, overlaps, a lost state, refusals and outages."""

import os
import random
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime

import pytest

from prefect_builders import CopyBuilder, GroupBuilder, MapBuilder, limits
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.inspection.status import status_now
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.template import sinks
from prefect_builders.engine.template.policy import RunPolicy
from prefect_builders.errors import ConfigurationError, InvalidDocument, StoreUnavailable
from prefect_builders.incremental.records import Records
from prefect_builders.stores import MemoryStore, Sink, SQLiteStore, as_store
from prefect_builders.stores.adapters import intents
from prefect_builders.testing import SinkContract


class Service:
    """A dict that is written through two functions. `hook` is called before and after each."""

    def __init__(self):
        self.rows = {}
        self.readings = 0
        self.hook = lambda moment: None

    def upsert(self, documents):
        self.hook("before")
        if any(document.get("n") == "bad" for document in documents):
            raise InvalidDocument("one of them is bad")
        self.rows |= {document["k"]: document for document in documents}
        self.hook("after")

    def delete(self, keys):
        self.hook("before")
        for key in keys:
            self.rows.pop(key, None)
        self.hook("after")

    def read(self):
        self.readings += 1
        return list(self.rows.values())

    def new_sink(self, state=None, readable=False):
        read = self.read if readable else None
        return Sink(self.upsert, self.delete, key="k", state=state or MemoryStore(), read=read)

    def sink(self, state=None, readable=False):
        """Return a sink that needs no --take-over for its first run."""
        sink = self.new_sink(state, readable)
        if not readable:
            as_store(sink).claim(take_over=True)
        return sink


@pytest.fixture
def service():
    return Service()


def numbers(count):
    source = MemoryStore(key="k")
    source.update({"k": k, "n": k} for k in range(count))
    return source


def copies(source):
    return {document["k"]: document for document in source.query(properties={"_id": 0})}


def end_a_round(builder):
    policy = RunPolicy(is_followed_by_another=True)
    with Records(define(builder)) as records:
        sinks.SinkEnding(records, Options(), policy).settle(is_whole=True)


class TestContract(SinkContract):
    @pytest.fixture(params=[False, True])
    def sink(self, service, request):
        self.service = service
        return service.new_sink(readable=request.param)

    def read(self, sink):
        return self.service.rows.values()


def test_a_row_has_exactly_the_key_and_the_functions_fields(service):
    source = MemoryStore(key="id")
    source.update({"id": n, "last_updated": datetime(2024, 1, 1)} for n in range(2))

    def fields(item):
        return {"state": "successful", "last_updated": item["last_updated"]} if item["id"] else {}

    builder = MapBuilder.from_function(fields, source, service.sink(readable=True))
    builder.run()
    own = {"k": 1, "state": "successful", "last_updated": datetime(2024, 1, 1)}
    assert service.rows == {0: {"k": 0}, 1: own}
    assert verify(builder).differing == 0


def test_a_group_whose_members_have_moved_goes_even_if_orphans_are_kept(service):
    source = MemoryStore(key="id")
    source.update({"id": 1, "k": "old"})
    sink = service.sink()
    builder = GroupBuilder.from_function(lambda _: {}, source, sink, ["k"], delete_orphans=False)
    builder.run()
    source.update({"id": 1, "k": "new"})
    builder.run()
    assert service.rows == {"new": {"k": "new"}}


def test_a_batch_that_is_refused_as_a_whole_is_halved(service, monkeypatch):
    monkeypatch.setattr(limits, "KEY_LIST_LENGTH", 7)
    source = numbers(20)
    source.update([{"k": 3, "n": "bad"}, {"k": 17, "n": "bad"}])
    report = CopyBuilder(source, service.sink()).run()
    assert {failure.key for failure in report.failures} == {3, 17}
    assert set(service.rows) == set(range(20)) - {3, 17}


def test_outages_are_retried_for_puts_and_for_deletions(service):
    source = numbers(5)
    builder = CopyBuilder(source, service.sink())
    builder.run()
    source.delete([0])
    source.update({"k": 1, "n": 10})
    fails = iter([True, False, False, True])

    def flaky(moment):
        if next(fails, False):
            raise ConnectionError("down")

    service.hook = flaky
    assert run_locally(builder, Options(retry_delay=0), Setting(in_process=True)).ok
    assert service.rows == copies(source)
    assert next(fails, "used up") == "used up"


def test_status_knows_of_a_write_that_was_cut_short(service):
    source = numbers(3)
    builder = CopyBuilder(source, service.sink())
    builder.run()
    source.update({"k": 9})

    def lost_reply(moment):
        if moment == "after":
            raise StoreUnavailable("no reply")

    service.hook = lost_reply
    with pytest.raises(StoreUnavailable):
        builder.run()
    source.delete([9])
    service.hook = lambda moment: pytest.fail("a command that looks has written")
    assert status_now(builder).stale == 1
    builder.plan()
    verify(builder)
    service.hook = lambda moment: None
    assert builder.run().ok
    assert (service.rows, status_now(builder).fresh) == (copies(source), True)


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_write_may_land_however_late_before_its_writer_is_killed(
    service, monkeypatch, caplog, is_elsewhere
):
    source = numbers(2)
    sink = service.sink()
    builder = CopyBuilder(source, sink)
    builder.run()
    with monkeypatch.context() as patch:
        patch.setattr(intents, "utc_now", lambda: datetime(2020, 1, 1))
        if is_elsewhere:
            patch.setattr(intents, "_this_machine", lambda: "another")
        slow_writer = intents.Intents(sink.state).writing([1, 9])
        slow_writer.__enter__()  # It never gets to leave the block.
    assert status_now(builder).stale == 2
    source.update({"k": 1, "n": "newer"})
    assert builder.run().ok
    service.upsert([{"k": 1, "n": "older"}, {"k": 9}])
    assert builder.run().ok
    assert (service.rows, status_now(builder).fresh) == (copies(source), True)
    assert "since 2020-01-01 00:00:00 UTC), so each run sends its rows again" in caplog.text
    left = as_store(sink).mirror.intents
    assert left.store.count() == 2  # They do not pile up.
    assert builder.run(take_over=True).ok
    assert left.unmended() == []


def leave_unanswered(service, builder):
    """Run while the service gives no answer, and so may still apply the request later."""

    def time_out(moment):
        raise StoreUnavailable("timed out")

    service.hook = time_out
    with pytest.raises(StoreUnavailable):
        builder.run()
    service.hook = lambda moment: None


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_request_that_arrives_after_its_rows_were_mended_is_undone(
    service, monkeypatch, is_deleted
):
    source = numbers(3)
    builder = CopyBuilder(source, service.sink())
    builder.run()
    late = [{"k": 1, "n": "older"}]
    source.update(late)
    leave_unanswered(service, builder)
    if is_deleted:
        source.delete([1])
    else:
        source.update({"k": 1, "n": "newer"})
    assert builder.run().ok
    assert status_now(builder).fresh

    service.upsert(late)
    assert builder.run().ok
    assert service.rows == copies(source)

    service.upsert(late)
    afterwards = intents.utc_now() + intents.LATEST_ARRIVAL
    monkeypatch.setattr(intents, "utc_now", lambda: afterwards)
    assert builder.run().ok
    assert service.rows == copies(source)
    assert as_store(builder.target).mirror.intents.store.count() == 0


def test_the_rounds_of_a_watch_undo_late_writes_now_and_then(service, monkeypatch):
    monkeypatch.setattr(sinks, "CHORE_SHARE", 1e-12)
    source = numbers(1)
    builder = CopyBuilder(source, service.sink())
    leave_unanswered(service, builder)
    builder.run()

    service.upsert([{"k": 0, "n": "older"}])
    end_a_round(builder)
    assert service.rows[0]["n"] == "older"
    as_store(builder.target).next_undo = 0
    end_a_round(builder)
    assert service.rows == copies(source)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_killed_writer_is_seen_to_be_gone_before_its_parent_has_noticed(service, monkeypatch):
    builder = CopyBuilder(numbers(2), service.sink())
    left = as_store(builder.target).mirror.intents
    with subprocess.Popen(["sleep", "60"]) as process:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: process.pid)
            writer = left.writing([9])
            writer.__enter__()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert builder.run().ok
    assert left.unmended() == []


def test_an_intent_that_a_living_process_could_not_end_is_ended_later(service, monkeypatch):
    builder = CopyBuilder(numbers(2), service.sink())
    left = as_store(builder.target).mirror.intents

    def outage(intent):
        raise StoreUnavailable("the state is down")

    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(left, "_end", outage)
        with left.writing([9]):
            service.upsert([{"k": 9}])
            raise ZeroDivisionError
    assert left.store.count() == 1
    assert builder.run().ok
    assert (set(service.rows), left.unmended()) == ({0, 1}, [])


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_overlapping_writers_leaves_the_sink_equal_to_its_state(service, seed):
    """Threads take turns at random, before and after each write to the sink."""
    chance = random.Random(seed)
    store = as_store(service.sink())
    turns = {}
    has_paused = threading.Semaphore(0)

    def pause(moment):
        has_paused.release()
        turns[threading.current_thread()].acquire()

    def writer(number):
        pause("start")
        for _ in range(4):
            key = chance.randrange(2)
            if chance.random() < 0.3:
                store.delete([key])
            else:
                store.update({"k": key, "n": chance.random()})
        with suppress(StoreUnavailable):
            store.mirror.settle_intents()
        del turns[threading.current_thread()]
        has_paused.release()

    service.hook = pause
    for number in range(3):
        thread = threading.Thread(target=writer, args=[number], daemon=True)
        turns[thread] = threading.Semaphore(0)
        thread.start()
        has_paused.acquire()
    while turns:
        chance.choice(list(turns.values())).release()
        assert has_paused.acquire(timeout=60)
    assert service.rows == copies(store)


def test_a_lost_state_is_refused_and_taking_over_removes_old_rows(service):
    source = numbers(300)
    CopyBuilder(source, service.sink(readable=True)).run()
    source.delete(list(range(200)))
    builder = CopyBuilder(source, service.sink(readable=True))
    with pytest.raises(ConfigurationError, match="--take-over"):
        builder.run(full=True)
    assert "max_delete" in builder.run(take_over=True).errors[0]
    assert "200 rows that no build gave" in builder.run().errors[0]
    assert len(service.rows) == 300
    report = builder.run(take_over=True, allow_deletes=True)
    assert (report.ok, report.deleted, service.rows) == (True, 200, copies(source))


def test_an_emptied_sink_is_filled_from_the_state_without_computing(service, monkeypatch):
    source = numbers(20)
    builder = CopyBuilder(source, service.sink(readable=True))
    builder.run()
    service.rows.clear()
    monkeypatch.setattr(limits, "KEYS_PER_PAGE", 7)
    monkeypatch.setattr(limits, "BATCH_BYTES", 50)
    assert builder.run().built == 0
    assert service.rows == copies(source)


def test_an_unreadable_sink_without_a_state_must_be_declared_empty(service, tmp_path):
    source = numbers(2)

    def run(**options):
        sink = service.new_sink(SQLiteStore(tmp_path / "state.db", "s"))
        return CopyBuilder(source, sink).run(**options)

    with pytest.raises(ConfigurationError, match=r"new and empty, say so .* --take-over"):
        run()
    assert service.rows == {}
    assert run(take_over=True).ok
    assert run().ok
    (tmp_path / "state.db").unlink()
    source.delete([0])
    with pytest.raises(ConfigurationError, match="If the state was lost, empty the sink first"):
        run()


def test_the_rounds_of_a_watch_count_the_rows_only_now_and_then(service, monkeypatch):
    monkeypatch.setattr(sinks, "CHORE_SHARE", 1e-12)
    builder = CopyBuilder(numbers(3), service.sink(readable=True))
    builder.run()
    service.rows.clear()
    service.readings = 0
    end_a_round(builder)
    assert service.readings == 0
    as_store(builder.target).next_count = 0
    end_a_round(builder)
    assert set(service.rows) == {0, 1, 2}


def test_a_state_may_be_moved(service, tmp_path):
    source = numbers(2)
    CopyBuilder(source, service.sink(SQLiteStore(tmp_path / "a.db", "s"))).run()
    (tmp_path / "a.db").rename(tmp_path / "b.db")
    report = CopyBuilder(source, service.new_sink(SQLiteStore(tmp_path / "b.db", "s"))).run()
    assert (report.ok, report.built) == (True, 0)


def test_a_function_that_only_promises_to_write_is_refused():
    async def upsert(documents):
        pass

    with pytest.raises(ConfigurationError, match="has not written yet"):
        CopyBuilder(numbers(1), Sink(upsert, print, key="k", state=MemoryStore(), read=list)).run()
