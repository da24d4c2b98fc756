"""Two runs of one builder at once. The slow one reads first, and writes last."""

import os
from contextvars import Context

import pytest

from prefect_builders import Report
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import MOST_PASSES
from prefect_builders.engine.run import Setting
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.prechunk import prechunk
from prefect_builders.engine.steps.process import process
from tests.support import templates
from tests.support.shop import DAY, THEN, edit
from tests.support.templates import Map, total

SETTINGS = {"untracked": ["value"], "name": "Slow"}


@pytest.fixture
def meanwhile(monkeypatch):
    """Events to come, one each time that a run has read k=2 and not yet written its result."""
    events, value = [], templates.value

    def slowly(doc):
        if doc["k"] == 2 and events and not os.environ.get("MEANWHILE"):
            with monkeypatch.context() as patch:
                patch.setenv("MEANWHILE", "yes")
                Context().run(events.pop(0))
        return value(doc)

    monkeypatch.setattr(templates, "value", slowly)
    return events


def overtaking(make, pair, a):
    def event():
        edit(pair[0], 2, a=a, last_updated=THEN + a * DAY)
        assert make(*pair, **SETTINGS).run().ok

    return event


@pytest.mark.parametrize("kind", ["map", "flat map", "join", "map-reduce"])
def test_the_last_run_to_end_mends_what_it_wrote_over(make, pair, meanwhile):
    meanwhile.append(overtaking(make, pair, 100))
    report = make(*pair, **SETTINGS).run()
    assert (report.ok, total(pair[1])) == (True, 118)
    assert make(*pair, **SETTINGS).run().built == 0


def test_a_document_that_it_brought_back_is_removed_again(make, pair, meanwhile):
    def deletion():
        pair[0].remove_docs({"k": 2})
        report = make(*pair, delete_orphans=True, **SETTINGS).run()
        assert (report.ok, report.built, total(pair[1])) == (True, 0, 18)

    make(*pair, **SETTINGS).run()
    edit(pair[0], 2, a=50)
    meanwhile.append(deletion)
    assert make(*pair, delete_orphans=True, **SETTINGS).run().ok
    assert total(pair[1]) == 18


def test_the_report_covers_both_passes_and_finalize_follows_the_last(pair, meanwhile):
    class Noting(Map):
        def finalize(self):
            totals.append(total(self.target))

    totals = []
    meanwhile.append(overtaking(Noting, pair, 100))
    report = run_locally(Noting(*pair, **SETTINGS), Options(), Setting(in_process=True))
    assert (report.built, report.unchanged, totals) == (7, 0, [118, 118])


def test_a_run_in_steps_mends_it_as_it_is_finalized(pair, meanwhile):
    builder = Map(*pair, **SETTINGS)
    plan = prechunk(builder, Options(chunks=1))
    edit(pair[0], 0, a=10)
    assert Map(*pair, **SETTINGS).run().ok
    process(builder, plan.run, 1)
    edit(pair[0], 1, a=20)
    assert (finalize(builder, plan.run).ok, total(pair[1])) == (True, 48)


def test_a_run_with_older_code_is_red_and_leaves_the_record_to_the_newer(make, pair, meanwhile):
    meanwhile.append(lambda: make(*pair, factor=2, **SETTINGS).run())
    report = make(*pair, **SETTINGS).run()
    assert not report.ok
    assert "a later run has built" in report.errors[0]
    assert (make(*pair, factor=2, **SETTINGS).run().ok, total(pair[1])) == (True, 42)


def test_the_newer_mends_what_it_wrote_if_that_ends_last(pair, meanwhile):
    def newer_run_begins():
        plans.append(prechunk(Map(*pair, factor=2, **SETTINGS), Options(chunks=1)))
        process(Map(*pair, factor=2, **SETTINGS), plans[0].run, 1)

    plans = []
    meanwhile.append(newer_run_begins)
    assert not Map(*pair, **SETTINGS).run().ok
    assert (finalize(Map(*pair, factor=2, **SETTINGS), plans[0].run).ok, total(pair[1])) == (
        True,
        42,
    )


@pytest.mark.parametrize("narrowed", [{"limit": 10}, {"query": {"a": 3}}])
def test_a_narrowed_run_cannot_mend_and_is_red(pair, meanwhile, narrowed):
    meanwhile.append(overtaking(Map, pair, 100))
    report = Map(*pair, **SETTINGS).run(**narrowed)
    assert (type(report), report.ok) == (Report, False)
    assert "no limit or query" in report.errors[0]


def never_ending(pair, a, plans):
    """A second run builds an edit, and is then killed or still at work."""

    def event():
        edit(pair[0], 2, a=a, last_updated=THEN + a * DAY)
        plans.append(prechunk(Map(*pair, **SETTINGS), Options(chunks=1)))
        process(Map(*pair, **SETTINGS), plans[-1].run, 1)

    return event


def test_a_run_mends_it_though_the_other_never_ends(pair, meanwhile):
    meanwhile.append(never_ending(pair, 100, []))
    assert (Map(*pair, **SETTINGS).run().ok, total(pair[1])) == (True, 118)


def test_a_further_pass_leaves_the_mending_to_a_run_that_is_still_writing(pair, meanwhile):
    plans = []
    meanwhile += [never_ending(pair, a, plans) for a in (50, 100)]
    assert Map(*pair, **SETTINGS).run().built == 7
    assert (finalize(Map(*pair, **SETTINGS), plans[-1].run).ok, total(pair[1])) == (True, 118)


def test_a_run_that_is_overlapped_again_and_again_is_red(pair, meanwhile):
    meanwhile += [overtaking(Map, pair, 100 + n) for n in range(MOST_PASSES)]
    report = Map(*pair, **SETTINGS).run()
    assert not report.ok
    assert f"after {MOST_PASSES} passes: another run overlapped it" in report.errors[0]


def test_a_run_that_built_nothing_is_no_overlap(pair, meanwhile):
    Map(*pair, **SETTINGS).run()
    meanwhile.append(lambda: Map(*pair, **SETTINGS).run())
    beside, alone = (Map(*pair, **SETTINGS).run(full=True) for _ in range(2))
    assert (meanwhile, beside.numbers()) == ([], alone.numbers())
