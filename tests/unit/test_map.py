from datetime import UTC, datetime, timedelta, timezone
from enum import Enum

import numpy as np
import pytest
from bson import ObjectId
from pydantic import BaseModel

from prefect_builders import ConfigurationError, CopyBuilder, MapBuilder
from prefect_builders.builders import Reason
from prefect_builders.stores import MemoryStore
from tests.support.shop import DAY, THEN, Multiply, Sum, column, contents, docs, edit


@pytest.fixture
def pair(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs())
    return source, target


@pytest.fixture
def quick():
    source = MemoryStore("source", key="k")
    source.update(docs())
    return source, MemoryStore("target", key="k")


def test_builds_once_and_keeps_the_books(pair):
    _, target = pair
    assert Multiply(*pair).run().built == 6
    doc = target.query_one({"k": 2})
    assert (doc["a"], doc["state"], doc["last_updated"]) == (6, "successful", THEN)
    assert doc["_process_time"] >= 0
    assert doc["_bt"] > THEN
    assert doc["_build"]["version"] == Multiply(*pair).build_fingerprint().digest
    again = Multiply(*pair).run()
    assert (again.built, again.unchanged) == (0, 6)


@pytest.mark.parametrize("date", [THEN + DAY, THEN - DAY], ids=["newer", "restored"])
def test_a_different_date_is_stale(pair, date):
    source, target = pair
    Multiply(*pair).run()
    edit(source, 0, a=50, last_updated=date)
    assert Multiply(*pair).run().built == 1
    assert column(target, "a")[0] == 100


def test_text_dates_compare_as_instants(pair):
    source, _ = pair
    edit(source, 0, last_updated="2019-9-3")
    Multiply(*pair).run()
    edit(source, 0, last_updated="2019-11-3")
    assert Multiply(*pair).run().built == 1


@pytest.mark.parametrize(
    "spelling",
    [
        "2020-1-1",
        "2020-01-01T01:00:00+01:00",
        1577836800,
        1577836800000,
        datetime(2020, 1, 1, 2, tzinfo=timezone(timedelta(hours=2))),
        {"@module": "datetime", "@class": "datetime", "string": "2020-01-01 00:00:00"},
    ],
)
def test_one_instant_is_one_revision(mongo, spelling):
    source, target = mongo("source", key="k"), mongo("target", key="k")  # They have no feed.
    source.update(docs())
    builder = Multiply(source, target, compare_content=False)
    builder.run()
    edit(source, 0, last_updated=spelling)
    assert builder.run().built == 0


def test_an_unreadable_date_fails_its_key(pair):
    edit(pair[0], 4, last_updated="last Tuesday")
    report = Multiply(*pair).run()
    assert (report.built, report.failed, report.ok) == (5, 1, False)
    assert "last_updated of 4 is unreadable" in report.failures[0].error
    assert Multiply(*pair).run(retry_failed=False).failed_earlier == 1


def test_documents_without_dates_compare_by_content(pair):
    source, target = pair
    source.update([{"k": k, "a": k} for k in range(6)])
    Multiply(*pair).run()
    source.update({"k": 3, "a": 30})
    assert Multiply(*pair).run().built == 1
    assert column(target, "a")[3] == 60


def test_compare_content_sees_only_projected_edits(pair):
    builder = Multiply(*pair, compare_content=True, projection=["a"])
    builder.run()
    edit(pair[0], 1, a=10, last_updated=THEN)
    edit(pair[0], 2, g=10, last_updated=THEN)
    assert builder.plan().samples == {Reason.CHANGED: [1]}


def test_a_changed_parameter_rebuilds_all(pair):
    Multiply(*pair).run()
    assert Multiply(*pair, multiplier=3).plan().counts[Reason.BUILDER_CHANGED] == 6
    assert Multiply(*pair, multiplier=3).run().built == 6
    assert column(pair[1], "a")[5] == 18


