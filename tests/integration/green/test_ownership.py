import re
from functools import partial

import pytest

from prefect_builders import ConfigurationError, FlatMapBuilder, Lookup
from prefect_builders.dataflow import BuilderNode, DataFlow, Pipeline
from prefect_builders.incremental.manifest.listing import list_together
from prefect_builders.incremental.manifest.queries import differ_only_in_bounds
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import EnvSecret, MemoryStore, MongoStore, SQLiteStore
from tests.support.shop import DAY, THEN, column, contents, docs, edit
from tests.support.templates import Map, by_key, total

# The join of these tests turns its query into a list of keys, which has no bounds.
NOT_JOINS = ["map", "group", "flat map", "map-reduce"]


def window(first, last):
    return {"k": {"$gte": first, "$lte": last}}


def refused(builder, words, **options):
    before = contents(builder.target)
    with pytest.raises(ConfigurationError, match=words):
        builder.run(**options)
    assert contents(builder.target) == before


def test_a_builder_does_not_need_the_logins_of_those_listed_with_it(make, pair):
    source, target = pair
    far = MongoStore("shop", "target", uri=EnvSecret("UNSET_IN_THIS_TEST"), key="k")
    list_together([first := make(source, target, name="other", query=window(0, 1))])
    first.run()
    mine = make(source, target, query=window(2, 5))
    list_together([mine, make(source, far), make(far, target, name="other")])
    assert mine.run().ok
    assert total(target) == 21


@pytest.mark.parametrize("kind", NOT_JOINS)
def test_what_leaves_a_moving_query_is_an_orphan(make, pair):
    totals = []
    for first in range(4):
        assert make(*pair, query=window(first, first + 2)).run().ok
        totals.append(total(pair[1]))
    assert totals == [6, 9, 12, 15]


@pytest.mark.parametrize("kind", NOT_JOINS)
def test_a_window_may_jump_with_the_default_name(make, pair):
    make(*pair, query=window(0, 1)).run()
    assert make(*pair, query=window(4, 5)).run().ok
    assert total(pair[1]) == 11


@pytest.mark.parametrize("kind", NOT_JOINS)
def test_a_window_that_jumps_on_a_shared_target_needs_a_name(make, pair):
    for first in (0, 1):
        assert make(*pair, query=window(first, first + 1), shares_target=True).run().ok
    refused(make(*pair, query=window(4, 5), shares_target=True), "name= of its own")


@pytest.mark.parametrize(
    "query",
    [None, {"k": {"$gte": 0}}, window(0, 3) | {"g": 1}, {"k": {"$in": [0, 1]}}],
    ids=["none", "one bound", "a condition", "a list"],
)
def test_another_query_needs_a_name_or_take_over(pair, query):
    Map(*pair, query=window(0, 3)).run()
    refused(Map(*pair, query=query), "--take-over.*name= of its own.*shares_target=True")
    assert Map(*pair, query=query).run(take_over=True).ok
    assert total(pair[1]) == sum(doc["a"] for doc in pair[0].query(query))


@pytest.mark.parametrize(
    ("before", "now", "same"),
    [
        ({"$or": [{"k": {"$gt": 1}}, {"g": 1}]}, {"$or": [{"k": {"$gt": 2}}, {"g": 1}]}, True),
        ({"$expr": {"$gt": ["$k", 1]}}, {"$expr": {"$gt": ["$k", 2]}}, True),
        ({"$expr": {"$gt": ["$k", 1]}}, {"$expr": {"$gt": ["$a", 1]}}, False),
        ({"k": {"$lt": 3}}, {"k": {"$gte": 3}}, False),
        ({"g": {"$eq": 0}}, {"g": {"$eq": 1}}, False),
        ({"g": {"$in": [0]}}, {"g": {"$in": [1]}}, False),
    ],
)
def test_only_the_values_of_comparisons_are_bounds(before, now, same):
    assert differ_only_in_bounds(before, now) is same


