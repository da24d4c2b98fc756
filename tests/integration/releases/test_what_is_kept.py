"""What a release must not lose, and the side stores that must stay writable."""

import pytest
from bson import ObjectId

from prefect_builders import SKIP, CopyBuilder, MapBuilder
from prefect_builders.dataflow import Pipeline
from prefect_builders.stores import MemoryStore
from tests.support.templates import MAKERS, Group, Map, total

KINDS = pytest.mark.parametrize("kind", ["map", "flat map", "map-reduce"])


def test_a_memory_store_with_releases_takes_skips_and_equal_results():
    source = MemoryStore(key="k")
    target = MemoryStore(key="k")
    source.update([{"k": k, "a": k} for k in range(4)])

    def builder(function):
        return MapBuilder.from_function(function, source, target, name="odd", staged=True)

    builder(lambda item: {"odd": item["a"] % 2}).run()
    only_odd = builder(lambda item: {"odd": 1} if item["a"] % 2 else SKIP)
    assert only_odd.run().ok
    source.update([{"k": 1, "a": 3}, {"k": 3, "a": 4}])
    assert only_odd.run().same == 1
    assert target.distinct("k") == [1]


@pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)
@pytest.mark.parametrize("kind", ["map", "flat map"])
def test_an_orphan_that_a_release_takes_away_is_among_the_removed(kind, source, target):
    old, new = (MAKERS[kind](source, target, factor) for factor in (1, 10))
    old.run()
    source.delete([5])
    new.run(stage=True)
    new.publish()
    assert total(target) == 150
    removed = target.sibling("_removed", target.key)
    assert sum(document["a"] for document in removed.query()) == 6


@KINDS
def test_publishing_an_archive_keeps_the_last_version_of_a_deleted_item(kind, source, target):
    old, new = (MAKERS[kind](source, target, factor, archive=True) for factor in (1, 2))
    old.run()
    new.run(stage=True)
    source.update({"k": 5, "a": 100, "g": 0})
    old.run()
    source.delete([5])
    new.publish()
    assert total(target) == 30 + 100


@KINDS
def test_a_rollback_keeps_the_orphans_that_no_run_has_marked_yet(kind, source, target):
    old, new = (MAKERS[kind](source, target, factor, archive=True) for factor in (1, 2))
    old.run()
    new.run(stage=True)
    new.publish()
    source.update([{"k": k, "a": 100, "g": 0} for k in (4, 5, 6, 7)])
    new.run()
    source.delete([5, 6])
    old.rollback()
    old.run()
    assert total(target) == 10 + 2 * 100 + 2 * 200


@pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)
def test_documents_keep_ids_of_any_type(source, target):
    def version(function):
        return MapBuilder.from_function(function, source, target, name="m", staged=True)

    ids = ["text", 1, 2.5, {"a": 1}, b"bytes", ObjectId()]
    target.update([{"_id": each, "k": k} for k, each in enumerate(ids)])
    assert version(lambda item: {"a": 1}).run(take_over=True).ok
    assert version(lambda item: {"a": 2}).run().ok
    found = [(each["_id"], each["a"]) for each in target.query(sort={"k": 1})]
    assert found == [(each, 2) for each in ids]


def test_an_item_that_the_release_skips_is_no_orphan(source, target):
    def version(function):
        return MapBuilder.from_function(function, source, target, name="m", staged=True)

    version(lambda item: {"a": 1}).run()
    assert version(lambda item: {"a": 1} if item["k"] else SKIP).run().ok
    assert (total(target), target.sibling("_removed", "k").count()) == (5, 0)


def chain_to_an_archive(store, source, kind):
    """Return the archive, and what makes the pipeline source -> first -> groups -> archive."""
    first, groups, archive = store("first", key="k"), store("groups"), store("archive")

    def make(factor):
        return Pipeline(
            [
                MAKERS[kind](source, first, factor, name="first"),
                Group(first, groups, by="a", name="groups"),
                CopyBuilder(groups, archive, archive=True),
            ]
        )

    return archive, make


@KINDS
def test_a_rollback_keeps_an_archive_s_item_whose_source_is_yet_to_go(kind, store, source):
    def totals():
        return {document["total"] for document in archive.query()}

    archive, version = chain_to_an_archive(store, source, kind)
    version(1).run()
    version(10).run(stage=True)
    version(10).publish()
    source.update([{"k": 6, "a": 100, "g": 0}, {"k": 7, "a": 300, "g": 0}])
    version(10).run()
    source.delete([6])
    version(1).rollback()
    assert totals() - {0} == {1, 2, 3, 4, 5, 6, 1000}
    assert version(1).run().ok
    assert totals() - {0} == {1, 2, 3, 4, 5, 6, 1000, 300}


@pytest.mark.parametrize("step", ["publish", "rollback"])
def test_a_swap_keeps_the_last_version_of_an_item_downstream(step, store, source, target):
    def version(factor):
        return Pipeline([Map(source, first, factor), Map(first, target, archive=True)])

    first = store("first", key="k")
    version(1).run()
    version(2).run(stage=True)
    live, incoming = 1, 2
    if step == "rollback":
        version(2).publish()
        live, incoming = 2, 1
    source.update({"k": 5, "a": 100, "g": 0})
    version(live).run()
    source.delete([5])
    getattr(version(2), step)()
    assert version(incoming).run().ok
    assert total(target) == 15 * incoming + 100 * live


def test_what_a_rollback_takes_from_an_archive_is_among_the_removed(source, target):
    old, new = (Map(source, target, factor, archive=True) for factor in (1, 2))
    old.run()
    new.run(stage=True)
    new.publish()
    source.update({"k": 6, "a": 100, "g": 0})
    new.run()
    new.rollback()
    source.delete([6])
    old.run()
    assert total(target) == 21
    assert [each["a"] for each in target.sibling("_removed", "k").query()] == [200]
