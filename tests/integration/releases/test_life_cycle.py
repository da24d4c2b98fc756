"""Staging, comparing, publishing and rolling back one builder."""

import pytest
from maggma import stores as maggma

from prefect_builders import Builder, ConfigurationError, CopyBuilder, MapBuilder, limits
from prefect_builders.dataflow import Pipeline
from prefect_builders.errors import Superseded
from prefect_builders.releases.staging import discard
from prefect_builders.stores import JSONStore, MemoryStore
from tests.support.shop import THEN
from tests.support.templates import KINDS, MAKERS, Map, total

EVERYWHERE = pytest.mark.parametrize("store", ["sqlite", "mongo", "replicated"], indirect=True)
FROM_FEEDS = "read the change feeds: 0 changed documents"


def ids(store):
    return {document[store.key]: document["_id"] for document in store.query()}


@pytest.mark.parametrize(
    ("kind", "store"),
    [*((kind, "sqlite") for kind in KINDS), ("flat map", "mongo"), ("map-reduce", "replicated")],
    indirect=["store"],
)
def test_a_release_is_staged_published_and_rolled_back(kind, source, target):
    old, new = (MAKERS[kind](source, target, factor) for factor in (1, 10))
    old.run()
    first_ids = ids(target)
    assert new.run(stage=True).ok
    assert total(target) == 21
    assert (new.diff().changed, new.diff().added, new.diff().is_complete) == (6, 0, True)

    source.update({"k": 6, "a": 9, "g": 0})
    assert old.run().built == 1  # The old code goes on serving.
    assert new.publish().built == 1
    assert total(target) == 300
    assert ids(target).items() >= first_ids.items()
    assert new.run().built == 0
    with pytest.raises(Superseded, match="a release has replaced this version"):
        old.run()

    new.rollback()
    assert total(target) == 30
    assert old.run().built == 0
    with pytest.raises(Superseded, match="was rolled back"):
        new.run()
    with pytest.raises(ConfigurationError, match="no previous release"):
        new.rollback()
    new.run(stage=True)
    new.publish()
    assert total(target) == 300
    assert len(target.generations().numbers()) == 1


@pytest.mark.parametrize("store", ["sqlite", "replicated"], indirect=True)
def test_runs_plan_from_the_feeds_at_once_and_see_an_edit_by_hand(source, target):
    Map(source, target).run()
    new = Map(source, target, 2)
    new.run(stage=True)
    new.publish()
    assert new.plan().method == FROM_FEEDS
    target.update(target.query_one({"k": 3}) | {"a": -1})
    assert new.plan().samples == {"repaired": [3]}


def test_it_works_in_memory_and_with_maggma_s_store(mongod, database):
    theirs = maggma.MongoStore(database, "target", mongod.host, mongod.port, key="k")
    for target in (MemoryStore(key="k"), theirs):
        source = MemoryStore(key="k")
        source.update({"k": 1, "a": 1, "g": 0})
        for factor in (1, 2):
            assert Map(source, target, factor, staged=True).run().ok
        Map(source, target).rollback()
        with target:
            assert total(target) == 1


def test_staged_code_is_not_built_in_place_until_it_is_discarded(source, target):
    Map(source, target).run()
    new = Map(source, target, 2)
    new.run(stage=True)
    with pytest.raises(ConfigurationError, match="is staged, so it is not built in place"):
        new.run()
    with pytest.raises(ConfigurationError, match="has not been staged"):
        Map(source, target, 3).publish()
    new.rollback(staged=True)
    assert (total(target), target.generations().numbers()) == (21, [])
    assert new.run().built == 6


@EVERYWHERE
def test_a_failed_check_or_item_publishes_nothing(source, target, monkeypatch):
    def small(store):
        return total(store) < 50

    Map(source, target).run()
    new = Map(source, target, 2, checks=[small])
    assert new.run(stage=True).ok
    source.update({"k": 6, "a": 9, "g": 0})
    report = new.publish()
    assert (report.ok, report.release) == (False, "Nothing was published.")
    source.update({"k": 6, "a": 1, "g": 0})
    monkeypatch.setenv("BROKEN", "6")
    assert not new.publish().ok
    assert (total(target), len(target.generations().numbers())) == (21, 1)
    monkeypatch.delenv("BROKEN")
    assert new.publish().ok
    assert total(target) == 44