def test_a_builder_with_a_name_may_change_its_query_and_its_source(make, pair, store):
    make(*pair, query={"g": 0}, name="mine").run()
    assert make(*pair, query={"g": 1}, name="mine").run().ok
    assert total(pair[1]) == 12
    other = store("other", key="k")
    other.update({"k": 10, "a": 100, "g": 0})
    assert make(other, pair[1], name="mine").run().ok
    assert total(pair[1]) == 100


def test_a_renamed_builder_never_forgets_its_documents(make, pair):
    make(*pair).run()
    renamed = make(*pair, name="renamed").run()
    assert (renamed.built, renamed.mapped) == (0, 0)
    pair[0].remove_docs({})
    pair[0].update([{**doc, "last_updated": "2024-1-1"} for doc in docs(5)])
    assert make(*pair, factor=2, name="renamed").run().ok
    assert total(pair[1]) == 30


def test_a_rename_with_an_edit_is_refused_until_it_takes_over(make, pair):
    make(*pair).run()
    pair[0].remove_docs({"k": 5})
    refused(make(*pair, factor=2, name="renamed"), "--take-over")
    assert make(*pair, factor=2, name="renamed").run(take_over=True).ok
    assert make(*pair, factor=2, name="renamed").run().built == 0
    assert total(pair[1]) == 30


@pytest.mark.parametrize("kind", ["map", "group", "join", "map-reduce"])
def test_two_builders_do_not_erase_each_other(make, pair):
    make = partial(make, shares_target=True)
    make(*pair, name="x", query=window(0, 3)).run()
    refused(make(*pair, factor=2, name="y", query=window(2, 5)), "that 'x.*--take-over")
    make(*pair, factor=2, name="y", query=window(2, 5)).run(take_over=True)
    assert total(pair[1]) == 3 + 2 * 18
    refused(make(*pair, name="x", query=window(0, 3)), "that 'y")


@pytest.mark.parametrize("kind", ["map", "group", "join", "map-reduce"])
@pytest.mark.parametrize("shares", [False, True])
def test_taking_over_from_a_chosen_name_with_the_same_query_leaves_no_ghosts(make, pair, shares):
    make = partial(make, shares_target=shares)
    make(*pair, name="x").run()
    pair[0].remove_docs({"k": 5})
    refused(make(*pair, factor=2, name="y"), "--take-over")
    assert make(*pair, factor=2, name="y").run(take_over=True).ok
    assert total(pair[1]) == 30


def test_a_document_that_fails_in_a_take_over_is_the_new_builders(pair, monkeypatch):
    Map(*pair, name="x").run()
    monkeypatch.setenv("BROKEN", "5")
    assert not Map(*pair, factor=2, name="y").run(take_over=True).ok
    pair[0].remove_docs({"k": 5})
    assert Map(*pair, factor=2, name="y").run().ok
    assert total(pair[1]) == 30


def test_a_document_passes_to_another_builder_that_is_not_listed(pair):
    def half(g):
        return Map(*pair, name=f"g{g}", query={"g": g}, shares_target=True)

    for g in (0, 1):
        half(g).run()
    edit(pair[0], 2, g=1)
    assert half(1).run().built == 1
    assert half(0).run().orphans == 0


def test_builders_listed_together_need_no_names(make, pair):
    for _ in range(2):
        Pipeline([make(*pair, query=window(0, 2)), make(*pair, query=window(3, 5))]).execute()
    assert make(*pair, query=window(0, 2)).run().built == 0
    assert total(pair[1]) == 21


@pytest.mark.parametrize("kind", NOT_JOINS)
def test_listed_namesakes_keep_their_own_documents_as_their_windows_move(make, pair):
    Pipeline([make(*pair, query=window(0, 1)), make(*pair, query=window(3, 4))]).execute()
    moved = [make(*pair, query=window(4, 5)), make(*pair, query=window(1, 2))]
    Pipeline(moved)
    reports = [builder.run() for builder in moved]
    assert [report.mapped or report.built for report in reports] == [1, 1]
    assert total(pair[1]) == 16


