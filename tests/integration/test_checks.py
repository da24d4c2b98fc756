import pytest

from prefect_builders import CopyBuilder
from prefect_builders.errors import ConfigurationError, HeldBack
from prefect_builders.stores import MemoryStore
from tests.support.shop import Double, column, docs, edit
from tests.support.templates import KINDS, MAKERS, Map, total


def not_negative(target):
    return not target.count({"$or": [{"a": {"$lt": 0}}, {"total": {"$lt": 0}}]})


def not_too_few(target):
    assert total(target) >= 20, "too little"


@pytest.fixture
def stores():
    source, target, last = (MemoryStore(key="k") for _ in range(3))
    source.update(docs())
    return source, target, last


@pytest.mark.parametrize("make", [*MAKERS.values(), Double], ids=[*KINDS, "hand-written"])
def test_a_failed_check_holds_back_other_builders_until_it_passes(stores, make):
    source, target, last = stores
    builder, follower = make(source, target, checks=[not_negative]), CopyBuilder(target, last)
    assert "check not_negative: passed" in builder.run().summary()
    edit(source, 2, a=-5)
    for _ in range(2):  # the second has nothing to build
        report = builder.run()
        assert not report.ok
        assert "check not_negative: failed: it returned False" in report.summary()
        for held in (follower, Double(target, last)):
            with pytest.raises(HeldBack, match="failed the check not_negative"):
                held.run()
    assert last.count() == 0
    source.update(docs())
    assert builder.run().ok
    assert follower.run().built


@pytest.mark.parametrize("kind", KINDS)
def test_orphans_are_deleted_only_once_the_checks_pass(stores, kind):
    source, target, _ = stores
    builder = MAKERS[kind](source, target, delete_orphans=True, checks=[not_too_few])
    assert builder.run().ok
    whole = target.count()
    source.remove_docs({"k": 5})
    for _ in range(2):
        report = builder.run()
        assert (report.ok, report.deleted, target.count()) == (False, 0, whole)
        assert report.failed_checks[0].error.startswith("AssertionError: too little")
    edit(source, 0, a=100)
    report = builder.run()
    assert (report.ok, report.orphans, total(target)) == (True, 0, 114)
    assert report.deleted
    assert target.count() < whole


@pytest.mark.parametrize("delete_orphans", [False, True])
def test_deleting_the_bad_source_document_is_a_cure(any_store, delete_orphans):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update([*docs(), {"k": 9, "a": -1, "g": 0}])
    builder = Map(source, target, delete_orphans=delete_orphans, checks=[not_negative])
    assert not builder.run().ok
    with pytest.raises(HeldBack):
        CopyBuilder(target, MemoryStore(key="k")).run()
    source.remove_docs({"k": 9})
    assert builder.run().ok
    assert (9 in column(target, "a")) is not delete_orphans


@pytest.mark.parametrize("make", [Map, Double])
def test_dropping_a_check_lifts_its_hold(stores, make):
    source, target, last = stores
    assert not make(source, target, checks=[lambda target: False]).run().ok
    assert make(source, target).run().ok
    assert CopyBuilder(target, last).run().ok


def test_a_new_check_rebuilds_nothing_and_runs_at_once(stores):
    Map(*stores[:2]).run()
    report = Map(*stores[:2], checks=[lambda t: True, lambda t: t.count()]).run()
    assert (report.built, [check.name for check in report.failed_checks]) == (0, ["lambda 2"])
    assert "type int" in report.failed_checks[0].error


def test_a_renamed_builder_lifts_the_hold_of_its_old_name(stores):
    class Renamed(Double):
        pass

    source, target, last = stores
    edit(source, 2, a=-5)
    assert not Double(source, target, checks=[not_negative]).run().ok
    source.update(docs())
    assert Renamed(source, target, checks=[not_negative]).run().ok
    assert CopyBuilder(target, last).run().ok


def test_a_check_sees_what_a_hand_written_finalize_wrote(stores):
    class Late(Double):
        def finalize(self):
            self.target.update({"k": "sum"})
            super().finalize()

    assert Late(*stores[:2], checks=[lambda target: target.count() == 7]).run().ok


def test_checks_that_could_not_run_are_refused(stores):
    async def later(target):
        return False

    for checks in (not_negative, ["not_negative"], [later]):
        with pytest.raises(ConfigurationError, match="check"):
            Map(*stores[:2], checks=checks)
