"""What a release must not lose, and the side stores that must stay writable."""

import pytest

from prefect_builders import SKIP, MapBuilder
from prefect_builders.stores import MemoryStore
from tests.support.templates import MAKERS, total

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