def test_staging_goes_on_where_it_stopped(source, target):
    Map(source, target).run()
    new = Map(source, target, 2)
    assert new.run(stage=True, limit=2).built == 2
    assert not new.diff().is_complete
    assert new.run(stage=True).built == 4


def test_the_cache_is_shared_by_the_generations(source, target):
    def triple(doc):
        return {"a": 3 * doc["a"]}

    Map(source, target, name="m").run()
    new = MapBuilder.from_function(triple, source, target, cache_on=["a"], name="m")
    assert new.run(stage=True).calls == 6
    new.rollback(staged=True)
    report = new.run(stage=True)
    assert (report.calls, report.saved) == (0, 6)


@pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)
def test_documents_that_no_builder_wrote_survive(source, target):
    def notes():
        return sorted(each["note"] for each in target.query({"note": {"$exists": True}}))

    Map(source, target).run()
    target.update([{"k": k, "note": "early"} for k in ("edited", "deleted", "left")])
    new = Map(source, target, 2)
    new.run(stage=True)
    target.update([{"k": "edited", "note": "edited"}, {"k": "late", "note": "late"}])
    target.delete(["deleted"])
    new.publish()
    assert notes() == ["early", "edited", "late"]
    target.update({"k": "last", "note": "last"})
    new.rollback()
    assert notes() == ["early", "edited", "last", "late"]


def test_the_orphans_that_maggma_left_do_not_come_back(source, target):
    target.update([{"k": k, "a": 100, "_bt": THEN, "state": "successful"} for k in (0, 99)])
    assert Map(source, target, staged=True).run().ok
    assert total(target) == 21


@pytest.mark.parametrize("kind", ["map", "flat map", "map-reduce"])
def test_an_archive_keeps_what_came_and_went_around_a_release(kind, source, target):
    def come_and_go(builder, k):
        source.update({"k": k, "a": 100, "g": 0})
        builder.run()
        source.delete([k])
        builder.run()

    old, new = (MAKERS[kind](source, target, factor, archive=True) for factor in (1, 2))
    come_and_go(old, 6)
    new.run(stage=True)
    come_and_go(old, 7)
    new.publish()
    assert total(target) == 42 + 200
    come_and_go(new, 8)
    new.rollback()
    old.run()
    assert total(target) == 21 + 400


def test_a_release_may_not_lose_most_documents_unless_it_is_meant(source, target):
    source.update([{"k": k, "a": 1, "g": 0} for k in range(300)])
    Map(source, target, name="m").run()
    new = Map(source, target, 2, name="m", query={"k": {"$lt": 10}})
    new.run(stage=True)
    with pytest.raises(ConfigurationError, match="from 300 documents to 10"):
        new.publish()
    assert new.publish(allow_deletes=True).ok
    assert target.count() == 10


def test_finalize_waits_for_the_swap(source, target):
    seen = []

    class Telling(Map):
        def finalize(self):
            seen.append(total(target))

    Telling(source, target).run()
    new = Telling(source, target, 2)
    new.run(stage=True)
    new.publish()
    assert seen == [21, 42]


@EVERYWHERE
def test_the_user_s_unique_index_holds_in_the_release(source, target):
    Map(source, target).run()
    zero = Map(source, target, 0)
    zero.run(stage=True)
    assert target.ensure_index("a", unique=True)
    with pytest.raises(ConfigurationError, match="does not fit"):
        zero.publish()
    zero.rollback(staged=True)
    assert zero.run(stage=True).failed == 5
    new = Map(source, target, 2)
    assert new.run(stage=True).ok
    new.publish()
    with pytest.raises(ValueError, match="duplicate key"):
        target.update({"k": 9, "a": 2})