def test_builders_that_are_only_made_together_are_not_listed(make, pair):
    first, second = (make(*pair, name=f"g{g}", query={"g": g}) for g in (0, 1))
    first.run()
    refused(second, "'g0', which 'g1' is not listed with.*--take-over.*shares_target=True")


def test_the_builders_of_a_dataflow_are_listed_together(pair):
    dataflow = DataFlow("halves")
    for g in (0, 1):
        dataflow.add_node(BuilderNode(f"g{g}", Map(*pair, name=f"g{g}", query={"g": g})))
    dataflow.select("g1").execute()
    dataflow.select("g0").execute()
    assert total(pair[1]) == 21


def test_each_builder_must_say_that_it_shares_the_target(make, pair):
    def half(g, **settings):
        return make(*pair, name=f"g{g}", query={"g": g}, **settings)

    half(0).run()
    refused(half(1, shares_target=True), "run the older first")
    assert half(0, shares_target=True).run().built == 0
    refused(half(1), "shares_target=True")
    assert half(1, shares_target=True).run().ok
    assert total(pair[1]) == 21
    refused(half(0), "shares_target=True")


def test_shares_target_can_be_a_class_attribute_and_must_be_a_flag(pair):
    class Tenant(Map):
        shares_target = True

    assert all(Tenant(*pair, name=f"g{g}", query={"g": g}).run().ok for g in (0, 1))
    with pytest.raises(ConfigurationError, match="True or False, not 'no'"):
        Map(*pair, shares_target="no")


def test_a_builder_on_a_shared_target_can_be_renamed(make, pair):
    for g in (0, 1):
        make(*pair, name=f"g{g}", query={"g": g}, shares_target=True).run()
    report = make(*pair, name="odd", query={"g": 1}, shares_target=True).run()
    assert (report.built, report.mapped, total(pair[1])) == (0, 0, 21)


def test_a_builder_that_left_no_documents_is_in_no_ones_way(make, pair):
    make(*pair, name="nothing", query={"k": {"$in": [99]}}).run()
    assert make(*pair, name="all").run().ok


def test_a_map_reduce_is_refused_before_it_maps(pair):
    Map(*pair).run()
    with pytest.raises(ConfigurationError, match="not listed with"):
        by_key(*pair).plan()


def test_a_pipeline_refuses_two_builders_that_nothing_tells_apart(pair):
    with pytest.raises(ConfigurationError, match="Give each a name="):
        Pipeline([Map(*pair), Map(*pair, factor=2)])


def test_a_file_refuses_the_second_of_two_builders_that_nothing_tells_apart(make, pair):
    for _ in range(2):
        first, second = make(*pair), make(*pair, factor=2)
        list_together([first, second])
        assert first.run().ok
        refused(second, "Give each a name=")
    assert second.run(take_over=True).ok
    assert total(pair[1]) == 42


def test_one_version_does_not_make_two_builders_the_same(pair):
    def tagged(name):
        tag = {"x": lambda doc: [{"by": "x"}], "y": lambda doc: [{"by": "y"}]}[name]
        return FlatMapBuilder.from_function(tag, *pair, name=name, version=1, shares_target=True)

    assert [tagged(name).run().built for name in "xyxy"] == [6, 6, 0, 0]
    assert [pair[1].count({"by": name}) for name in "xy"] == [6, 6]


def test_a_builder_with_a_version_can_be_renamed(make, pair):
    make(*pair, name="x", version=1).run()
    assert make(*pair, name="y", version=1).run().built == 0


@pytest.mark.parametrize("declared", [True, False])
def test_builders_that_look_into_different_stores_are_different(pair, store, declared):
    def translating(name):
        words = store(name, key="k")
        words.update([{"k": k, "by": name} for k in range(6)])
        if not declared:
            return FlatMapBuilder.from_function(
                lambda _: [{"by": words.query_one()["by"]}], *pair, name=name, shares_target=True
            )
        lookups = {"word": Lookup(words, on="k")}
        return FlatMapBuilder.from_function(
            lambda _, word: [{"by": word["by"]}],
            *pair,
            name=name,
            lookups=lookups,
            shares_target=True,
        )

    assert [translating(name).run().built for name in "xyxy"] == [6, 6, 0, 0]
    assert [pair[1].count({"by": name}) for name in "xy"] == [6, 6]


