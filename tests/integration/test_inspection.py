import os
from datetime import datetime

import pytest
from bson import ObjectId

from prefect_builders import Lookup, MapBuilder
from prefect_builders.builders import Options
from prefect_builders.cli.explain import values_of
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.audit import preview, verify
from prefect_builders.engine.inspection.explain import explain, readings_of
from prefect_builders.engine.inspection.status import status_of
from prefect_builders.incremental.records import Records
from prefect_builders.stores import MemoryStore
from tests.support.shop import Double, Multiply, Sum, docs, edit
from tests.support.templates import KINDS, MAKERS, Map


@pytest.fixture
def stores():
    source, target, last = (MemoryStore(key="k") for _ in range(3))
    source.update(docs())
    return source, target, last


def changes(audit):
    fields = (field for each in audit.differences for field in each.fields)
    return sorted((f.stored, f.built) for f in fields if f.path in ("a", "total"))


def told(builders, text):
    found = explain({each.name: each for each in builders}, readings_of(text))
    return {(each.builder, each.key): (each.state, " / ".join(each.reasons)) for each in found}


@pytest.mark.parametrize("kind", KINDS)
def test_verify_finds_every_kind_of_difference_and_writes_nothing(stores, kind, monkeypatch):
    source, target, _ = stores
    builder = MAKERS[kind](source, target)
    assert {each.kind for each in verify(builder).differences} == {"missing"}
    builder.run()
    assert (verify(builder).compared, verify(builder).differing) == (6, 0)
    assert verify(builder, sample=2).compared == 2
    before = list(target.query())

    source.update({**docs()[2], "a": 50})  # under the same date
    if kind == "group":
        assert [each.kind for each in verify(builder).differences] == ["extra", "missing"]
    else:
        assert changes(verify(builder)) == [(3, 50)]
    source.update(docs())
    source.remove_docs({"k": 1})
    assert {each.kind for each in verify(builder).differences} == {"extra"}
    source.update(docs())
    monkeypatch.setenv("BROKEN", "4")
    assert "service is down" in verify(builder).differences[0].error
    assert list(target.query()) == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_diff_shows_what_an_edit_would_do(stores, kind):
    source, target, _ = stores
    MAKERS[kind](source, target).run()
    before = list(target.query())
    assert preview(MAKERS[kind](source, target), Options(), 2).compared == 0
    edited = MAKERS[kind](source, target, factor=10)
    assert changes(preview(edited, Options(), 2)) == [(4, 40), (6, 60)]  # not the first two
    assert changes(preview(edited, Options(query={"k": 3}), 9)) == [(4, 40)]
    source.remove_docs({"k": 5})
    removal = preview(MAKERS[kind](source, target), Options(), 9)
    assert {each.kind for each in removal.differences} == {"extra"}
    assert list(target.query()) == before


def test_verify_accepts_orphans_archives_and_any_store(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs(30))
    builder = MAKERS["map-reduce"](source, target, archive=True)
    builder.run()
    source.remove_docs({"k": 1})
    builder.run()

    target.update({**target.query_one({"k": 3}), "a": 4.0, "note": "mine"})
    [found] = verify(builder).differences  # and none for the archived document
    assert [(f.path, f.change) for f in found.fields] == [("a", "changed"), ("note", "removed")]
    source.close()
    target.close()


def test_verify_goes_through_overridden_methods_and_drops_their_other_writes(stores):
    source, target, log = stores

    class Custom(Multiply):
        def get_items(self):
            return ({**item, "a": 7} for item in super().get_items() if item["k"])

        def update_targets(self, items):
            log.update([{"k": item["k"]} for item in items])
            target.update([{**item, "stamped": True} for item in items])

    builder = Custom(source, target)
    builder.run()
    log.remove_docs({})
    before = list(target.query())
    assert (verify(builder).compared, verify(builder).differing) == (6, 0)
    assert (log.count(), list(target.query())) == (0, before)


@pytest.mark.parametrize("kind", KINDS)
def test_status_follows_a_builder_through_its_days(stores, kind, monkeypatch):
    source, target, _ = stores
    builder = MAKERS[kind](source, target)
    assert (status_of(builder).problems, status_of(builder).last_run) == (["6 stale"], None)
    builder.run()
    good = status_of(builder)
    assert (good.fresh, good.last_run_ok, bool(good.last_right)) == (True, True, True)
    assert status_of(builder, ["other"]).problems == ["waiting on other"]
    edit(source, 2, g=9)
    monkeypatch.setenv("BROKEN", "2")
    builder.run()
    bad = status_of(builder)
    assert (bad.problems, bad.last_run_ok) == (["1 failed"], False)
    assert bad.last_right == good.last_right


def test_status_tells_of_checks_and_of_what_would_stop_a_run(stores, sqlite):
    source, target, last = stores
    Map(source, target).run()
    builder = Map(source, target, checks=[lambda target: False])
    assert status_of(builder).problems == ["the check lambda is yet to run"]
    builder.run()
    assert status_of(builder).failed_checks == ["lambda"]
    assert "held back" in status_of(Double(target, last)).problems[-1]
    assert "does not exist" in status_of(Map(sqlite("none", key="k"), last)).problems[0]


def test_a_run_that_is_cut_off_leaves_its_checks_to_be_made(stores):
    def check(target):
        if target.count({"a": 9}):
            raise KeyboardInterrupt

    builder = Map(*stores[:2], checks=[check])
    builder.run()
    edit(stores[0], 2, a=9)
    with pytest.raises(KeyboardInterrupt):
        builder.run()
    assert status_of(builder).problems == ["the check check is yet to run"]


