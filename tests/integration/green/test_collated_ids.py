"""Where `_id` ignores case, a key that changes its case is followed."""

import pytest

from prefect_builders import CopyBuilder, FlatMapBuilder, GroupBuilder
from tests.support.shop import DAY, THEN, column

CASELESS = {"locale": "en", "strength": 2}


@pytest.fixture(params=["mongo", "replicated"])
def caseless(request):
    def make(name):
        store = request.getfixturevalue(request.param)(name, key="_id")
        store._collection.database.create_collection(name, collation=CASELESS)
        return store

    return make


@pytest.mark.parametrize(
    "policy", [{}, {"delete_orphans": True}, {"delete_orphans": False}, {"archive": True}]
)
def test_a_map_follows(caseless, policy):
    source, target = caseless("source"), caseless("target")
    source.update([{"_id": "Ann", "a": 1}, {"_id": "Bob", "a": 2}])
    builder = CopyBuilder(source, target, **policy)
    builder.run()
    for name, value in [("bob", 3), ("Bob", 4)]:
        source.remove_docs({"_id": name})
        source.update({"_id": name, "a": value})
        assert builder.run().ok
        assert column(target, "a") == {"Ann": 1, name: value}
        again = builder.run()
        assert (again.ok, again.built, again.deleted, again.orphans) == (True, 0, 0, 0)


def test_a_flat_maps_output_and_a_group_follow(caseless):
    class Count(GroupBuilder):
        def unary_function(self, items):
            return {"n": len(items)}

    source, names, groups = caseless("source"), caseless("names"), caseless("groups")
    source.key = "k"
    builders = [
        FlatMapBuilder.from_function(lambda doc: [{"_id": doc["name"], "n": 1}], source, names),
        Count(source, groups, ["_id"]),
    ]
    for day, name in enumerate(["Bob", "bob"]):
        source.remove_docs({})
        source.update({"_id": name, "k": 1, "name": name, "last_updated": THEN + day * DAY})
        for builder in builders:
            assert builder.run().ok
            assert column(builder.target, "n") == {name: 1}


def test_of_two_living_keys_the_first_stays(mongo, caseless):
    source, target = mongo("plain", key="_id"), caseless("target")
    source.update({"_id": "Bob", "a": 1})
    CopyBuilder(source, target).run()
    source.update({"_id": "bob", "a": 2})
    [failure] = CopyBuilder(source, target).run().failures
    assert "collation holds equal" in failure.error
    assert column(target, "a") == {"Bob": 1}
