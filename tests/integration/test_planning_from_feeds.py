"""Every template plans from change feeds, and gets the target and the counts that a scan would."""

import logging
from contextvars import Context
from datetime import datetime

import pytest

from prefect_builders import (
    FlatMapBuilder,
    GroupBuilder,
    MapBuilder,
    ProjectionBuilder,
    limits,
)
from prefect_builders.engine.template.processor.encoder import Encoder
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.incremental.changes import own_writes
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import JSONStore, MemoryStore

THEN = datetime(2024, 1, 1)
KINDS = ["map", "flat", "group", "projection", "mapreduce"]
FROM_FEEDS = "read the change feeds"


def checked(doc):
    if doc["a"] < 0:
        raise ValueError("negative")
    return doc


class Copy(MapBuilder):
    def unary_function(self, item):
        return {"a": checked(item)["a"]}


class Repeat(FlatMapBuilder):
    def unary_function(self, item):
        return [{"a": item["a"], "k": f"{item['k']}/{n}"} for n in range(checked(item)["a"] % 3)]


class Sum(GroupBuilder):
    def unary_function(self, items):
        return {"a": sum(checked(item)["a"] for item in items)}


def by_group(doc):
    yield doc["g"], checked(doc)["a"]


def total(key, values):
    return {"a": sum(values)}


def make_builder(kind, source, target, **options):
    if kind == "mapreduce":
        options.pop("delete_orphans", None)
        return MapReduceBuilder(source, target, [by_group], total, **options)
    if kind == "projection":
        options["query_by_key"] = options.pop("query").get("k", {}).get("$in")
        return ProjectionBuilder([source], target, [["a"]], **options)
    if kind == "group":
        return Sum(source, target, ["g"], **options)
    return {"map": Copy, "flat": Repeat}[kind](source, target, **options)


def document(k, **fields):
    return {"k": k, "a": k + 1, "g": k % 3, "on": True, "last_updated": THEN, **fields}


def contents(store):
    live = (doc for doc in store.query() if not doc["_build"]["tag"].endswith(":orphan"))
    return {doc["k"]: doc.get("a") for doc in live}


class Case:
    def __init__(self, kind, make):
        self.kind, self.options = kind, {"name": "it", "query": {"on": True}}
        self.source, self.target = make("source", key="k"), make("target", key="k")
        self.source.update([document(k) for k in range(9)])

    @property
    def builder(self):
        return make_builder(self.kind, self.source, self.target, **self.options)

    def edit(self, k, **fields):
        """It leaves `last_updated` alone."""
        self.source.update(self.source.query_one({"k": k}) | fields)

    def run(self, method=FROM_FEEDS, **options):
        """Run, and check the way it took, the target, the counts, and that nothing is left."""
        assert method in self.builder.plan(**options).method
        report = self.builder.run(**options)
        clean = MemoryStore(key="k")
        items = make_builder(self.kind, self.source, clean, **self.options).run().built
        assert contents(self.target) == contents(clean)
        assert report.built + report.unchanged + report.kept == items
        after = self.builder.plan()
        assert (after.method, after.to_build) == (f"{FROM_FEEDS}: 0 changed documents", 0)
        assert after.unchanged == items
        return report


@pytest.fixture(params=["sqlite", "replicated"])
def make(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=KINDS)
def case(request, make):
    case = Case(request.param, make)
    case.run("no run has left a position")
    return case


@pytest.fixture(params=KINDS)
def local(request, sqlite):
    case = Case(request.param, sqlite)
    case.builder.run()
    return case


@pytest.fixture
def copy(sqlite):
    case = Case("map", sqlite)
    case.builder.run()
    return case


def forbid_scans(monkeypatch, case):
    """For the builder's own stores, and not for those of a clean build."""
    for store in (case.source, case.target):
        columns = type(store).columns

        def refusing(self, fields, criteria=None, columns=columns):
            for_a_clean_build = isinstance(self, MemoryStore) or self.name == case.source.name
            assert criteria or for_a_clean_build, f"{self.name} was scanned"
            return columns(self, fields, criteria)

        monkeypatch.setattr(type(store), "columns", refusing)


@pytest.mark.parametrize("deleting", [None, False])
def test_every_kind_of_change_to_a_source(case, monkeypatch, deleting):
    case.options["delete_orphans"] = deleting
    case.builder.run()  # another policy for orphans takes one scan
    forbid_scans(monkeypatch, case)
    assert case.run().built == 0
    case.edit(4, a=50)
    assert case.run().built == 1
    case.source.update([document(20), document(21, g=7)])
    case.edit(1, g=2)
    case.edit(3, on=False)
    case.source.remove_docs({"k": 6})
    case.run()
    case.source.update(case.source.query_one({"k": 7}) | {"k": 70}, key="_id")
    case.source.remove_docs({"k": 21})
    case.edit(3, on=True)
    orphans = case.run().orphans
    marked = case.target.count({"_build.tag": {"$regex": ":orphan$"}})
    assert case.run().orphans == orphans
    assert bool(orphans) == bool(marked) == (deleting is False and case.kind != "mapreduce")