def test_a_diff_counts_by_field_and_samples_from_all_over(source, target, monkeypatch):
    def before(doc):
        return {"same": 1, "rows": [{"n": 1}, {"n": 1}], **({"gone": 1} if doc["k"] == 7 else {})}

    def after(doc):
        if doc["k"] == 8:
            raise ValueError("no")
        n = 1 + (doc["k"] >= 100)
        return {"same": 1, "rows": [{"n": n}, {"n": n}], **({"new": 1} if doc["k"] == 9 else {})}

    monkeypatch.setattr(limits, "DIFF_PAGE", 64)
    source.update([{"k": k} for k in range(300)])
    MapBuilder.from_function(before, source, target, name="m", query={"k": {"$gte": 2}}).run()
    new = MapBuilder.from_function(after, source, target, name="m", query={"k": {"$lt": 299}})
    new.run(stage=True)
    diff = new.diff(samples=20)
    counts = diff.added, diff.removed, diff.changed, diff.unchanged, diff.failed
    assert counts == (2, 1, 201, 95, 1)
    by_field = [(each.path, each.documents) for each in diff.fields]
    assert by_field == [("rows.n", 199), ("gone", 1), ("new", 1)]
    keys = [each.key for each in diff.samples if each.kind == "differs"]
    assert len(keys) == 20
    assert min(keys) < 150 < 250 < max(keys)
    monkeypatch.setattr(limits, "DIFF_FIELDS", 2)
    assert new.diff().fields[0].path == "(other fields)"


def test_discard_drops_the_staged_and_the_previous_release(source, target):
    for factor in (1, 2):
        Map(source, target, factor, staged=True).run()
    Map(source, target, 3).run(stage=True)
    assert len(discard(target, previous=True)) == 2
    suffixes = target.side_suffixes()
    assert not any(target.side_store(each).generations().numbers() for each in suffixes)
    assert total(target) == 42


@pytest.mark.parametrize("kind", ["map", "map-reduce"])
def test_staged_true_releases_each_new_fingerprint_by_itself(kind, source, target):
    def positive(store):
        return total(store) > 0

    def version(factor):
        return MAKERS[kind](source, target, factor, staged=True, checks=[positive])

    assert version(1).run().release == f"Published {target.name}."
    source.update({"k": 6, "a": 9, "g": 0})
    report = version(1).run()
    assert (report.built, report.release) == (1, "")
    assert not version(-1).run().ok
    assert total(target) == 30
    assert version(1).run().ok
    assert version(2).run().built == 7
    assert total(target) == 60
    with pytest.raises(Superseded, match="replaced"):
        version(1).run()
    version(2).rollback()
    with pytest.raises(Superseded, match="rolled back"):
        version(2).run()
    assert total(target) == 30


def test_what_cannot_work_is_refused_before_anything_is_built(source, target, tmp_path):
    class ByHand(Builder):
        def get_items(self):
            return [{"k": 1}]

        def update_targets(self, items):
            self.targets[0].update(items)

    class Writing(Map):
        def update_targets(self, items):
            super().update_targets(items)

    file = JSONStore(tmp_path / "out.json", read_only=False, key="k")
    refusals = {
        "cannot have releases": Map(source, file),
        "finds its own items": ByHand(source, target),
        "has its own update_targets": Writing(source, target),
    }
    for refusal, builder in refusals.items():
        with pytest.raises(ConfigurationError, match=refusal):
            builder.run(stage=True)
    with pytest.raises(ConfigurationError, match="no staged release"):
        Map(source, target).publish()
    with pytest.raises(ConfigurationError, match="staged must be True or False"):
        Map(source, target, staged="yes")
    assert not target.side_suffixes()
    assert not file.exists()


def test_a_shared_target_is_released_with_all_its_builders_or_not_at_all(source, target):
    def builders(factor):
        low = Map(source, target, factor, name="low", query={"k": {"$lt": 3}})
        return [low, CopyBuilder(source, target, name="high", query={"k": {"$gte": 3}})]

    Pipeline(builders(1)).run()
    low, high = builders(10)
    pipeline = Pipeline([low, high])
    with pytest.raises(ConfigurationError, match="is shared with 'high'"):
        low.run(stage=True)
    assert pipeline.run(stage=True).built == 3
    assert pipeline.publish().ok
    assert total(target) == 60 + 15