def test_unnamed_map_reduces_with_their_own_keys_do_not_harm_each_other(pair):
    def counting(g):
        def emit(doc):
            yield f"g{g}", 1

        return MapReduceBuilder(*pair, [emit], lambda k, ones: {"a": sum(ones)}, query={"g": g})

    counting(0).run()
    refused(counting(1), "name= of its own")
    for _ in range(2):
        Pipeline([counting(0), counting(1)]).execute()
    assert column(pair[1], "a") == {"g0": 3, "g1": 3}


def test_named_flat_maps_that_leave_their_keys_to_us_are_both_kept(pair):
    def tagged(name):
        return FlatMapBuilder.from_function(
            lambda doc: [{"by": name}], *pair, name=name, shares_target=True
        )

    assert [tagged(name).run().built for name in "xyxy"] == [6, 6, 0, 0]
    assert [pair[1].count({"by": name}) for name in "xy"] == [6, 6]


@pytest.mark.parametrize("name", [None, "totals"])
@pytest.mark.parametrize("kind", ["map", "group", "flat map", "join"])
def test_a_map_reduce_can_replace_another_template_and_be_replaced_by_it(make, pair, name):
    def emit(doc):
        yield f"g{doc['g']}", doc["a"]

    def totals():
        return MapReduceBuilder(*pair, [emit], lambda k, some: {"a": sum(some)}, name=name)

    make(*pair, name=name).run()
    for successor in (totals, lambda: make(*pair, name=name), totals):
        refused(successor(), "--take-over")
        assert successor().run(take_over=True).ok
        assert (successor().run().built, total(pair[1])) == (0, 21)


def test_another_source_could_be_a_second_builders(make, pair, store):
    make(*pair).run()
    refunds = store("refunds", key="k")
    refunds.update([doc | {"last_updated": THEN + 9 * DAY} for doc in docs()])
    refused(make(refunds, pair[1]), "name= of its own")


def test_a_source_in_memory_may_lose_documents(make, pair):
    for count in (6, 5, 2):
        source = MemoryStore(key="k")
        source.update(docs(count))
        assert make(source, pair[1]).run().ok
        assert total(pair[1]) == sum(range(count + 1))


def test_listed_namesakes_may_read_two_sources_in_memory(make, pair):
    for last in (6, 5):
        low, high = MemoryStore(key="k"), MemoryStore(key="k")
        low.update(docs(3))
        high.update(docs(last)[3:])
        Pipeline([make(low, pair[1]), make(high, pair[1])]).execute()
    assert total(pair[1]) == 15


def test_a_source_in_memory_may_be_made_again_with_new_dates(make, pair):
    for days in range(2):
        source = MemoryStore(key="k")
        source.update([doc | {"last_updated": THEN + days * DAY} for doc in docs()])
        assert make(source, pair[1]).run().ok
    assert total(pair[1]) == 21


@pytest.mark.parametrize("kind", ["map", "flat map", "map-reduce"])
def test_queries_for_two_tags_that_share_a_document_could_be_two_builders(make, pair):
    pair[0].update(
        [doc | {"tags": list("xxxxyy"[doc["k"]] + "xxxyyy"[doc["k"]])} for doc in docs()]
    )
    make(*pair, query={"tags": "x"}).run()
    refused(make(*pair, query={"tags": "y"}), "name= of its own")


def test_a_window_moves_beside_a_condition_that_bson_spells_otherwise(pair):
    pair[0].update([doc | {"kind": "order"} for doc in docs()])
    for first in range(2):
        assert Map(*pair, query=window(first, first + 2) | {"kind": re.compile("^o")}).run().ok
    assert total(pair[1]) == 9