def test_a_reload_with_the_same_ids_rebuilds_nothing(case):
    dump = list(case.source.query())
    case.source.remove_docs({})
    case.source.update(dump)
    report = case.run()
    assert (report.built, report.mapped, report.kept) == (0, 0, 0)
    case.source.remove_docs({"k": 4})
    case.run()


def test_a_reload_with_new_ids_rebuilds_and_a_later_delete_is_noticed(case):
    case.source.remove_docs({})
    case.source.update([document(k) for k in range(9)])
    report = case.run()
    if case.kind == "mapreduce":
        assert (report.mapped, report.built) == (9, 0)
    else:
        assert report.built == (3 if case.kind == "group" else 9)
    case.source.remove_docs({"k": 4})
    case.run()


@pytest.mark.parametrize("damage", ["edit", "replace", "delete"])
def test_a_target_document_is_repaired(case, damage):
    doc = case.target.query_one()
    if damage == "delete":
        case.target.remove_docs({"k": doc["k"]})
    else:
        case.target.update((doc if damage == "edit" else {"k": doc["k"]}) | {"a": 999})
    assert {why: n for why, n in case.builder.plan().counts.items() if n} == {"repaired": 1}
    assert case.run("was written by something other").built == 1


@pytest.mark.parametrize("many", [1, 5_000])
def test_an_edit_to_the_target_during_the_run_is_not_taken_for_its_own(sqlite, monkeypatch, many):
    monkeypatch.setattr(limits, "MANY_WRITES", many)
    case, checkpoint = Case("map", sqlite), own_writes.OwnWrites.checkpoint

    def edit_first(*arguments):
        case.target.update(case.target.query_one({"k": 2}) | {"a": 999})
        return checkpoint(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(own_writes.OwnWrites, "checkpoint", edit_first)
        case.builder.run()
    assert case.run("was written by something other").built == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_build_leaves_nothing_to_read(kind, make, monkeypatch):
    monkeypatch.setattr(limits, "MANY_WRITES", 1)
    case = Case(kind, make)
    case.run("no run has left a position")
    case.run("full rebuild", full=True)


def test_narrowed_and_limited_runs_lose_nothing(local):
    for k in range(3):
        local.edit(k, a=10 + k)
    local.builder.run(query={"k": 0})
    local.builder.run(limit=1)
    local.run("was written by something other")


@pytest.mark.parametrize("kind", [Copy, Repeat])
@pytest.mark.parametrize("writes", ["as given", "altered", "unmarked"])
def test_an_edit_is_repaired_under_the_builders_own_update_targets(make, kind, writes):
    class Own(kind):
        def update_targets(self, items):
            added = {} if writes == "as given" else {"added": 1}
            for item in items if writes == "unmarked" else ():
                del item["_build"]
            self.target.update([item | added for item in items])

    source, target = make("source", key="k"), make("target", key="k")
    source.update([document(k) for k in range(3)])
    assert [Own(source, target).run().built for _ in range(2)] == [3, 0]
    right = contents(target)
    target.update(target.query_one() | {"a": 99})
    assert [Own(source, target).run().built for _ in range(2)] == [1, 0]
    assert contents(target) == right


def test_a_run_that_writes_an_old_result_late_and_dies_is_mended(copy, monkeypatch):
    encode = Encoder.built

    def overtaken(*arguments):
        monkeypatch.undo()
        Context().run(copy.edit, 2, a=200)  # as someone else, and not as the builder's code
        Context().run(copy.builder.run)
        monkeypatch.setattr(TemplateRun, "finalize", lambda _: 1 / 0)
        return encode(*arguments)

    copy.edit(2, a=100)
    monkeypatch.setattr(Encoder, "built", overtaken)
    with pytest.raises(ZeroDivisionError):
        copy.builder.run()
    monkeypatch.undo()
    assert contents(copy.target)[2] == 100
    assert copy.run("was written by something other").built == 1


@pytest.mark.parametrize("kind", ["map", "flat", "group", "mapreduce"])
def test_a_failure_outlasts_its_place_in_the_feed(kind, sqlite):
    case = Case(kind, sqlite)
    case.options["retry_failed"] = False
    case.builder.run()
    case.edit(4, a=-1)
    for expected in [(1, 0), (0, 1)]:
        report = case.builder.run()
        assert (report.failed, report.failed_earlier) == expected
        assert not report.ok
    case.edit(4, a=1)
    case.run()


def test_a_lost_failure_log_hides_nothing(copy):
    copy.edit(4, a=-1)
    copy.builder.run(max_failures=1)
    copy.target.sibling("_failures", "entry").remove_docs({})
    assert copy.builder.plan().to_build == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_source_is_compared_by_content(kind, replicated, caplog):
    case = Case(kind, replicated)
    case.builder.run()
    dump = list(case.source.query())
    case.source._collection.drop()
    case.source.update([doc | {"a": 50} if doc["k"] == 4 else doc for doc in dump])
    with caplog.at_level(logging.WARNING):
        assert case.run("by content, because the position").built == 1
    assert "dropped, renamed or restored" in caplog.text
    case.source.remove_docs({"k": 4})
    case.run()


@pytest.mark.parametrize("event", ["reload", "drop the target"])
def test_a_position_that_is_taken_right_after_a_reload_or_a_drop_holds(replicated, event):
    case = Case("map", replicated)
    case.builder.run()
    if event == "reload":
        source = case.source._collection
        source.aggregate([{"$set": {"a": 70}}, {"$out": source.name}])
    else:
        case.target._collection.drop()
    assert case.run("by content, because the position").built == 9


@pytest.mark.parametrize("kind", ["map", "flat", "mapreduce"])
def test_a_failed_item_holds_back_no_removal_and_causes_no_scan(kind, make):
    case = Case(kind, make)
    case.options["delete_orphans"] = True
    case.builder.run()
    case.edit(4, a=-1)
    case.source.remove_docs({"k": 0})
    for deleted in [int(kind != "mapreduce"), 0]:
        report = case.builder.run()
        assert (report.ok, report.deleted) == (False, deleted)
        assert case.builder.plan().method == f"{FROM_FEEDS}: 0 changed documents"
    case.edit(4, a=1)
    report = case.builder.run()
    assert (report.ok, report.orphans, report.deleted) == (True, 0, 0)
    assert case.target.count({"_build.orphaned": {"$ne": None}}) == 0
    assert case.run("").built == 0


def test_a_full_run_repairs_what_a_plain_one_would(copy):
    copy.target.update({"k": 1, "a": "typed by hand"})
    assert copy.run("scanned", full=True).built == 9


def test_a_long_feed_gives_way_to_a_scan(local, monkeypatch):
    monkeypatch.setattr(limits, "LEAST_CHANGES", 2)
    for k in range(6):
        local.edit(k, a=20 + k)
    local.run("would take longer")


def test_a_changed_query_scans_and_still_sees_edits(local):
    local.edit(1, a=50)
    local.options["query"] = {"k": {"$in": list(range(7))}}
    local.run("query has changed")


@pytest.mark.parametrize(
    ("now", "name"), [("$$NOW", "$$NOW"), ({"$currentDate": {}}, "$currentDate")]
)
def test_a_query_that_depends_on_the_clock_scans(replicated, now, name):
    case = Case("map", replicated)
    case.options["query"] = {"$expr": {"$lt": ["$last_updated", now]}}
    case.builder.run()
    case.edit(1, a=50)
    plan = case.builder.plan()
    assert f"the query has {name}," in plan.method
    assert (plan.to_build, plan.unchanged) == (1, 8)


@pytest.mark.parametrize(
    ("options", "method", "changed"),
    [({}, "by content", [1, 2]), ({"compare_content": False}, "scanned by last_updated", [2])],
)
def test_stores_without_a_feed_are_scanned(mongo, options, method, changed):
    case = Case("map", mongo)
    case.options |= options
    case.builder.run()
    case.edit(1, a=50)
    case.edit(2, a=50, last_updated=datetime(2025, 1, 1))
    plan = case.builder.plan()
    assert method in plan.method
    assert "not part of a replica set" in plan.method
    assert plan.samples == {"changed": changed}
    assert not [name for name in case.target._collection.index_information() if "from" in name]


def test_a_source_with_a_feed_helps_a_target_without_one(copy, tmp_path):
    copy.target = JSONStore(tmp_path / "target.json", read_only=False, key="k")
    copy.builder.run()
    copy.edit(1, a=50)
    assert copy.builder.run().built == 1


def test_a_member_leaves_a_group_with_too_many_to_list(sqlite, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINKS", 2)
    case = Case("group", sqlite)
    case.builder.run()
    assert len(case.target.query_one()["_build"]["from"]) == 1
    case.source.remove_docs({"k": 4})
    assert case.run().built == 1


def test_an_archived_group_goes_when_its_member_returns_to_another(sqlite):
    case = Case("group", sqlite)
    case.options["archive"] = True
    case.source.update(document(20, g=7))
    case.builder.run()
    case.source.remove_docs({"k": 20})
    assert [case.builder.run().orphans for _ in range(2)] == [1, 1]
    case.source.update(document(20, g=0))
    report = case.run()
    assert (report.deleted, report.orphans) == (1, 0)


def test_failures_upstream_stay_counted(copy, sqlite):
    second = Copy(copy.target, sqlite("second", key="k"))
    second.run()
    copy.source.update(document(20, a=-1))
    copy.builder.run(max_failures=1)
    assert [second.run().left_out for _ in range(2)] == [1, 1]
    copy.edit(20, a=1)
    copy.builder.run()
    assert second.run().left_out == 0
