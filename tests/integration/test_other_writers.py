"""What other runs write to a target is compared key by key, where that is sure to be enough."""

import pytest

from prefect_builders.incremental.manifest.record import KEY, SUFFIX
from tests.support.templates import Map

SIZE = 200


@pytest.fixture
def pair(replicated):
    source, target = replicated("s", key="k"), replicated("t", key="k")
    source.update([{"k": k, "a": k, "g": 0, "side": k % 2, "last_updated": 1} for k in range(SIZE)])
    source.ensure_index("k")
    return source, target


def edit(source, k, **fields):
    source._collection.update_one({"k": k}, {"$set": fields})


def entries_read(store):
    status = store._collection.database.client.admin.command("serverStatus")
    executor = status["metrics"]["queryExecutor"]
    return executor["scanned"] + executor["scannedObjects"]


def halves(pair):
    made = [Map(*pair, name=f"side{n}", query={"side": n}, shares_target=True) for n in (0, 1)]
    for builder in (*made, *made):
        builder.run()
    return made


def test_a_builder_passes_over_the_writes_of_one_that_shares_its_target(pair):
    even, odd = halves(pair)
    edit(pair[0], 1, a=-1)
    pair[0].update({"k": SIZE + 1, "a": 0, "g": 0, "side": 1, "last_updated": 1})
    assert odd.run().built == 2
    edit(pair[0], 0, a=-1)
    before = entries_read(pair[0])
    plan = even.plan()
    assert entries_read(pair[0]) - before < SIZE / 2
    assert "read the change feeds" in plan.method
    assert (plan.to_build, plan.unchanged) == (1, SIZE / 2 - 1)


def test_a_key_that_another_builder_has_taken_is_no_longer_counted(pair):
    even, odd = halves(pair)
    edit(pair[0], 0, side=1)
    assert odd.run().built == 1
    assert even.run().unchanged == SIZE / 2 - 1
    edit(pair[0], 1, a=-1)
    odd.run()
    assert "read the change feeds" in even.plan().method
    assert even.plan().unchanged == SIZE / 2 - 1


@pytest.mark.parametrize("change", ["edit", "insert", "older result", "key", "delete"])
def test_another_run_of_the_same_builder_that_left_no_checkpoint(pair, change):
    source, target = pair
    builder = Map(*pair)
    builder.run()
    manifests = target.sibling(SUFFIX, KEY)
    record = manifests.query_one()
    old = target._collection.find_one({"k": 5})
    edit(source, 5, a=-1)
    if change == "insert":
        source.update({"k": SIZE, "a": 0, "g": 0, "last_updated": 1})
    builder.run()
    if change == "older result":
        target._collection.replace_one({"k": 5}, old)
    elif change == "key":
        target._collection.update_one({"k": 6}, {"$set": {"k": -6}})
    elif change == "delete":
        target._collection.delete_one({"k": 6})
    manifests.update(record)

    plan = builder.plan()
    assert ("read the change feeds" in plan.method) == (change in ("edit", "older result"))
    assert plan.to_build == (change not in ("edit", "insert"))
    assert plan.to_build + plan.unchanged == source.count()