def test_explain_gives_each_reason(stores, monkeypatch):
    source, target, _ = stores
    builder = Map(source, target)

    def of(key, builder=builder):
        return told([builder], str(key))["Map", key]

    assert of(2) == ("stale", "the target has no document for it")
    builder.run()
    assert of(2)[0] == "up to date"
    edited = Map(source, target, factor=3)
    assert of(2, edited)[1] == "changed in the builder: parameter factor (was 1, is 3)"
    edit(source, 2, a=9)
    assert "2020-01-01 00:00:00, and its source now has 2020-01-02" in of(2)[1]
    source.update({**docs()[3], "a": 9})
    assert "other content" in of(3)[1]
    target.update({**target.query_one({"k": 4}), "a": 0})
    assert "edited" in of(4)[1]
    source.remove_docs({"k": 5})
    assert of(5)[0] == "orphan"
    monkeypatch.setenv("BROKEN", "2")
    builder.run()
    assert of(2)[0] == "failed"
    assert "service is down (templates.py:" in of(2)[1]
    assert told([builder], "77") == {}


@pytest.mark.parametrize("kind", KINDS)
def test_explain_shows_values_and_no_digests(stores, kind):
    source, target, _ = stores
    builder = MAKERS[kind](source, target)
    builder.run()
    edit(source, 2, g=77)
    found = explain({"b": builder}, readings_of('{"a": 3}' if kind == "group" else "2"))
    lines = [line for each in found for line in [*each.reasons, *values_of(each)]]
    assert any(line.startswith("source: ") and '"g": 77' in line for line in lines), lines
    assert any(line.startswith("target: ") for line in lines)
    assert not [line for line in lines if "#" in line or "_build" in line]


def test_explain_shows_a_look_ups_answer_and_the_dates(stores):
    source, target, rates = stores
    rates.update({"k": 0, "rate": 1.5})
    lookups = {"rate": Lookup(rates, on="g")}
    view = MapBuilder.from_function(lambda doc, rate: {}, source, target, lookups=lookups)
    view.run()
    edit(source, 2, a=9)
    [found] = explain({"view": view}, [2])
    assert found.lookups["rate"]["rate"] == 1.5
    assert "2020-01-01 00:00:00, and its source now has 2020-01-02" in found.reasons[0]


def test_the_manifest_keeps_no_text_of_a_parameter(stores):
    source, target, _ = stores
    Map(source, target, factor="a-private-word").run()
    with Records(define(Map(source, target))) as records:
        assert records.before.last_run
        assert "a-private-word" not in repr(records.before)


def test_explain_follows_a_group_and_a_look_up_upstream(stores):
    source, target, last = stores
    viewed = MemoryStore(key="k")
    lookups = {"parent": Lookup(target, on="g")}
    view = MapBuilder.from_function(lambda doc, parent: {}, source, viewed, lookups=lookups)
    first, summed = Map(source, target), Sum(target, last)
    for builder in (first, summed, view):
        builder.run()
    edit(source, 1, a=9)
    found = told([first, summed], '{"g": 1}')
    assert {name: state for name, (state, _) in found.items()} == {
        ("Sum", '{"g":1}'): "waiting",
        ("Map", 1): "stale",
    }
    assert "it waits on Map 1" in told([first, view], "3")["lambda", 3][1]
    first.run()
    assert told([view], "3")["lambda", 3] == ("stale", "the look-up 'parent' has another answer")


@pytest.mark.parametrize(
    ("options", "state"),
    [({}, "waiting"), ({"delete_orphans": True}, "waiting"), ({"archive": True}, "up to date")],
)
def test_explain_waits_on_an_orphan_that_is_about_to_stop_counting(stores, options, state):
    source, target, last = stores
    builders = [Map(source, target, **options), Sum(target, last)]
    for builder in builders:
        builder.run()
    source.remove_docs({"k": 1})
    assert told(builders, '{"g": 1}')["Sum", '{"g":1}'][0] == state


def test_explain_finds_the_source_of_an_output_and_of_a_reduced_key(stores):
    source, target, last = stores
    flat, reduced = MAKERS["flat map"](source, target), MAKERS["map-reduce"](source, last)
    flat.run()
    reduced.run()
    edit(source, 2, a=9)
    assert told([flat], '{"source":2,"n":1}')["Flat", 2][0] == "stale"
    assert [state for state, _ in told([reduced], "2").values()] == ["waiting", "stale"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("3", 3),
        ("3", "3"),
        ("-1.5", -1.5),
        ("007", "007"),
        ("'it'", "it"),
        ("1" * 24, ObjectId("1" * 24)),
        ("2020-01-02", datetime(2020, 1, 2)),
    ],
)
def test_a_key_may_be_typed_as_people_do(text, key):
    source = MemoryStore(key="k")
    source.update({"k": key, "a": 1, "g": 0})
    assert list(told([Map(source, MemoryStore(key="k"))], text)) == [("Map", key)]


def test_verify_calls_a_cached_async_function_again(stores, monkeypatch):
    async def price(doc):
        return {"a": doc["a"] * int(os.environ["RATE"])}

    builder = MapBuilder.from_function(
        price, *stores[:2], cache_on=["a"], concurrency=2, untracked=["RATE"]
    )
    monkeypatch.setenv("RATE", "1")
    builder.run()
    assert verify(builder).differing == 0
    monkeypatch.setenv("RATE", "2")
    assert verify(builder).differing == 6
