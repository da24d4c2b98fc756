import re

import pytest

from prefect_builders import ConfigurationError, FlatMapBuilder, Lookup
from prefect_builders.dataflow import Pipeline
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import EnvSecret, MemoryStore, MongoStore
from tests.support.shop import DAY, THEN, column, contents, docs, edit
from tests.support.templates import Map, total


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
    listed = [make(source, target), make(source, far), make(far, target, name="other")]
    assert listed[0].run().ok


def test_what_leaves_a_moving_query_is_an_orphan(make, pair):
    totals = []
    for first in range(4):
        assert make(*pair, query=window(first, first + 2)).run().ok
        totals.append(total(pair[1]))
    assert totals == [6, 9, 12, 15]


def test_a_query_that_jumps_needs_a_name_or_take_over(make, pair):
    make(*pair, query=window(0, 1)).run()
    refused(make(*pair, query=window(4, 5)), "name= of its own.*--take-over")
    make(*pair, query=window(4, 5)).run(take_over=True)
    assert total(pair[1]) == 11
    make(*pair, query=window(4, 5), name="recent").run()
    make(*pair, query=window(2, 3), name="recent").run()
    assert total(pair[1]) == 7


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
    make(*pair, name="x", query=window(0, 3)).run()
    refused(make(*pair, factor=2, name="y", query=window(2, 5)), "that 'x.*--take-over")
    make(*pair, factor=2, name="y", query=window(2, 5)).run(take_over=True)
    assert total(pair[1]) == 3 + 2 * 18
    refused(make(*pair, name="x", query=window(0, 3)), "that 'y")


@pytest.mark.parametrize("kind", ["map", "group", "join", "map-reduce"])
def test_taking_over_from_a_chosen_name_with_the_same_query_leaves_no_ghosts(make, pair):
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
    for g in (0, 1):
        Map(*pair, name=f"g{g}", query={"g": g}).run()
    edit(pair[0], 2, g=1)
    assert Map(*pair, name="g1", query={"g": 1}).run().built == 1
    assert Map(*pair, name="g0", query={"g": 0}).run().orphans == 0


def test_builders_listed_together_need_no_names(make, pair):
    for _ in range(2):
        builders = [make(*pair, query=window(0, 2)), make(*pair, query=window(3, 5))]
        assert all(builder.run().ok for builder in builders)
    assert make(*pair, query=window(0, 2)).run().built == 0
    assert total(pair[1]) == 21


def test_a_pipeline_refuses_two_builders_that_nothing_tells_apart(pair):
    with pytest.raises(ConfigurationError, match="Give each a name="):
        Pipeline([Map(*pair), Map(*pair, factor=2)])


def test_a_script_refuses_the_second_of_two_builders_that_nothing_tells_apart(make, pair):
    for _ in range(2):
        first, second = make(*pair), make(*pair, factor=2)
        assert first.run().ok
        refused(second, "Give each a name=")
    assert second.run(take_over=True).ok
    assert total(pair[1]) == 42


def test_one_version_does_not_make_two_builders_the_same(pair):
    def tagged(name):
        tag = {"x": lambda doc: [{"by": "x"}], "y": lambda doc: [{"by": "y"}]}[name]
        return FlatMapBuilder.from_function(tag, *pair, name=name, version=1)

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
                lambda _: [{"by": words.query_one()["by"]}], *pair, name=name
            )
        lookups = {"word": Lookup(words, on="k")}
        return FlatMapBuilder.from_function(
            lambda _, word: [{"by": word["by"]}], *pair, name=name, lookups=lookups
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
    for builder in [counting(0), counting(1)] * 2:
        builder.run()
    assert column(pair[1], "a") == {"g0": 3, "g1": 3}


def test_named_flat_maps_that_leave_their_keys_to_us_are_both_kept(pair):
    def tagged(name):
        return FlatMapBuilder.from_function(lambda doc: [{"by": name}], *pair, name=name)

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


@pytest.mark.parametrize("kind", ["flat map", "map-reduce"])
def test_a_source_that_shares_only_its_numbering_could_be_a_second_builders(make, pair, store):
    make(*pair).run()
    refunds = store("refunds", key="k")
    refunds.update([doc | {"last_updated": THEN + 9 * DAY} for doc in docs()])
    refused(make(refunds, pair[1]), "name= of its own")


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
    make(*pair).run()
    other = store("other", key="k")
    other.update([{**doc, "a": 10} if doc["k"] == 0 else doc for doc in docs()])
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
