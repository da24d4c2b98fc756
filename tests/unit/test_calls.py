"""Batches, async functions, limits and RetryLater, in one process."""

import asyncio
import threading
import time
from email.utils import formatdate

import pytest

from prefect_builders import (
    ConfigurationError,
    FlatMapBuilder,
    GroupBuilder,
    MapBuilder,
    RetryLater,
)
from prefect_builders.calls import waits
from prefect_builders.calls.limits import Limits
from prefect_builders.calls.usage import SharedUsage
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import Multiply, column, docs


def stores(count):
    source = MemoryStore(key="k")
    source.update(docs(count))
    return source, MemoryStore(key="k")


def double(item):
    return {"b": 2 * item["a"]}


async def double_async(item):
    return double(item)


def double_all(items):
    return map(double, items)


async def double_all_async(items):
    for item in items:
        yield double(item)


def doubled(count):
    return {k: 2 * (k + 1) for k in range(count)}


@pytest.mark.parametrize("options", [{}, {"concurrency": 3}, {"cache_on": ["a"]}])
@pytest.mark.parametrize(
    ("make", "function"),
    [
        (MapBuilder.from_function, double),
        (MapBuilder.from_function, double_async),
        (MapBuilder.from_function, lambda item: double_async(item)),
        (MapBuilder.from_batch_function, double_all),
        (MapBuilder.from_batch_function, double_all_async),
    ],
)
def test_every_kind_of_function_gives_the_same(make, function, options):
    builder = make(function, *stores(7), **options)
    assert builder.process_item(docs()[2])["b"] == 6
    assert builder.run().built == 7
    assert column(builder.target, "b") == doubled(7)


def test_batches_are_full_and_as_many_as_planned():
    class Sizes(MapBuilder):
        def batch_function(self, items):
            return [{"size": len(items)}] * len(items)

    builder = Sizes(*stores(250), batch_size=40)
    assert builder.plan().calls == builder.run().calls == 7
    assert sorted(column(builder.target, "size").values()) == [10] * 10 + [40] * 240


def test_a_flat_map_takes_batches():
    def copies(items):
        return [iter([{"of": item["k"]}] * item["k"]) for item in items]

    builder = FlatMapBuilder.from_batch_function(copies, *stores(4))
    assert builder.run().calls == 1
    assert sorted(column(builder.target, "of").values()) == [1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("bad", [{0}, {3, 250}, set(range(150)), set(range(0, 400, 9))], ids=len)
def test_bad_items_cost_only_themselves(bad):
    def fussy(items):
        keys = [item.pop("k") for item in items]  # the halves must get the items as they were
        if bad.intersection(keys):
            raise ValueError("bad")
        return double_all(items)

    builder = MapBuilder.from_batch_function(fussy, *stores(400), batch_size=40)
    report = builder.run(chunks=1, max_failures=400)
    assert {failure.key for failure in builder.failures()} == bad
    assert report.built == 400 - len(bad)
    assert len(bad) > 1 or report.calls <= 10 + 2 * 6


def test_an_exception_in_place_of_a_result_fails_that_item():
    def each(items):
        return [KeyError("no") if item["k"] == 1 else double(item) for item in items]

    report = MapBuilder.from_batch_function(each, *stores(5)).run()
    assert (report.built, report.calls, report.failures[0].error) == (4, 1, "KeyError: 'no'")


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda items: items[1:], "given 1, and returned 0"), (lambda items: {}, "returned a dict")],
)
def test_a_batch_needs_a_result_for_each_item(function, error):
    report = MapBuilder.from_batch_function(function, *stores(3)).run()
    assert [error in failure.error for failure in report.failures] == [True] * 3


def test_an_outage_is_not_multiplied_by_halving():
    def down(items):
        raise ConnectionError("down")

    builder = MapBuilder.from_batch_function(down, *stores(1500), batch_size=50, concurrency=2)
    report = builder.run()
    assert "stopped early" in report.errors[0]
    assert report.calls < 100
    report = builder.run(max_failures=1500)
    assert report.failed == 1500
    assert report.calls < 30 + 100


def test_concurrency_is_reached_and_kept_to():
    together, flying, seen = threading.Barrier(4, timeout=60), set(), []

    def meet(item):
        flying.add(item["k"])
        seen.append(len(flying))
        together.wait()
        flying.remove(item["k"])
        return {}

    assert MapBuilder.from_function(meet, *stores(12), concurrency=4).run().built == 12
    assert max(seen) == 4


def test_a_client_is_opened_used_and_closed_on_one_loop():
    class Client(GroupBuilder):
        def connect(self):
            super().connect()
            self.loop = asyncio.get_running_loop()

        async def unary_function(self, items):
            return {"same": self.loop is asyncio.get_running_loop()}

        async def disconnect(self):
            self.target.update({"k": "closed", "same": self.loop is asyncio.get_running_loop()})

    async def in_a_notebook():
        return builder.run()

    builder = Client(*stores(4), ["g"], concurrency=2)
    assert asyncio.run(in_a_notebook()).built == 2
    assert list(column(builder.target, "same").values()) == [True] * 3
    assert not hasattr(builder, "loop")


def test_an_overridden_process_item_surrounds_each_call():
    class Around(MapBuilder):
        async def unary_function(self, item):
            if item["k"] == 1:
                raise SystemExit("no")
            return double(item)

        def process_item(self, item):
            return super().process_item(item | {"a": 10})

    builder = Around(*stores(3), concurrency=2)
    assert builder.run().failed == 1
    assert column(builder.target, "b") == {0: 20, 1: None, 2: 20}


