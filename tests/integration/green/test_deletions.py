import pytest

from prefect_builders import SKIP, ConfigurationError, GroupBuilder, MapBuilder
from prefect_builders.dataflow import Pipeline
from prefect_builders.engine.options import Options
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.engine.steps.process import process
from tests.support.shop import THEN, Sum, column, docs, edit
from tests.support.templates import Map, total


def test_an_orphan_is_marked_and_left_out_downstream(any_store):
    source, copies, sums = (any_store(n, key=k) for n, k in zip("abc", "kkg", strict=True))
    source.update(docs())

    def build(**settings):
        Map(source, copies, **settings).run()
        Sum(copies, sums).run()
        return column(sums, "sum")

    build()
    source.remove_docs({"k": 2})
    assert build(delete_orphans=False) == {0: 6, 1: 12}
    assert copies.query_one({"k": 2})["a"] == 3
    assert copies.distinct("k", {"_build.orphaned": {"$ne": None}}) == [2]
    assert build(archive=True) == {0: 9, 1: 12}
    assert build(delete_orphans=False) == {0: 6, 1: 12}
    source.update(docs())
    assert build(delete_orphans=False) == {0: 9, 1: 12}


def test_an_archive_outlives_its_sources(make, pair):
    make(*pair, archive=True).run()
    pair[0].remove_docs({"k": 2})
    assert make(*pair, archive=True).run().ok
    assert total(pair[1]) == 21


def test_an_archive_deletes_nothing(pair):
    with pytest.raises(ConfigurationError, match="archive=True keeps"):
        Map(*pair, archive=True, delete_orphans=True)


def test_an_attribute_that_happens_to_be_called_archive_is_refused(pair):
    builder = Map(*pair)
    builder.archive = "old orders"
    with pytest.raises(ConfigurationError, match="rename it"):
        builder.run()


@pytest.mark.parametrize("deleting", [None, False, True])
def test_a_half_restored_source_stops_the_run(make, sqlite, deleting):
    pair = sqlite("source", key="k"), sqlite("target", key="k")
    pair[0].update(docs(120))
    builder = make(*pair, delete_orphans=deleting)
    builder.run()
    pair[0].remove_docs({"k": {"$gte": 10}})
    assert "--allow-deletes" in builder.plan().notes[-1]
    with pytest.raises(ConfigurationError, match=r"110 of its 120 items.*Nothing was changed"):
        builder.run()
    assert total(pair[1]) == 7260
    assert builder.run(allow_deletes=True).ok
    assert builder.run().ok
    assert total(pair[1]) == 55


@pytest.mark.parametrize(("left", "limit"), [(150, 0.5), (10, 1)])
def test_removals_within_max_delete_go_through(sqlite, left, limit):
    pair = sqlite("source", key="k"), sqlite("target", key="k")
    pair[0].update(docs(300))
    Map(*pair).run()
    pair[0].remove_docs({"k": {"$gte": left}})
    assert Map(*pair, max_delete=limit).run().moved == 300 - left
    assert pair[1].count() == left


def meddling(pair, at, action):
    def copy(doc):
        if doc["k"] == at:
            action()
        return {"a": doc["a"]}

    return MapBuilder.from_function(copy, *pair, version=1, untracked=["function"])


def test_a_source_that_is_dropped_during_a_run_is_an_error(mongo):
    pair = mongo("source", key="k"), mongo("target", key="k")
    pair[0].update(docs())
    with pytest.raises(ConfigurationError, match="does not exist"):
        meddling(pair, 0, pair[0]._collection.drop).run(chunks=2)


def test_an_item_that_goes_during_a_run_is_accounted_for(pair):
    meddling(pair, None, None).run()
    report = meddling(pair, 0, lambda: pair[0].remove_docs({"k": 5})).run(full=True, chunks=2)
    assert (report.ok, report.built, report.gone, report.moved) == (True, 5, 1, 1)
    assert total(pair[1]) == 15


def test_a_source_that_is_emptied_during_a_run_fails_it(sqlite):
    pair = sqlite("source", key="k"), sqlite("target", key="k")
    pair[0].update(docs(200))
    report = meddling(pair, 0, lambda: pair[0].remove_docs({})).run(chunks=4, max_failures=200)
    assert not report.ok
    assert "the source shrank during the run" in report.errors[0]


