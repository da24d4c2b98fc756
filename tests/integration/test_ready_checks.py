"""The ready-made checks, and a builder's `indexes`."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from prefect_builders import ConfigurationError, CopyBuilder, limits
from prefect_builders.checks import (
    CheckFailed,
    between,
    count_falls_at_most,
    not_null,
    references,
    unique,
)
from prefect_builders.dataflow import Pipeline
from prefect_builders.engine.options import Options
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import present
from prefect_builders.loading.runnables import runnable_of
from prefect_builders.stores import MemoryStore
from prefect_builders.watch.watcher import Watcher
from tests.support.servers import wait_for
from tests.support.shop import Double, Multiply, docs
from tests.support.templates import KINDS, MAKERS


def order(k, **fields):
    return {"k": k, "number": k, "total": 5, "product": k % 3} | fields


def errors(report):
    return {check.name: check.error.split(": ", 1)[1] for check in report.failed_checks}


def all_checks(products):
    return [
        not_null("total"),
        between("total", 0, 100),
        unique("number"),
        references("product", products),
        count_falls_at_most(0.2),
    ]


def test_each_check_names_keys_until_it_passes(any_store):
    source, target, products = (any_store(name, key="k") for name in ("s", "t", "products"))
    source.update([order(k) for k in range(20)])
    products.update([{"k": k} for k in range(3)])
    builder = CopyBuilder(source, target, checks=all_checks(products))
    assert builder.run().ok
    source.update([order(1, total=None), order(2, total=101), order(3, number=4)])
    products.delete([2])
    source.delete([10, 12, 13, 15, 16])
    for _ in range(2):
        found = errors(builder.run())
        assert found.pop("references(product)").startswith("6 documents have a value in product")
        assert found.pop("count_falls_at_most").startswith(
            "the documents fell from 20 to 15, which is more than 20% (k 1"
        )
        assert found.pop("unique(number)")[:-4] == "2 documents have the same number as another: k "
        assert found == {
            "not_null(total)": "1 document has no total: k 1",
            "between(total)": (
                "1 document has a value in total that is not at least 0 and at most 100: k 2"
            ),
        }
    source.update([order(k) for k in range(11)])
    products.update({"k": 2})
    assert builder.run().ok


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (not_null("a"), [0, "", False, [], [1]], [None, [1, None]]),
        (not_null("a.b"), [{"b": 1}, [{"b": 1}], []], [{}, 3, [{"b": 1}, {}]]),
        (between("a", 0, 1), [0, 1.0, None, Decimal("0.5"), [0, 1]], [-1, "0", True, [0, 2]]),
        (between("a", high=0), [-1e300], [float("nan"), 1]),
        (between("a", date(2024, 1, 1)), [datetime(2024, 1, 1)], [datetime(2023, 1, 1), 10**12]),
    ],
)
def test_what_passes(check, good, bad):
    store = MemoryStore(key="k")
    store.update([{"k": k, "a": a} for k, a in enumerate(good)])
    check(store)
    for value in bad:
        store.update({"k": "bad", "a": value})
        with pytest.raises(CheckFailed, match=r"^1 document .*: k 'bad'$"):
            check(store)


@pytest.mark.parametrize(("kind", "rounds"), [("sqlite", 150), ("replicated", 15)])
def test_reading_only_the_changes_gives_the_answers_of_reading_everything(
    request, monkeypatch, kind, rounds
):
    monkeypatch.setattr(limits, "LEAST_CHANGES", 4)
    make, chance = request.getfixturevalue(kind), random.Random(3)
    source, target, products = (make(name, key="k") for name in ("s", "t", "products"))
    source.update([order(k) for k in range(6)])
    products.update([{"k": k, "sku": k % 3} for k in range(4)])
    checks = [not_null("total"), unique("number", "total"), references("product", products, "sku")]
    builder = CopyBuilder(source, target, checks=checks)

    def edit_order():
        product = chance.choice([0, 1, 2, 2.0, None, [0, 1]])
        number = chance.choice([*range(15), None, [1], [1]])
        total = chance.choice([5] * 9 + [None])
        source.update(order(chance.randrange(6), product=product, number=number, total=total))

    events = [
        edit_order,
        edit_order,
        lambda: source.delete([chance.randrange(6)]),
        lambda: products.delete([chance.randrange(4)]),
        lambda: products.update({"k": chance.randrange(4), "sku": chance.choice([0, [1, 2]])}),
        lambda: products.update([{"k": k, "sku": k % 3} for k in range(4)]),
        lambda: target.sibling("_references", "_id").remove_docs({}),
    ]
    endings = set()
    for _ in range(rounds):
        chance.choices(events, [4, 4, 2, 2, 2, 2, 1])[0]()
        report = builder.run()
        for check, result in zip(checks, report.checks, strict=True):
            endings.add(bool(result.error))
            if result.error:
                with pytest.raises(CheckFailed):
                    check(target)
            else:
                check(target)
    assert endings == {True, False}


def test_a_round_of_a_watch_reads_only_what_changed(replicated, replica_set):
    def rows_scanned():
        with replica_set.client() as client:
            scanned = client.admin.command("serverStatus")["metrics"]["queryExecutor"]
        return scanned["scanned"] + scanned["scannedObjects"]

    source, target, products = (replicated(name, key="k") for name in ("s", "t", "products"))
    source.update([order(k) for k in range(5_000)])
    products.update([{"k": k} for k in range(3)])
    builder = CopyBuilder(source, target, checks=all_checks(products))
    assert builder.run().ok
    with Watcher(runnable_of([builder]), Options(workers=1), 0.1) as watcher:
        for k in range(4):
            if k == 1:  # The first round passes over the first build in the oplog.
                before = rows_scanned()
            products.update({"k": 0, "stock": k})
            source.delete([100 + k])
            source.update(order(k, total=7))
            wait_for(lambda k=k: watcher.wait(0) or not target.count({"k": 100 + k}))
    assert rows_scanned() - before < 5_000


@pytest.mark.parametrize("other_checks", [[], [not_null("k")]])
def test_no_note_outlives_its_value_or_its_check(sqlite, other_checks):
    source, target, products = (sqlite(name, key="k") for name in ("s", "t", "products"))
    source.update([order(k) for k in range(3)])
    products.update([{"k": k} for k in range(3)])
    notes = target.sibling("_references", "_id")
    builder = CopyBuilder(source, target, checks=[references("product", products)])
    builder.run()
    source.delete([2])
    products.delete([2])
    assert builder.run().ok
    assert notes.distinct("value") == [0, 1]
    CopyBuilder(source, target, checks=other_checks).run()
    assert not notes.count()


def test_small_falls_add_up_for_ten_minutes(sqlite, monkeypatch):
    source, target = sqlite("s", key="k"), sqlite("t", key="k")
    source.update([order(k) for k in range(300)])
    builder = CopyBuilder(source, target, checks=[count_falls_at_most(0.1)])

    def lose(count, **options):
        source.delete(source.distinct("k")[:count])
        return builder.run(**options).ok

    assert [lose(count) for count in (0, 20, 9, 1, 1)] == [True, True, True, True, False]
    assert lose(0, allow_deletes=True)
    assert lose(20)
    later = datetime.now(UTC) + timedelta(minutes=11)
    monkeypatch.setattr(present, "now", lambda: later)
    assert [lose(count) for count in (20, 20)] == [True, False]


@pytest.mark.parametrize("make", [*MAKERS.values(), Double], ids=[*KINDS, "hand-written"])
def test_indexes_come_back_after_a_drop_and_rebuild_nothing(mongo, make):
    def patterns():
        return [list(index["key"].items()) for index in target._collection.list_indexes()]

    source, target = mongo("s", key="k"), mongo("t", key="k")
    source.update(docs())
    make(source, target).run()
    builder = make(source, target, indexes=["a", {"g": 1, "a": -1}], checks=[not_null("k")])
    assert builder.run().built == 0 or make is Double
    for loss in ("", "drop", "drop_indexes"):
        if loss:
            getattr(target._collection, loss)()
        assert builder.run().ok
        assert [("a", 1)] in patterns()
        assert [("g", 1), ("a", -1)] in patterns()


def test_a_release_has_the_indexes_and_is_checked_against_the_live_count(replicated):
    source, target = replicated("s", key="k"), replicated("t", key="k")
    source.update(docs(20))

    def version(factor, **settings):
        checks = [count_falls_at_most(0.1)]
        return Multiply(source, target, factor, name="view", checks=checks, **settings)

    def indexed():
        return "g_1" in target._collection.index_information()

    version(1).run()
    assert version(2, query={"k": {"$lt": 15}}).run(stage=True).failed_checks
    assert version(2, indexes=["g"]).run(stage=True).ok
    assert not indexed()
    assert version(2, indexes=["g"]).publish().ok
    assert indexed()
    version(2, indexes=["g"]).rollback()
    assert indexed()


def test_a_staged_reference_is_looked_for_in_the_staged_store(sqlite):
    source, products, orders = (sqlite(name, key="k") for name in ("s", "products", "orders"))
    source.update(docs())

    def pipeline(factor):
        check = references("a", products, to="a")
        return Pipeline(
            [
                Multiply(source, products, factor, name="products"),
                Multiply(source, orders, factor, name="orders", checks=[check]),
            ]
        )

    assert pipeline(1).execute().ok
    assert pipeline(10).run(stage=True).ok


def test_an_index_that_cannot_be_made_fails_the_run(mongo):
    source, target = mongo("s", key="k"), mongo("t", key="k")
    source.update({"k": 0, "a": [1], "b": [2]})
    CopyBuilder(source, target).run()
    with pytest.raises(StoreConfigurationError, match=r"could not make the index.*parallel arrays"):
        CopyBuilder(source, target, indexes=[["a", "b"]]).run()


@pytest.mark.parametrize("indexes", ["a", [[]], [("a", -1)], [{"a": "text"}], ["$a"], [["a", "a"]]])
def test_a_mistake_in_indexes_is_named(indexes):
    with pytest.raises(ConfigurationError, match="Write indexes="):
        CopyBuilder(MemoryStore(), MemoryStore(), indexes=indexes)


@pytest.mark.parametrize(
    "mistake",
    [
        not_null,
        lambda: unique(["a", "b"]),
        lambda: between("a"),
        lambda: between("a", 2, 1),
        lambda: between("a", 0, "z"),
        lambda: references("a", "products"),
        lambda: count_falls_at_most(10),
    ],
)
def test_a_mistake_in_a_check_is_named(mistake):
    with pytest.raises(ConfigurationError):
        mistake()