def test_the_rate_counts_repeated_calls_too():
    def fussy(items):
        return double_all(items) if len(items) == 1 else None

    builder = MapBuilder.from_batch_function(fussy, *stores(8), rate_limit=100, concurrency=8)
    report = builder.run()
    assert report.built == 8
    assert report.calls >= 11
    assert report.seconds > (report.calls - 1) / 100


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}])
def test_retry_later_repeats_the_call_and_uses_no_attempt(options):
    refusals = [RetryLater(0.03)] * 3

    def busy(item):
        if (key := item.pop("k")) == 2 and refusals:
            raise refusals.pop()
        return {"b": key}

    builder = MapBuilder.from_function(busy, *stores(4), untracked=["refusals"], **options)
    report = builder.run()
    assert column(builder.target, "b") == {k: k for k in range(4)}
    assert report.seconds > 0.09


def test_a_reducer_may_retry_later():
    refusals = [RetryLater(0)]

    def total(key, values):
        if refusals:
            raise refusals.pop()
        return {"total": sum(values)}

    source, target = stores(4)
    MapReduceBuilder(source, target, [lambda doc: [(doc["g"], doc["a"])]], total).run()
    assert column(target, "total") == {0: 4, 1: 6}


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}])
@pytest.mark.parametrize("seconds", [0, 3600])
def test_retry_later_has_a_bound(options, seconds, monkeypatch):
    monkeypatch.setattr(waits, "FIRST_FLOOR_SECONDS", 0)

    def never(item):
        raise RetryLater(seconds)

    report = MapBuilder.from_function(never, *stores(9), **options).run(chunks=1)
    assert (report.ok, report.failed, report.unfinished) == (False, 3, 6)
    assert "at most 100 times, and 600 seconds" in report.failures[0].error
    assert "keeps raising RetryLater" in report.errors[0]


def test_retry_later_takes_a_header():
    assert [RetryLater(given).seconds for given in (None, "7", -1)] == [1, 7, 0]
    assert 3000 < RetryLater(formatdate(time.time() + 3600, usegmt=True)).seconds <= 3600


@pytest.mark.parametrize("text", ["", " ", "20s", "soon", "nan", "Sun, 99 Nov 2030 08:49:37 GMT"])
def test_retry_later_waits_a_second_for_text_that_it_cannot_read(text):
    assert RetryLater(text).seconds == 1


@pytest.mark.parametrize("form", ["%a %b %d %H:%M:%S %Y", "%A, %d-%b-%y %H:%M:%S GMT"])
def test_retry_later_reads_the_older_dates_of_http_as_utc(form, monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            in_an_hour = time.strftime(form, time.gmtime(time.time() + 3600))
            assert 3000 < RetryLater(in_an_hour).seconds <= 3600
    finally:
        time.tzset()


def test_the_least_pause_doubles_up_to_a_limit():
    call, pauses = waits.Waits(), []
    for asked in [0, 0, 3, 0, 0, 0, 0, 0, 20]:
        assert call.refusal(RetryLater(asked)) is None
        pauses.append(call.seconds)
    assert pauses == [0.1, 0.2, 3, 0.8, 1.6, 3.2, 5, 5, 20]


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}])
def test_a_service_that_says_zero_is_not_flooded(options, monkeypatch):
    monkeypatch.setattr(waits, "MAX_SECONDS", 0.5)
    calls = []

    def never(item):
        calls.append(item["k"])
        raise RetryLater(0)

    MapBuilder.from_function(never, *stores(1), untracked=["calls"], **options).run()
    assert 2 <= len(calls) <= 3  # after pauses of 0.1 and 0.2 seconds


def test_chunks_share_the_slots_and_the_pause():
    usage = SharedUsage(MemoryStore(key="owner"), "me")
    one, other = (Limits(usage, "run", chunk, 5, None) for chunk in "12")

    def look(limits, running, waiting=100):
        limits._next_sync = 0
        limits.sync(running, waiting)
        return limits.slots

    assert [look(one, 0), look(other, 0)] == [5, 0]
    assert [look(one, 5), look(other, 0)] == [3, 0]  # its calls are still in flight
    assert [look(one, 3), look(other, 0)] == [3, 2]
    assert [look(one, 1, waiting=0), look(other, 2)] == [1, 4]
    one.leave()
    assert (look(other, 4), other.delay(4, 1)) == (5, 0)
    one.pause(500)
    assert (look(other, 4), other.delay(4, 1) > 0) == (5, True)


def test_only_cache_on_is_part_of_the_fingerprint():
    def digest(**options):
        builder = MapBuilder.from_batch_function(double_all, *stores(1), **options)
        return builder.build_fingerprint().digest

    assert digest() == digest(batch_size=5, concurrency=2, rate_limit=9) != digest(cache_on=["a"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency must be a whole number from 1"),
        ({"rate_limit": "50/s"}, "rate_limit must be a number"),
        ({"batch_size": 10}, "Define batch_function"),
        ({"cache_on": "a"}, "cache_on must list fields"),
        ({"cache_on": ["a", "txet"]}, "'txet', which no document"),
        ({"cache_on": ["g"], "projection": ["a"]}, "add 'g' to projection"),
    ],
)
def test_wrong_options_are_refused(options, message):
    source, target = stores(2)
    with pytest.raises(ConfigurationError, match=message):
        Multiply(source, target, **options).run()
    assert not target.count()


def test_options_that_would_be_bypassed_are_refused():
    class Own(Multiply):
        def process_item(self, item):
            return super().process_item(item)

    class Both(Multiply):
        def batch_function(self, items):
            return items

    class Finder(Multiply):
        def get_items(self):
            return self.source.query()

    for builder, message in [
        (Own(*stores(1), cache_on=["a"]), "its own process_item"),
        (Both(*stores(1)), "Keep one"),
        (Finder(*stores(1), rate_limit=1), "finds its own items"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            builder.run()
