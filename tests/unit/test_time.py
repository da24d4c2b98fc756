"""`expires=`, and a query that is a function of the time."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_builders import (
    ConfigurationError,
    CopyBuilder,
    FlatMapBuilder,
    GroupBuilder,
    MapBuilder,
    limits,
)
from prefect_builders.engine.inspection.status import status_of
from prefect_builders.incremental.changes.window import crossing
from prefect_builders.incremental.plan import Reason
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.local import sqlite_collection
from tests.integration.stores.test_indexes import examined
from tests.support.clock import Clock

DAY = timedelta(days=1)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture(params=["sqlite", "replicated", "memory"])
def shop(request, clock):
    """Six orders, of which order k was due k - 2.5 days from now."""
    make = MemoryStore if request.param == "memory" else request.getfixturevalue(request.param)
    source, target = make("orders", key="k"), make("views", key="k")
    source.update([{"k": k, "g": k % 2, "due": clock.now() + (k - 2.5) * DAY} for k in range(6)])
    return source, target


def read_feeds(plan, source):
    return isinstance(source, MemoryStore) or plan.method.startswith("read the change feeds")


def test_an_item_is_built_again_once_its_moment_has_passed(shop, clock):
    now = clock.now
    builder = MapBuilder.from_function(
        lambda item: {"overdue": item["due"] < now().replace(tzinfo=None)},
        *shop,
        expires=lambda item, result: None if result["overdue"] else item["due"],
        untracked=["now"],
    )
    assert [builder.run().built, builder.run().built] == [6, 0]
    clock.advance(2 * DAY)
    plan = builder.plan()
    assert (plan.to_build, plan.unchanged, plan.samples[Reason.EXPIRED]) == (2, 4, [3, 4])
    assert read_feeds(plan, shop[0])
    assert status_of(builder).stale == 2
    assert [builder.run().built, builder.run().built] == [2, 0]
    assert shop[1].distinct("k", {"overdue": False}) == [5]
    assert read_feeds(builder.plan(), shop[0])


class Sizes(GroupBuilder):
    def unary_function(self, item):
        return {"n": len(item)}


class Whole(CopyBuilder):
    def process_item(self, item):
        return super().process_item(item) | {"whole": True}


KINDS = {
    "map": lambda *stores, **kw: CopyBuilder(*stores, **kw),
    "group": lambda *stores, **kw: Sizes(*stores, ["g"], **kw),
    "flat": lambda *stores, **kw: FlatMapBuilder.from_function(
        lambda item: [{"n": n} for n in range(item["k"])], *stores, **kw
    ),
    "batch": lambda *stores, **kw: MapBuilder.from_batch_function(
        lambda items: [{"n": item["k"]} for item in items], *stores, **kw
    ),
    "process_item": lambda *stores, **kw: Whole(*stores, concurrency=2, **kw),
    "map-reduce": lambda *stores, **kw: MapReduceBuilder(
        *stores, [lambda item: [(item["g"], 1)]], lambda key, ones: {"n": sum(ones)}, **kw
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_function", [False, True])
def test_every_kind_of_builder_expires(kind, as_function, sqlite, clock):
    source, tomorrow = sqlite("orders", key="k"), clock.now() + DAY
    source.update([{"k": k, "g": k % 2} for k in range(4)])
    expires = (lambda item, result: tomorrow) if as_function else DAY
    builder = KINDS[kind](source, sqlite("views", key="k"), expires=expires)
    items = builder.run().built
    assert items
    assert builder.run().built == 0
    clock.advance(2 * DAY)
    assert builder.plan().counts[Reason.EXPIRED]
    assert builder.run().built == items


def test_a_run_reads_only_what_time_has_changed_in_mongodb(replicated, clock):
    source, target = replicated("orders", key="k"), replicated("views", key="k")
    source.update([{"k": k, "at": clock.now() - (k + 0.5) * DAY} for k in range(300)])
    source.ensure_index("at")
    source.ensure_index("k")
    builder = CopyBuilder(
        source,
        target,
        query=lambda now: {"at": {"$gte": now - 200 * DAY}},
        expires=lambda item, result: item["at"] + 202 * DAY if item["k"] < 100 else None,
    )
    builder.run()
    for store in (source, target):
        clock.advance(DAY)
        assert 0 < examined(store, builder.run) < 30
    assert target.count() == 198


def test_a_run_reads_only_the_expired_documents_in_sqlite(sqlite, clock, monkeypatch):
    source = sqlite("orders", key="k")
    source.update([{"k": k, "due": clock.now() + (k + 0.5) * DAY} for k in range(300)])
    builder = CopyBuilder(source, sqlite("views", key="k"), expires=lambda item, _: item["due"])
    builder.run()
    clock.advance(DAY)
    decoded, decode = [], sqlite_collection.from_bson
    monkeypatch.setattr(sqlite_collection, "from_bson", lambda d: decoded.append(d) or decode(d))
    assert builder.run().built == 1
    assert 0 < len(decoded) < 100


def test_more_expired_items_than_can_be_listed(shop, clock, monkeypatch):
    builder = CopyBuilder(*shop, expires=DAY)
    builder.run()
    monkeypatch.setattr(limits, "MOST_CHANGES", 2)
    clock.advance(2 * DAY)
    assert [builder.run().built, builder.run().built] == [6, 0]


def test_a_cached_result_expires_with_the_item_that_paid_for_it(shop, clock):
    calls = []

    def label(item):
        calls.append(item)
        return {"call": len(calls)}

    builder = MapBuilder.from_function(
        label, *shop, cache_on=["g"], expires=DAY, untracked=["calls"]
    )
    builder.run()
    clock.advance(0.75 * DAY)
    shop[0].update({"k": 6, "g": 0})
    assert (builder.run().saved, len(calls)) == (1, 2)
    clock.advance(0.5 * DAY)
    assert builder.plan().calls == 2
    assert builder.run().built == 7
    assert sorted(shop[1].distinct("call")) == [3, 4]
    shop[0].update({"k": 7, "g": 0})
    assert (builder.run().saved, len(calls)) == (1, 4)


def test_what_expires_gives_is_checked(shop):
    for wrong in (3600, -DAY, "1d"):
        with pytest.raises(ConfigurationError, match="expires must be a positive timedelta"):
            CopyBuilder(*shop, expires=wrong)
    report = CopyBuilder(*shop, expires=lambda item, result: "tomorrow").run()
    assert report.failed == 6
    assert "expires must give a datetime" in report.failures[0].error


def recent(now):
    return {"due": {"$gte": now - 2 * DAY, "$lt": now}}


def contents(store):
    left_out = ("_id", "_build", "_bt", "_process_time")
    documents = store.query(sort={"k": 1})
    return [{n: v for n, v in each.items() if n not in left_out} for each in documents]


@pytest.mark.parametrize("kind", ["map", "group", "flat", "map-reduce"])
def test_a_query_moves_with_the_time_and_needs_no_scan(shop, clock, kind):
    builder = KINDS[kind](*shop, query=recent)
    builder.run()
    for _ in range(3):
        clock.advance(DAY)
        plan = builder.plan()
        assert read_feeds(plan, shop[0])
        assert not any("changed in the builder" in note for note in plan.notes)
        assert builder.run().ok
        clean = KINDS[kind](shop[0], MemoryStore(key="k"), query=recent(clock.now()))
        clean.run()
        assert contents(shop[1]) == contents(clean.target) != []
    assert builder.run().built == 0


def test_a_moving_query_is_no_edit_but_an_edit_of_it_is_seen(shop, clock):
    def build(query):
        report = CopyBuilder(*shop, query=query, name="Due").run()
        edits = shop[1].sibling("_manifest", "owner").query_one({"name": "Due"})["edits"]
        return report.built, sorted(shop[1].distinct("k")), edits

    assert build(recent) == (2, [1, 2], 0)
    clock.advance(DAY)
    assert build(recent) == (1, [2, 3], 0)
    assert build(lambda now: {"due": {"$lt": now}}) == (2, [0, 1, 2, 3], 1)
    assert build({"g": 1}) == (1, [1, 3, 5], 2)


def test_a_window_that_moves_over_more_than_can_be_listed(shop, clock, monkeypatch):
    builder = CopyBuilder(*shop, query=recent)
    builder.run()
    monkeypatch.setattr(limits, "MOST_CHANGES", 1)
    clock.advance(2 * DAY)
    builder.run()
    assert sorted(shop[1].distinct("k")) == [3, 4]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (dict, "given one argument"),
        (lambda now: [now], "must return a dict"),
        (lambda now: {"due": {"$lt": datetime.now(UTC)}}, "use its argument"),
    ],
)
def test_a_query_function_is_checked(query, message):
    with pytest.raises(ConfigurationError, match=message):
        CopyBuilder(MemoryStore(key="k"), MemoryStore(key="k"), query=query).run()


SHAPES = [
    lambda n: {"a": {"$gte": n}},
    lambda n: {"a": {"$gt": n - 2, "$lte": n}, "k": {"$ne": 3}},
    lambda n: {"$or": [{"a": {"$lt": n}}, {"k": {"$gt": 2 * n}}]},
    lambda n: {"$nor": [{"a": {"$lt": n}}]},
    lambda n: {"a": n},
    lambda n: {"a": {"$not": {"$gt": n}}},
    lambda n: {"a": {"$in": [n, n + 1]}} if n % 2 else None,
]


@given(st.sampled_from(SHAPES), st.integers(0, 6), st.integers(0, 6))
def test_the_crossing_holds_every_document_on_which_two_queries_disagree(shape, one, other):
    store = MemoryStore(key="k")
    values = [*range(7), [0, 5], [2, 3], None, "4"]
    store.update([{"k": k, "a": value} for k, value in enumerate(values)])
    criteria = crossing(shape(one), shape(other))
    disagree = set(store.distinct("k", shape(one))) ^ set(store.distinct("k", shape(other)))
    assert disagree <= set(store.distinct("k", criteria) if criteria else ())
