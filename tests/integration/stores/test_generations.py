"""Making, swapping and dropping the generations of a collection."""

import pickle

import pytest
from bson import ObjectId

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores import JSONStore, MemoryStore, MongoStore, PositionLost, SQLiteStore
from prefect_builders.stores.pins import pinned


@pytest.fixture(params=["memory", "sqlite", "mongo"])
def live(request):
    make = MemoryStore if request.param == "memory" else request.getfixturevalue(request.param)
    store = make("views", key="k")
    store.update([{"k": k, "v": "old"} for k in range(3)])
    return store


def values(store):
    return {document["k"]: document["v"] for document in store.query()}


def test_a_generation_starts_as_a_copy_and_is_written_by_itself(live):
    live.generations().create(1, empty=False)
    with live.generations().open(1) as staged:
        assert list(staged.query()) == list(live.query())
        staged.update({"k": 1, "v": "new"})
        assert staged.identity == live.identity
        assert staged.name == f"{live.name}._release_1"
        assert values(staged) == {0: "old", 1: "new", 2: "old"}
        with pickle.loads(pickle.dumps(staged)) as in_a_worker:
            assert values(in_a_worker) == values(staged)
    assert set(values(live).values()) == {"old"}


def test_a_swap_can_be_repeated_and_undone(live):
    generations = live.generations()
    generations.check()
    generations.create(1, empty=True)
    with generations.open(1) as staged:
        staged.update({"k": 7, "v": "new"})
    generations.keep_live(2)
    for _ in range(2):
        generations.swap(1, 2)
        assert values(live) == {7: "new"}
        assert generations.numbers() == [2]
    generations.swap(2, 3)
    assert values(live) == {0: "old", 1: "old", 2: "old"}
    generations.drop(3)
    generations.drop(3)
    assert generations.numbers() == []
    assert live.query_one({"k": 2})["v"] == "old"


def test_a_generation_has_its_own_side_stores_but_for_the_shared_ones(live):
    with live.generations().open(4) as staged:
        staged.sibling("_manifest", "k").update({"k": 1})
        staged.sibling("_pairs", "k").sibling("_sources", "k").update({"k": 1})
        staged.sibling("_cache", "k").update({"k": 1})
    assert live.sibling("_manifest", "k").count() == 0
    assert live.sibling("_cache", "k").count() == 1
    assert {"_manifest", "_cache", "_pairs._sources"} <= set(live.side_suffixes())
    assert live.side_store("_pairs._sources").generations().numbers() == [4]


def test_an_index_that_the_live_collection_gains_is_carried_over_or_reported(live):
    generations = live.generations()
    for number, new_values in ((1, "ab"), (2, "aa")):
        generations.create(number, empty=True)
        with generations.open(number) as staged:
            staged.update([{"k": k, "v": v} for k, v in enumerate(new_values)])
    live.remove_docs({})
    assert live.ensure_index("v", unique=True)
    assert generations.match_live(1) == []
    [problem] = generations.match_live(2)
    assert "v" in problem


def test_mongodb_s_options_and_indexes_are_those_of_the_live_collection(mongo, mongod, database):
    with mongod.client() as client:
        db = client[database]
        db.create_collection("views", collation={"locale": "en", "strength": 2})
        db.views.insert_one({"k": 1, "about": "older than the validator"})
        db.command("collMod", "views", validator={"v": {"$exists": True}})
        db.views.create_index("k", unique=True, collation={"locale": "simple"})
        db.views.create_index("at", expireAfterSeconds=60, partialFilterExpression={"k": 1})
        db.views.create_index([("about", "text")], collation={"locale": "simple"})
        generations = mongo("views", key="k").generations()
        generations.create(1, empty=False)
        generations.create(2, empty=True)
        copy = db["views._release_1"]
        assert list(copy.find()) == list(db.views.find())
        assert copy.options() == db.views.options()
        assert copy.index_information() == db.views.index_information()

        db.command("collMod", "views", validator={"w": {"$exists": True}})
        assert generations.match_live(1) == ["some documents do not satisfy its new validator."]
        assert generations.match_live(2) == []
        assert db["views._release_2"].options() == db.views.options()


def test_a_copy_in_two_halves_has_each_document_once(mongo, monkeypatch):
    monkeypatch.setattr(limits, "COPIED_IN_ONE_PART", 1)
    live = mongo("views", key="_id")
    ids = [*range(20), "text", 1e300, float("inf"), {"a": [1]}, ObjectId(), b"bytes"]
    live.update([{"_id": each} for each in ids])
    live.generations().keep_live(1)
    with live.generations().open(1) as kept:
        assert list(kept.query(sort={"_id": 1})) == list(live.query(sort={"_id": 1}))
        assert kept.count() == len(ids)


def test_a_capped_collection_is_refused(mongo, mongod, database):
    with mongod.client() as client:
        client[database].create_collection("views", capped=True, size=4096)
    with pytest.raises(StoreConfigurationError, match="because it is capped"):
        mongo("views").generations().check()


def test_a_json_file_and_a_store_with_side_stores_of_its_own_have_no_generations(tmp_path):
    class Elsewhere(SQLiteStore):
        def sibling(self, suffix, key):
            return SQLiteStore(tmp_path / "other.db", suffix, key=key)

    assert JSONStore(tmp_path / "views.json", read_only=False).generations() is None
    assert Elsewhere(tmp_path / "views.db", "views").generations() is None


@pytest.mark.parametrize("kind", ["sqlite", "replicated"])
def test_a_position_in_a_generation_s_feed_holds_after_the_swap(kind, request):
    live = request.getfixturevalue(kind)("views", key="_id")
    live.update({"_id": "old"})
    generations = live.generations()
    generations.create(1, empty=True)
    in_the_old = live.feed().now()
    with generations.open(1) as staged:
        position = staged.feed().confirm(staged.feed().now())
        for key in "abc":
            staged.update({"_id": key})
    live.update({"_id": "only in the old"})
    generations.swap(1, 2)
    live.update([{"_id": "c", "edited": True}, {"_id": "d"}])

    feed = live.feed()
    assert sorted(feed.read(position, 10).ids) == list("abcd")
    assert isinstance(feed.read(in_the_old, 10), PositionLost)
    first = feed.read(position, 0)
    assert (first.ids, first.complete) == (["a"], False)
    rest = feed.read(feed.confirm(first.position), 10)
    assert (sorted(rest.ids), rest.complete) == (list("bcd"), True)
    assert feed.read(rest.position, 10).ids == []


def test_a_pin_stops_writes_after_a_swap_but_not_those_to_a_namesake(live, tmp_path):
    if isinstance(live, MongoStore):
        namesake = MongoStore(f"{live.database}_2", "views", live.host, live.port, key="k")
    elif isinstance(live, SQLiteStore):
        namesake = SQLiteStore(tmp_path / "other.db", "views", key="k")
    else:
        namesake = MemoryStore("views", key="k")
    generations = live.generations()
    generations.create(1, empty=True)
    with generations.open(1) as staged:
        staged.update({"k": 7, "v": "new"})
    with namesake, pinned(live.pin()):
        generations.keep_live(2)
        generations.swap(1, 2)
        namesake.put([namesake.encode({"k": 1, "v": "own"})])
        assert values(namesake) == {1: "own"}
        with pytest.raises(StoreUnavailable):
            live.put([live.encode({"k": 1, "v": "late"})])
    assert values(live) == {7: "new"}
