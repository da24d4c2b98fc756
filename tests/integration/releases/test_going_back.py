"""Which release a rollback undoes, and what it does with the documents that no builder wrote."""

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.releases.record import read_record
from tests.support.kills import killed_after
from tests.support.templates import Map, total

ON_BOTH = pytest.mark.parametrize("store", ["sqlite", "mongo"], indirect=True)


def release(builder, **options):
    assert builder.run(stage=True, **options).ok
    assert builder.publish(**options).ok


def notes(target):
    return {each["k"]: each["note"] for each in target.query({"note": {"$exists": True}})}


def test_a_rollback_does_not_go_back_a_release_while_another_is_staged(source, target):
    Map(source, target).run()
    release(Map(source, target, 2))
    new = Map(source, target, 3)
    new.run(stage=True)
    with killed_after(0) as kill:
        new.publish()
    assert kill.happened
    with pytest.raises(ConfigurationError, match=r"is not published.*`rollback --staged`"):
        new.rollback()
    assert total(target) == 42
    new.rollback(staged=True)
    new.rollback()
    assert total(target) == 21


@ON_BOTH
def test_a_rollback_leaves_hand_made_documents_as_they_are(source, target):
    Map(source, target, name="m").run()
    target.update([{"k": k, "note": "early"} for k in ("edited", "deleted", "left")])
    new = Map(source, target, 2, name="m", query={"k": {"$lt": 5}})
    release(new)
    target.delete(["deleted"])
    target.update([{"k": k, "note": "late"} for k in ("edited", "added", 5)])
    new.rollback()
    assert notes(target) == {"left": "early", "edited": "late", "added": "late", 5: "late"}
    assert (total(target), target.count()) == (15, 9)


@ON_BOTH
def test_a_rollback_brings_back_what_the_release_took_over(source, target):
    target.update({"k": 5, "note": "mine"})
    new = Map(source, target)
    release(new, take_over=True)
    assert (notes(target), total(target)) == ({}, 21)
    new.rollback()
    assert (notes(target), target.count()) == ({5: "mine"}, 1)


@ON_BOTH
def test_a_release_replaces_a_hand_made_document_only_if_that_is_meant(source, target):
    Map(source, target, name="m", query={"k": {"$lt": 5}}).run()
    new = Map(source, target, 2, name="m")
    new.run(stage=True)
    target.update({"k": 5, "note": "mine"})
    with pytest.raises(ConfigurationError, match="--take-over"):
        new.publish()
    assert notes(target) == {5: "mine"}
    assert new.publish(take_over=True).ok
    assert (notes(target), total(target)) == ({}, 42)


@ON_BOTH
@pytest.mark.parametrize("step", ["publish", "rollback"])
def test_a_swap_that_is_taken_up_later_has_the_hand_made_documents_of_then(step, source, target):
    Map(source, target).run()
    target.update({"k": "deleted", "note": "early"})
    new = Map(source, target, 2)
    new.run(stage=True)
    if step == "rollback":
        new.publish()

    def until_the_swap_is_decided():
        kill.happened = read_record(target).swap is not None
        kill.left = 0 if kill.happened else 1

    with killed_after(1, until_the_swap_is_decided) as kill:
        getattr(new, step)()
    assert kill.happened
    target.delete(["deleted"])
    target.update({"k": "added", "note": "late"})
    assert getattr(new, step)().ok
    assert notes(target) == {"added": "late"}
    assert total(target) == (42 if step == "publish" else 21)