def test_failures_are_tracked_beside_the_datas_own_state(pair):
    source, target = pair
    source.update([{"k": k, "a": k, "state": "Ohio" if k else "failed"} for k in range(6)])
    builder = MapBuilder.from_function(lambda doc: {**doc, "b": 1 / (doc["a"] - 3)}, *pair)
    assert builder.run().failed == 1
    assert column(target, "state") == {0: "failed", 3: "failed"} | dict.fromkeys(
        [1, 2, 4, 5], "Ohio"
    )
    (failure,) = builder.failures()
    assert (failure.key, failure.error) == (3, "ZeroDivisionError: division by zero")
    assert "test_map.py" in failure.traceback
    again = builder.run(retry_failed=False)
    assert (again.failed, again.failed_earlier, again.unchanged, again.ok) == (0, 1, 5, False)


def test_retry_failed_redoes_exactly_the_matching_failures(pair, monkeypatch):
    import os

    def picky(doc):
        return {"a": doc["a"] / (doc["k"] > 3 or "HEALED" in os.environ)}

    assert MapBuilder.from_function(picky, *pair, untracked=["HEALED"]).run().failed == 4
    monkeypatch.setenv("HEALED", "1")
    builder = MapBuilder.from_function(
        picky, *pair, query={"g": 0}, retry_failed=True, untracked=["HEALED"]
    )
    assert builder.run(chunks=3, take_over=True).built == 2
    assert list(builder.failures()) == []
    assert "failed" not in column(pair[1], "state").values()


def test_a_shared_key_is_a_failure(pair):
    source, target = pair
    source.update({"k": 2, "a": 99, "g": 7, "last_updated": THEN}, key=["k", "g"])
    report = Multiply(*pair).run()
    assert [failure.key for failure in report.failures] == [2]
    assert "a" not in target.query_one({"k": 2})
    source.remove_docs({"g": 7})
    assert Multiply(*pair).run().built == 1


def test_a_document_without_the_key_stops_the_run_before_any_write(mongo):
    source, target = mongo("items", key="task_id"), mongo("target", key="k")
    source.update(docs(), key="k")
    with pytest.raises(ConfigurationError, match=r"has no key field 'task_id' \(its fields: k, a"):
        Multiply(source, target).run()
    assert not target.exists()


def test_keys_of_every_type_and_nested_keys(any_store):
    keys = [0, 1.5, "1", "é", "Z", True, ObjectId(), THEN, {"a": 1}, b"x", "$x", 2**40]
    source, target = any_store("source", key="m.id"), any_store("target", key="t.id")
    source.update([{"m": {"id": key}, "a": 1, "last_updated": THEN} for key in keys])
    builder = Multiply(source, target, delete_orphans=True)
    assert builder.run(chunks=5).built == target.count() == len(keys)
    source.delete([True, {"a": 1}])
    report = builder.run()
    assert (report.built, report.deleted, report.unchanged) == (0, 2, len(keys) - 2)


def test_results_are_stored_sensibly(pair):
    class Colour(Enum):
        RED = "red"

    class Point(BaseModel):
        x: int

    def rich(doc):
        return {"n": np.int64(1), "v": np.ones(2), "s": {2, 1}, "e": Colour.RED, "p": Point(x=1)}

    MapBuilder.from_function(rich, *pair).run()
    doc = pair[1].query_one()
    assert [doc[name] for name in "nvsep"] == [1, [1.0, 1.0], [1, 2], "red", {"x": 1}]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (lambda: {"blob": "x" * 17_000_000}, "16 MB"),
        (lambda: {"thing": object()}, "thing"),
        (lambda: None, "returned None"),
        (lambda: {"a": "text"}, "not a valid Numeric"),
    ],
)
def test_a_result_that_cannot_be_stored_costs_one_item(sqlite, result, reason):
    class Numeric(BaseModel):
        a: int = 0

    source, target = sqlite("source", key="k"), sqlite("target", key="k", validator=Numeric)
    source.update(docs())
    builder = MapBuilder.from_function(lambda d: result() if d["k"] == 2 else d, source, target)
    report = builder.run()
    assert (report.built, report.failed) == (5, 1)
    assert reason in target.query_one({"k": 2})["error"]