def test_a_group_that_is_refilled_during_a_run_is_not_deleted(pair):
    source, target = pair

    class Refilling(GroupBuilder):
        def unary_function(self, items):
            if items[0]["a"] == 50:
                source.update({"k": 9, "a": 7, "g": 1, "last_updated": THEN})
            return {"sum": sum(item["a"] for item in items)}

    builder = Refilling(source, target, ["g"], delete_orphans=True, version=1)
    builder.run()
    source.remove_docs({"g": 1})
    edit(source, 0, a=50)
    assert (builder.run().deleted, target.count()) == (0, 2)
    builder.run()
    assert column(target, "sum", by="g") == {0: 58, 1: 7}


def test_a_missing_source_is_an_error_unless_it_is_yet_to_be_built(make, pair, store):
    middle = store("middle", key="k")
    with pytest.raises(ConfigurationError, match="middle does not exist"):
        make(middle, pair[1]).plan()
    first, second = Map(pair[0], middle), make(middle, pair[1])
    Pipeline([first, second])
    assert (first.plan().to_build, second.plan().to_build) == (6, 0)
    with pytest.raises(ConfigurationError, match="middle does not exist"):
        second.run()
    assert not pair[1].exists()


@pytest.mark.parametrize("deleting", [None, True])
def test_a_unique_value_passes_from_a_deleted_document_to_a_new_one(pair, deleting):
    source, target = pair
    Map(*pair).run()
    assert target.ensure_index("a", unique=True)
    source.remove_docs({"k": 2})
    source.update({"k": 9, "a": 3, "g": 0})
    marking = Map(*pair, delete_orphans=False).run()
    assert "leave out delete_orphans=False" in marking.failures[0].error
    report = Map(*pair, delete_orphans=deleting).run()
    assert (report.ok, report.built, report.deleted, total(target)) == (True, 1, 1, 21)


def test_a_unique_value_passes_along_documents_in_any_order(pair):
    Map(*pair).run()
    assert pair[1].ensure_index("a", unique=True)
    for k in range(6):
        edit(pair[0], k, a=k + 2)
    assert Map(*pair).run(chunks=1).built == 6


def unless_hidden(doc):
    if doc.get("broken"):
        raise ValueError("broken")
    return SKIP if doc.get("hidden") else {"a": doc["a"]}


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("taker", [-1, 0])
@pytest.mark.parametrize("change", [{"hidden": True}, {"a": 50}])
def test_a_unique_value_passes_from_a_later_item_to_an_earlier_one(pair, change, taker, chunks):
    source, target = pair
    builder = MapBuilder.from_function(unless_hidden, *pair, retry_failed=False)
    builder.run()
    assert target.ensure_index("a", unique=True)
    source.update([{"k": taker, "a": 6}, {"k": 5, "a": 6} | change])
    report = builder.run(chunks=chunks)
    assert (report.ok, report.built, report.failed) == (True, 2, 0)
    assert target.distinct("k", {"a": 6}) == [taker]
    assert builder.run().built == 0


def test_a_further_pass_for_a_unique_value_leaves_real_failures_failed(pair):
    source, target = pair
    builder = MapBuilder.from_function(unless_hidden, *pair)
    builder.run()
    assert target.ensure_index("a", unique=True)
    source.update([{"k": 0, "a": 6}, {"k": 1, "a": 4}, {"k": 2, "broken": True}])
    source.update({"k": 5, "hidden": True})
    report = builder.run(chunks=4)
    assert (report.ok, report.built, report.failed, report.failed_earlier) == (False, 2, 2, 0)
    assert {failure.key for failure in report.failures} == {1, 2}


def test_a_unique_value_passes_between_the_chunks_of_a_run_in_steps(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    builder = MapBuilder.from_function(unless_hidden, source, target)
    builder.run()
    assert target.ensure_index("a", unique=True)
    source.update([{"k": 0, "a": 6}, {"k": 5, "hidden": True}])
    plan = prechunk(builder, Options(chunks=2, workers=1, retries=0))
    for chunk in (1, 2):
        process(builder, plan.run, chunk)
    report = finalize(builder, plan.run)
    assert (report.ok, report.built, target.distinct("k", {"a": 6})) == (True, 2, [0])