def test_a_refusal_names_the_builders_and_the_target_that_the_user_made(make, pair):
    make(*pair).run()
    with pytest.raises(ConfigurationError) as caught:
        make(*pair, factor=2, name="renamed").run()
    assert f"{pair[1].name} " in str(caught.value)
    assert not re.search("_pairs| (map|reduce)\\b", str(caught.value))


@pytest.mark.parametrize("kind", ["map", "join", "map-reduce"])
def test_documents_that_no_builder_wrote_are_not_replaced(make, pair):
    pair[1].update([{"k": k, "name": "a customer"} for k in (1, 4, 9)])
    refused(make(*pair), r"2 documents .* no builder wrote, under keys such as 1, 4\. ")
    assert make(*pair).run(take_over=True).ok
    assert (total(pair[1]), pair[1].query_one({"k": 9})["name"]) == (21, "a customer")


def test_a_swapped_source_and_target_are_refused(pair):
    Map(*pair).run()
    refused(Map(*reversed(pair)), "no builder wrote")


def test_a_flat_map_spares_documents_under_the_keys_that_it_chooses(pair):
    pair[1].update({"k": "out 1", "name": "a customer"})
    builder = FlatMapBuilder.from_function(lambda doc: [{"k": f"out {doc['k']}"}], *pair)
    report = builder.run()
    assert (report.built, report.failed) == (5, 1)
    assert "--take-over" in report.failures[0].error
    assert pair[1].query_one({"k": "out 1"})["name"] == "a customer"
    assert builder.run(take_over=True).built == 1


@pytest.mark.parametrize("kind", ["map", "flat map", "join", "map-reduce"])
def test_the_target_follows_another_source_with_the_same_dates(make, pair, store):
    make = partial(make, name="mine")
    make(*pair).run()
    other = store("other", key="k")
    other.update([{**doc, "a": 10} if doc["k"] == 0 else doc for doc in pair[0].query()])
    assert "content was compared" in make(other, pair[1]).plan().notes[0]
    report = make(other, pair[1]).run()
    assert (report.built, total(pair[1])) == (1, 30)
    assert make(other, pair[1]).plan().notes == ()


@pytest.mark.parametrize("kind", ["map", "group", "flat map", "join"])
def test_moving_both_stores_rebuilds_nothing(make, pair, store):
    make(*pair).run()
    moved = store("moved source", key="k"), store("moved target", key="k")
    for old, new in zip(pair, moved, strict=True):
        new.update(list(old.query()))
    assert [make(*moved).run().built for _ in range(2)] == [0, 0]


def test_a_project_folder_can_be_moved(make, tmp_path):
    def run(folder):
        source, target = (SQLiteStore(folder / "x.db", name, key="k") for name in "st")
        with source, target:
            if not source.count():
                source.update(docs())
            return make(source, target).run()

    (tmp_path / "here").mkdir()
    run(tmp_path / "here")
    (tmp_path / "here").rename(tmp_path / "there")
    assert run(tmp_path / "there").ok


def test_another_key_field_is_refused_until_it_takes_over(make, pair, store):
    make(*pair).run()
    count, rekeyed = pair[1].count(), store("target", key="id")
    with pytest.raises(ConfigurationError, match="another key field"):
        make(pair[0], rekeyed).run()
    assert make(pair[0], rekeyed).run(take_over=True).ok
    assert (rekeyed.count(), total(rekeyed)) == (count, 21)


def test_a_lost_manifest_costs_nothing(make, pair):
    make(*pair, name="mine").run()
    pair[1].sibling("_manifest", "owner").remove_docs({})
    pair[0].remove_docs({"k": 5})
    assert make(*pair, name="mine").run().built == 0
    assert total(pair[1]) == 15


def test_an_update_targets_that_drops_the_mark_still_follows_edits(pair):
    class Plain(Map):
        def update_targets(self, items):
            self.target.update([{"k": item["k"], "a": item["a"]} for item in items])

    assert [Plain(*pair, factor=factor).run().built for factor in (1, 1, 2)] == [6, 0, 6]
