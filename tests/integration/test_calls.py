"""Calls in worker processes: real hangs and crashes, and limits that the workers share."""

import asyncio
import os
import signal
import time
from itertools import accumulate

import pytest

from prefect_builders import BuildFailed, MapBuilder, RetryLater, builder_flow
from tests.support.command import command
from tests.support.servers import wait_for
from tests.support.shop import column, docs


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs(16))
    return source, sqlite("target", key="k")


def failed_keys(builder):
    return {failure.key: failure.error for failure in builder.failures()}


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def test_halving_finds_the_item_that_crashes_a_batch(pair):
    def risky(items):
        return crash() if any(item["k"] == 5 for item in items) else items

    builder = MapBuilder.from_batch_function(risky, *pair, batch_size=4, timeout=60)
    assert builder.run(chunks=1).built == 15
    [(key, error)] = failed_keys(builder).items()
    assert (key, "signal 9" in error) == (5, True)


def test_a_call_that_blocks_the_loop_is_blamed_and_not_the_older_ones(pair):
    async def risky(item):
        await asyncio.sleep(0.1 if item["k"] == 3 else 0.2)
        time.sleep(3600 * (item["k"] == 3))
        return item

    builder = MapBuilder.from_function(risky, *pair, concurrency=4, timeout=2)
    assert builder.run(limit=8).built == 7
    assert failed_keys(builder) == {3: "timed out after 2 s"}


def test_a_thread_that_hangs_is_killed(pair):
    def risky(item):
        time.sleep(3600 * (item["k"] == 2))
        return item

    builder = MapBuilder.from_function(risky, *pair, concurrency=4, timeout=2)
    assert builder.run().built == 15
    assert failed_keys(builder) == {2: "timed out after 2 s"}


def test_an_input_that_crashes_does_so_once_for_all_its_items(pair):
    def risky(item):
        return crash() if item["g"] else item

    builder = MapBuilder.from_function(risky, *pair, cache_on=["g"], timeout=60)
    report = builder.run()
    assert set(failed_keys(builder)) == set(range(1, 16, 2))
    assert (report.built, report.calls <= 3) == (8, True)


def test_crashes_of_every_call_are_not_multiplied(sqlite):
    (source := sqlite("source", key="k")).update(docs(64))
    target = sqlite("target", key="k")
    builder = MapBuilder.from_batch_function(lambda _: crash(), source, target, timeout=60)
    report = builder.run()
    assert (report.failed, report.calls < 25) == (64, True)


@pytest.mark.usefixtures("prefect")
def test_workers_share_the_concurrency_and_the_cache(mongo, calls):
    class Paid(MapBuilder):
        async def connect(self):
            super().connect()
            calls.add("connect")

        async def batch_function(self, items):
            calls.add("in")
            await asyncio.sleep(0.05)
            calls.add("out")
            return [{"times": calls.add(item["text"])} for item in items]

        async def disconnect(self):
            calls.add("disconnect")

    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update([{"k": k, "text": k % 90} for k in range(300)])
    builder = Paid(source, target, batch_size=2, concurrency=3, cache_on=["text"])
    report = builder_flow(builder, workers=2)()
    assert (report.built, report.calls, report.saved) == (300, 45, 210)
    assert set(column(target, "times").values()) == {1}
    events = [line.split()[0] for line in calls.path.read_text().splitlines()]
    assert max(accumulate({"in": 1, "out": -1}.get(event, 0) for event in events)) <= 3
    assert events.count("connect") == events.count("disconnect") > 1


@pytest.mark.usefixtures("prefect")
@pytest.mark.parametrize("options", [{}, {"concurrency": 2}])
def test_a_pause_reaches_the_other_worker(pair, calls, options):
    def busy(item):
        began = time.time()
        if item["k"] == 0 and calls.add("first") == 1:
            wait_for(lambda: calls.counts()["other"])
            raise RetryLater(2)
        if item["k"] == 8:  # in the other chunk, and in flight until the pause has begun
            calls.add("other")
            wait_for(paused_until)
            time.sleep(1.1)
        return {"at": began}

    def paused_until():
        return (usage.query_one() or {}).get("paused_until")

    usage = pair[1].sibling("_calls", "owner")
    builder = MapBuilder.from_function(
        busy, *pair, version=1, untracked=["usage", "clock"], **options
    )
    assert builder_flow(builder, workers=2, chunks=2, retries=0)().built == 16
    times, until = column(pair[1], "at"), paused_until()
    assert times[0] >= until
    assert not [k for k, at in times.items() if until - 1 < at < until]


@pytest.mark.usefixtures("prefect")
def test_an_outage_is_not_multiplied_by_chunks_and_retries(sqlite):
    def down(items):
        raise ConnectionError("down")

    (source := sqlite("source", key="k")).update(docs(4000))
    builder = MapBuilder.from_batch_function(down, source, sqlite("target", key="k"))
    with pytest.raises(BuildFailed) as caught:
        builder_flow(builder, workers=2, retry_delay=0)()
    assert caught.value.report.calls < 400


BUILDER = """
from prefect_builders import MapBuilder
from prefect_builders.stores import SQLiteStore

async def label(items):
    return items

stores = (SQLiteStore("test.db", name, key="k") for name in ("source", "target"))
__builder__ = MapBuilder.from_batch_function(label, *stores, cache_on=["g"])
"""


def test_the_command_counts_calls_and_prunes(pair, tmp_path):
    def output(name, *flags):
        return command(name, "labels.py", *flags, cwd=tmp_path).stdout

    (tmp_path / "labels.py").write_text(BUILDER)
    assert "1 call to make, 14 saved by the cache" in output("plan")
    assert "0 failed, 1 call, 14 saved by the cache" in output("run", "--local")
    pair[0].remove_docs({"g": 1})
    assert output("prune") == "label: 1 removed from the cache\n"
    assert output("prune", "--json").split() == ["{", '"label":', "0", "}"]