def test_a_document_that_the_server_refuses_costs_one_item(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    target._collection.database.create_collection("target", validator={"a": {"$ne": 6}})
    report = Multiply(source, target).run()
    assert (report.built, [failure.key for failure in report.failures]) == (5, [2])
    assert target.query_one({"k": 2})["state"] == "failed"


def test_changes_flow_down_a_chain(any_store):
    a, b, c = (any_store(name, key="k") for name in "abc")
    a.update(docs())
    edit(a, 1, a=None)
    Multiply(a, b).run()
    report = Multiply(b, c).run()
    assert (report.built, report.failed, report.left_out) == (5, 0, 1)
    edit(a, 1, a=2)
    assert Multiply(a, b, multiplier=3).run().built == Multiply(b, c).run().built == 6
    assert column(c, "a") == {k: (k + 1) * 6 for k in range(6)}


def test_an_edit_during_a_run_is_caught_by_the_next(pair):
    _, target = pair

    class Meddling(Multiply):
        untracked = ("source",)

        def unary_function(self, item):
            if item["a"] == 1:
                edit(self.source, 0, a=40)
            return super().unary_function(item)

    Meddling(*pair).run()
    assert Meddling(*pair).run().built == 1
    assert column(target, "a")[0] == 80


def test_retry_failed_finishes_a_full_run_that_was_cut_short(pair):
    stop_at = []

    def copy(doc):
        if doc["k"] in stop_at:
            raise KeyboardInterrupt
        return doc

    builder = MapBuilder.from_function(copy, *pair, version=1)
    builder.run()
    stop_at.append(4)
    with pytest.raises(KeyboardInterrupt):
        builder.run(full=True, chunks=3)
    stop_at.clear()
    assert (builder.plan().to_build, builder.plan(retry_failed=True).to_build) == (0, 2)
    assert [builder.run(retry_failed=True).built for _ in range(2)] == [2, 0]
    builder.run(full=True, limit=1)
    assert builder.run(retry_failed=True).built == 0


def test_narrowed_limited_and_full_runs(pair):
    builder = Multiply(*pair, delete_orphans=True)
    trial = builder.run(limit=2)
    assert (trial.built, trial.unfinished, trial.ok) == (2, 4, True)
    pair[0].remove_docs({"k": 0})
    narrowed = builder.run(query={"g": 1})
    assert (narrowed.built, narrowed.deleted) == (2, 0)
    full = builder.run(full=True)
    assert (full.built, full.deleted) == (5, 1)


def test_plan_gives_reasons_and_writes_nothing(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source._collection.insert_many(docs())
    assert Multiply(source, target).plan().to_build == 6
    assert not target.exists()
    assert list(source._collection.index_information()) == ["_id_"]
    edit(source, 5, a=None)
    Multiply(source, target).run()
    edit(source, 1)
    source.remove_docs({"k": 2})
    source.update({"k": 9, "a": 1})
    plan = Multiply(source, target).plan()
    assert plan.samples == {"changed": [1], "orphan": [2], "failed": [5], "new": [9]}
    assert (plan.to_build, plan.to_delete, plan.unchanged) == (3, 1, 3)


def test_a_view_is_a_read_only_source_with_no_indexes(mongo):
    base, target = mongo("base", key="k"), mongo("target", key="k")
    base.update(docs())
    base._collection.database.create_collection("view", viewOn="base", pipeline=[])
    assert Multiply(mongo("view", key="k"), target).run().built == 6
    assert Sum(mongo("view", key="k"), mongo("sums", key="g")).run().built == 2


def test_a_case_blind_collection_keeps_its_keys_apart(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    for name in ("source", "target"):
        source._collection.database.create_collection(
            name, collation={"locale": "en", "strength": 2}
        )
    source._collection.insert_many([{"k": k, "a": 1, "last_updated": THEN} for k in "aABb"])
    assert Multiply(source, target).run().built == target.count() == 4
    assert Multiply(source, target).run().unchanged == 4


def test_a_client_with_aware_dates_rebuilds_nothing(mongo):
    source, target = (mongo(n, key="k", mongoclient_kwargs={"tz_aware": True}) for n in "st")
    source.update([*docs(), {"k": 9, "a": 1, "at": datetime.now(UTC)}])
    assert [Multiply(source, target).run().built for _ in range(2)] == [7, 0]


def test_duplicates_in_the_target_are_repaired(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    target._collection.insert_many([{"k": 1, "a": 0}, {"k": 1, "a": 0}])
    Multiply(source, target).run(take_over=True)
    assert [doc["a"] for doc in contents(target)] == [2, 4, 6, 8, 10, 12]


def test_copy_renames_the_key_and_keeps_the_rest(quick):
    target = MemoryStore(key="id")
    CopyBuilder(quick[0], target, projection=["a"], store_process_time=False).run()
    assert contents(target)[0] == {"id": 0, "a": 1, "last_updated": THEN, "state": "successful"}
    assert "_process_time" not in target.query_one()


def test_a_builder_may_not_overwrite_its_source(quick):
    with pytest.raises(ConfigurationError, match="both the source and the target"):
        Multiply(quick[0], quick[0]).run()


def test_overridden_methods_are_used(pair):
    class Custom(Multiply):
        def get_items(self):
            self.bonus = 100
            return (item for item in super().get_items() if item["a"] != 0)

        def process_item(self, item):
            return super().process_item({**item, "a": item["a"] + self.bonus})

        def update_targets(self, items):
            super().update_targets([{**item, "seen": True} for item in items])

    assert Custom(*pair).run().built == 6
    edit(pair[0], 0, a=0)
    assert Custom(*pair).run().built == 0
    assert column(pair[1], "a") == {k: (k + 101) * 2 for k in range(1, 6)}
    assert all(column(pair[1], "seen").values())


def test_the_three_methods_can_be_called_by_hand(quick):
    builder = Multiply(*quick)
    chunks = list(builder.prechunk(2))
    vars(builder).update(chunks[1])
    builder.update_targets([builder.process_item(item) for item in builder.get_items()])
    assert column(quick[1], "a") == {3: 8, 4: 10, 5: 12}


def test_habits_of_ported_builders(quick):
    class Ported(Multiply):
        def get_items(self):
            self.query = {"g": 0}
            return super().get_items()

        def ensure_indexes(self):
            self.indexed = True

        def fingerprint(self, structure):
            return structure

    builder = Ported(*quick)
    builder.documents = builder.lineage = builder.source
    assert [builder.run().built for _ in range(2)] == [3, 0]
    assert builder.indexed
    with pytest.raises(ConfigurationError, match="orphans cannot be known"):
        Ported(*quick, delete_orphans=True).run()


def test_process_item_may_not_change_the_key(quick):
    class Rekeyed(Multiply):
        def process_item(self, item):
            return {"k": item["k"] + 100}

    assert "use FlatMapBuilder" in Rekeyed(*quick).run().failures[0].error


def test_a_validation_error_does_not_quote_the_document(quick):
    class Person(BaseModel):
        name: str

    (failure, *_) = MapBuilder.from_function(lambda doc: Person(**doc), *quick).run().failures
    assert failure.error == "ValidationError: name: Field required"


def test_what_a_run_does_to_a_parameter_is_no_change(quick):
    class Lazy(Multiply):
        def unary_function(self, item):
            self.multiplier = self.multiplier or 2
            return super().unary_function(item)

    builder = Lazy(*quick, multiplier=None)
    assert [b.run().built for b in (builder, builder, Lazy(*quick, multiplier=None))] == [6, 0, 0]


def test_a_newer_format_is_refused(quick):
    quick[1].update({"k": 0, "_build": {"tag": "3:whatever", "rev": THEN}})
    with pytest.raises(ConfigurationError, match="Upgrade prefect-builders"):
        Multiply(*quick).run()


class TestEveryItemFails:
    @pytest.fixture
    def built(self, quick):
        quick[0].update(docs(300))
        Multiply(*quick).run()
        return quick

    def test_the_good_collection_is_kept(self, built):
        before = contents(built[1])
        report = Multiply(*built, multiplier=None).run()
        assert "stopped early" in report.errors[0]
        assert (report.ok, report.failed, report.unfinished) == (False, 24, 276)
        assert contents(built[1]) == before

    def test_max_failures_lets_them_be_recorded(self, built):
        assert Multiply(*built, multiplier=None).run(max_failures=300).failed == 300

    def test_a_bad_stretch_is_not_mistaken_for_it(self, built):
        built[0].update([{**doc, "a": None} for doc in docs(200)])
        report = Multiply(*built, multiplier=3).run()
        assert (report.built, report.failed, report.errors) == (100, 200, ())
