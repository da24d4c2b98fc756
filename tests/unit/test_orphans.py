from contextlib import closing

import pytest

from prefect_builders import ConfigurationError, CopyBuilder
from prefect_builders.incremental.manifest.listing import list_together
from tests.support.shop import Multiply, Sum, column, docs, edit


@pytest.fixture
def pair(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs())
    return source, target


def keys(store):
    return store.distinct("k")


def test_orphans_are_counted_or_deleted(pair):
    Multiply(*pair, query={"g": 0}).run()
    pair[0].remove_docs({"k": 0})
    edit(pair[0], 2, g=1)
    assert Multiply(*pair, query={"g": 0}, delete_orphans=False).run().orphans == 2
    assert Multiply(*pair, query={"g": 0}, delete_orphans=True).run().deleted == 2
    assert keys(pair[1]) == [4]


def test_a_build_with_no_results_leaves_an_empty_target(pair):
    assert Multiply(*pair, query={"g": 7}).run().built == 0
    assert (pair[1].exists(), pair[1].count()) == (True, 0)


def test_an_edited_query_rebuilds_nothing_and_removes_what_left(pair):
    Multiply(*pair, name="mine").run()
    builder = Multiply(*pair, name="mine", query={"k": {"$lt": 3}}, delete_orphans=True)
    report = builder.run()
    assert (report.built, report.deleted) == (0, 3)
    pair[0].remove_docs({"k": 1})
    assert builder.run().deleted == 1


def test_other_builders_documents_are_never_touched(pair, any_store):
    source, target = pair
    elsewhere = any_store("elsewhere", key="k")
    elsewhere.update({"k": 10, "a": 1})
    target.update({"k": 20, "by": "hand"})
    builders = [
        Multiply(source, target, query={"g": 0}, delete_orphans=True),
        Multiply(source, target, query={"k": {"$in": [1, 3]}}, delete_orphans=True),
        Multiply(elsewhere, target, delete_orphans=True),
        CopyBuilder(source, target, query={"k": 5}, delete_orphans=True),
    ]
    list_together(builders)
    assert [builder.run().built for builder in builders * 2] == [3, 2, 1, 1, 0, 0, 0, 0]
    source.remove_docs({"k": 1})
    assert [builder.run().deleted for builder in builders] == [0, 1, 0, 0]
    assert keys(target) == [0, 2, 3, 4, 5, 10, 20]


def test_a_document_moves_between_two_builders_of_one_target(pair):
    evens, odds = (Multiply(*pair, query={"g": g}, delete_orphans=True) for g in (0, 1))
    list_together([evens, odds])
    evens.run()
    odds.run()
    edit(pair[0], 2, g=1)
    assert (odds.run().built, evens.run().deleted) == (1, 0)
    assert column(pair[1], "g")[2] == 1


def test_a_mistyped_source_is_refused(pair, any_store):
    Multiply(*pair, name="mine").run()
    with pytest.raises(ConfigurationError, match="Check its name"):
        Multiply(any_store("suorce", key="k"), pair[1], name="mine", delete_orphans=True).run()
    assert pair[1].count() == 6


def test_a_dropped_source_is_refused_but_an_emptied_one_is_not(mongo):
    source, target = mongo("source", key="k"), mongo("target", key="k")
    source.update(docs())
    builder = Multiply(source, target, delete_orphans=True)
    builder.run()
    source._collection.drop()
    with pytest.raises(ConfigurationError, match="does not exist"):
        builder.run()
    source.update(docs())
    source.remove_docs({})
    assert builder.run().deleted == 6


@pytest.mark.parametrize("delete_orphans", [None, True])
def test_a_failed_item_holds_back_no_removal(pair, delete_orphans):
    builder = Multiply(*pair, delete_orphans=delete_orphans)
    builder.run()
    pair[0].remove_docs({"k": 0})
    edit(pair[0], 1, a=None)
    report = builder.run()
    assert (report.failed, report.deleted, report.orphans) == (1, 1, 0)
    assert keys(pair[1]) == [1, 2, 3, 4, 5]


def removed(target):
    with closing(target.sibling("_removed", target.key)) as store:
        return list(store.query())


def test_by_default_an_orphan_moves_out_whole(pair):
    source, target = pair
    builder = Multiply(source, target)
    builder.run()
    before = target.query_one({"k": 2})
    source.remove_docs({"k": 2})
    assert builder.plan().to_delete == 1
    report = builder.run()
    assert (report.deleted, report.moved, report.orphans) == (1, 1, 0)
    assert "1 moved to _removed" in report.summary()
    assert keys(target) == [0, 1, 3, 4, 5]
    [moved] = removed(target)
    assert moved["_build"].pop("orphaned")
    assert {name: moved[name] for name in before} == before


def test_a_key_that_is_removed_twice_keeps_its_last_version(pair):
    source, target = pair
    for a in (7, 8):
        source.update({"k": 9, "a": a, "g": 0})
        Multiply(source, target).run()
        source.remove_docs({"k": 9})
        Multiply(source, target).run()
    assert [(doc["k"], doc["a"]) for doc in removed(target)] == [(9, 16)]


def test_marked_orphans_move_out_once_the_builder_says_nothing(pair):
    Multiply(*pair).run()
    pair[0].remove_docs({"k": 2})
    assert Multiply(*pair, delete_orphans=False).run().orphans == 1
    assert (keys(pair[1]), removed(pair[1])) == ([0, 1, 2, 3, 4, 5], [])
    assert Multiply(*pair).run().moved == 1
    assert keys(pair[1]) == [0, 1, 3, 4, 5]


def test_deleted_orphans_leave_no_copy(pair):
    Multiply(*pair).run()
    pair[0].remove_docs({"k": 2})
    assert Multiply(*pair, delete_orphans=True).run().moved == 0
    assert removed(pair[1]) == []


def test_text_is_no_answer_for_delete_orphans(pair):
    with pytest.raises(ConfigurationError, match="Write True or False"):
        Multiply(*pair, delete_orphans="no")


def test_a_little_overlap_does_not_make_two_builders_one(pair, any_store):
    source, target = pair
    other = any_store("other", key="k")
    other.update(docs(12)[3:4] + docs(12)[10:])
    CopyBuilder(source, target, query={"k": {"$lte": 3}}, delete_orphans=True).run()
    with pytest.raises(ConfigurationError, match="name= of its own"):
        CopyBuilder(source, target, query={"k": {"$gte": 3}}, delete_orphans=True).run()
    with pytest.raises(ConfigurationError, match="name= of its own"):
        CopyBuilder(other, target, delete_orphans=True).run()
    assert keys(target) == [0, 1, 2, 3]


def test_a_name_tells_two_builders_of_one_class_apart(pair):
    Sum(*pair, by=["g"], name="by g", shares_target=True).run()
    assert Sum(*pair, by=["a"], name="by a", shares_target=True).run().deleted == 0
    assert pair[1].count() == 8
