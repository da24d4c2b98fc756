import pytest
from bson import Decimal128, Int64

from prefect_builders import ConfigurationError, GroupBuilder, Lookup, limits
from prefect_builders.stores import MemoryStore
from tests.support.shop import DAY, THEN, Multiply, Sum, column, contents, docs, edit


@pytest.fixture
def pair(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs()[::-1])
    assert Sum(source, target).run().built == 2
    return source, target


def sums(target):
    assert target.count() == len(column(target, "sum", by="g"))
    return column(target, "sum", by="g")


def test_a_group_document(pair):
    edit(pair[0], 2)
    Sum(*pair).run()
    expected = {"k": '{"g":0}', "g": 0, "ks": [0, 2, 4], "sum": 9, "state": "successful"}
    assert contents(pair[1])[0] == {**expected, "last_updated": THEN + DAY}
    assert Sum(*pair).run().unchanged == 2


@pytest.mark.parametrize(
    ("change", "built", "expected"),
    [
        (lambda s: edit(s, 2, a=100), 1, {0: 106, 1: 12}),
        (lambda s: edit(s, 2, a=100, last_updated=THEN - DAY), 1, {0: 106, 1: 12}),
        (lambda s: edit(s, 2, g=1), 2, {0: 6, 1: 15}),
        (lambda s: edit(s, 2, g=1, last_updated=THEN), 2, {0: 6, 1: 15}),
        (lambda s: s.remove_docs({"k": 2}), 1, {0: 6, 1: 12}),
        (lambda s: [s.remove_docs({"k": 0}), s.update({"k": 9, "a": 1, "g": 0})], 1, {0: 9, 1: 12}),
        (lambda s: [edit(s, k, g=1) for k in (0, 2, 4)], 1, {1: 21}),
    ],
    ids=["edit", "restore", "move", "silent move", "delete", "replace", "emptied by moves"],
)
def test_changes(pair, change, built, expected):
    change(pair[0])
    assert Sum(*pair).run(chunks=2).built == built
    assert sums(pair[1]) == expected


def test_a_member_leaves_the_query(pair):
    assert Sum(*pair, query={"a": {"$lt": 6}}).run(take_over=True).built == 1
    assert sums(pair[1]) == {0: 9, 1: 6}


def test_a_vanished_group_is_an_orphan_until_a_member_returns_elsewhere(pair):
    source, target = pair
    source.remove_docs({"g": 0})
    assert Sum(*pair, delete_orphans=False).run().orphans == 1
    source.update({"k": 2, "a": 1, "g": 1})
    assert Sum(*pair).run().deleted == 1
    assert sums(target) == {1: 13}


def test_delete_orphans(pair):
    pair[0].remove_docs({"g": 0})
    assert Sum(*pair, delete_orphans=True).run().deleted == 1


def test_a_narrowed_run_builds_whole_groups(pair):
    assert Sum(*pair).run(full=True, query={"k": 2}).built == 1
    assert sums(pair[1]) == {0: 9, 1: 12}


def test_a_shared_key_fails_its_groups_and_is_listed_in_none(pair):
    pair[0].update({"k": 2, "a": 1, "g": 1, "last_updated": THEN}, key=["k", "g"])
    report = Sum(*pair).run()
    assert report.failed == 2
    assert "have the key 2" in report.failures[0].error
    assert sums(pair[1]) == {0: 9, 1: 12}
    pair[1].remove_docs({})
    assert Sum(*pair).run().failed == 2
    assert column(pair[1], "ks", by="g") == {0: [0, 4], 1: [1, 3, 5]}


def test_a_group_that_lost_a_member_flows_down(pair, any_store):
    class Read(Multiply):
        def unary_function(self, item):
            return {"total": item["sum"]}

    totals = any_store("totals", key="k")
    Read(pair[1], totals).run()
    pair[0].remove_docs({"k": 2})
    Sum(*pair).run()
    assert Read(pair[1], totals).run().built == 1
    assert sorted(column(totals, "total").values()) == [6, 12]


@pytest.mark.parametrize("key", ["id", "g", "_id"])
def test_grouping_values_are_equal_as_in_mongodb(any_store, key):
    values = [1, 1.0, Int64(1), Decimal128("1.00"), True, "1", None, [1, 2], [2, 1], {"x": 1}]
    values += ['{"g":null}', THEN]
    source, target = any_store("source", key="k"), any_store("target", key=key)
    source.update([{"k": k, "a": 1, "g": g} for k, g in enumerate(values)] + [{"k": 99, "a": 1}])
    assert [Sum(source, target).run().built for _ in range(2)] == [9, 0]
    assert sorted(doc["sum"] for doc in target.query()) == [1] * 7 + [2, 4]


def test_several_dotted_properties(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="id")
    source.update([{"k": k, "a": 1, "p": {"x": k % 2, "y": 5}, "state": "OH"} for k in range(4)])
    Sum(source, target, by=["p.x", "state"], projection=["a"]).run()
    key = '{"p.x":1,"state":"OH"}'
    assert contents(target)[1] == {"id": key, "p": {"x": 1}, "state": "OH", "ks": [1, 3], "sum": 2}


def test_large_members_are_read_in_small_bundles(monkeypatch):
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 500)
    source, target = MemoryStore(key="k"), MemoryStore(key="g")
    source.update([{"k": k, "a": 1, "g": k % 20} for k in range(200)])
    Sum(source, target).run()
    assert column(target, "sum") == dict.fromkeys(range(20), 10)


def test_both_names_for_the_properties_and_the_errors():
    class Count(GroupBuilder):
        def unary_function(self, items):
            return {"n": len(items)}

    source, target = MemoryStore(key="k"), MemoryStore(key="g")
    source.update(docs())
    assert len(list(Count(source, target, grouping_keys=["g"]).prechunk(5))) == 2
    with pytest.raises(ConfigurationError, match="one of grouping_properties"):
        Count(source, target)
    with pytest.raises(ConfigurationError, match="cannot tell the groups apart"):
        Count(source, target, ["g", "a"]).run()


def test_a_property_that_no_document_has_is_refused(pair):
    class Count(GroupBuilder):
        def unary_function(self, items):
            return {"n": len(items)}

    with pytest.raises(ConfigurationError, match="has the grouping property 'colour'"):
        Count(*pair, ["g", "colour"]).run()
    with pytest.raises(ConfigurationError, match="store it with a MapBuilder first"):
        Count(*pair, [len])


def test_maggmas_ways_to_ask_for_stale_groups(pair):
    edit(pair[0], 2, a=10)
    builder = Sum(*pair)
    assert builder.get_ids_to_process() == [0, 2, 4]
    assert builder.get_groups_from_keys([0, 1, 2]) == {(0,), (1,)}

    class Choosy(Sum):
        def get_ids_to_process(self):
            return [1]

    with pytest.raises(ConfigurationError, match="which a run would not call"):
        Choosy(*pair)


def test_a_group_builder_is_made_from_a_function():
    source, names, target = MemoryStore(key="k"), MemoryStore(key="g"), MemoryStore(key="k")
    source.update(docs())
    names.update([{"g": 0, "name": "even"}, {"g": 1, "name": "odd"}])

    async def size(members, label):
        return {"size": f"{len(members)} {label['name']}"}

    lookups = {"label": Lookup(names, on="g")}
    builder = GroupBuilder.from_function(size, source, target, ["g"], lookups=lookups)
    assert builder.run().builder == "size"
    assert column(target, "size", by="g") == {0: "3 even", 1: "3 odd"}
    assert builder.run().unchanged == 2
