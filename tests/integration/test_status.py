"""A builder's status: what a run settles, its times and its lag, and `status --max-age`."""

import json
import os
from datetime import timedelta
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_builders import CopyBuilder
from prefect_builders.cli.status import status as status_command
from prefect_builders.engine.inspection import status as gathering
from prefect_builders.engine.inspection.status import (
    settles_status,
    status_from_report,
    status_of,
    statuses_of,
)
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.errors import ConfigurationError, HeldBack
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.timestamps import utc_now
from tests.support.shop import DAY, THEN, Double, docs, edit
from tests.support.templates import KINDS, MAKERS, Map

KEYS = st.integers(0, 5)
STEPS = st.fixed_dictionaries(
    {
        "edited": st.sets(KEYS, max_size=2),
        "removed": st.sets(KEYS, max_size=1),
        "broken": st.sets(KEYS, max_size=2),
        "check_fails": st.sampled_from([False, False, False, True]),
        "factor": st.sampled_from([1, 1, 2]),
        "options": st.sampled_from(
            [
                {},
                {},
                {"max_failures": 2},
                {"retry_failed": False},
                {"full": True},
                {"keep_results": True},
                {"limit": 1},
                {"query": {"k": 1}},
            ]
        ),
    }
)
ORPHANS = st.sampled_from(
    [{}, {"delete_orphans": True}, {"delete_orphans": False}, {"archive": True}]
)


def run(builder, **options):
    setting = Setting(in_process=True)
    return run_locally(builder, Options(retries=0, workers=1, **options), setting)


def passes(target):
    return not os.environ["CHECK_FAILS"]


@pytest.fixture
def stores():
    source, target, last = (MemoryStore(key="k") for _ in range(3))
    source.update(docs())
    return source, target, last


@pytest.fixture
def an_hour_later(monkeypatch):
    return lambda: monkeypatch.setattr(gathering, "utc_now", lambda: utc_now() + timedelta(hours=1))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(steps=st.lists(STEPS, min_size=2, max_size=4), orphans=ORPHANS)
def test_what_a_run_settles_is_what_the_stores_say(kind, steps, orphans):
    source, target, last = (MemoryStore(key="k") for _ in range(3))
    source.update(docs())
    for day, step in enumerate(steps, 1):
        dated = {"g": 0, "last_updated": THEN + day * DAY}
        source.update([{"k": k, "a": 10 * day + k, **dated} for k in step["edited"]])
        source.remove_docs({"k": {"$in": list(step["removed"])}})
        first = MAKERS[kind](source, target, step["factor"], checks=[passes], **orphans)
        faults = {"BROKEN": " ".join(map(str, step["broken"]))}
        faults["CHECK_FAILS"] = "yes" * step["check_fails"]
        for builder, options in [(first, step["options"]), (CopyBuilder(target, last), {})]:
            with mock.patch.dict(os.environ, faults):
                try:
                    report = run(builder, **options)
                except HeldBack:
                    continue
                asked = status_of(builder)
            if settles_status(builder, report, Options(**options)):
                settled = status_from_report(builder, report, utc_now())
                assert (settled.problems, settled.last_built) == (asked.problems, asked.last_built)


@pytest.mark.parametrize("kind", KINDS)
def test_an_idle_run_leaves_the_time_of_the_last_build(stores, kind):
    builder = MAKERS[kind](*stores[:2])
    assert status_of(builder).last_built is None
    run(builder)
    first = status_of(builder)
    assert first.last_right <= first.last_built <= first.last_run
    assert 0 < first.last_run_seconds <= (first.last_run - first.last_right).total_seconds() + 0.01

    idle = run(builder)
    assert settles_status(builder, idle, Options())
    assert status_of(builder).last_built == idle.last_built == first.last_built
    stores[0].remove_docs({"k": 1})
    assert run(builder).last_built > first.last_built


def test_the_lag_counts_from_the_last_right_run_of_all_upstream(stores, an_hour_later):
    source, target, last = stores
    builders = {"first": Map(source, target), "second": CopyBuilder(target, last)}

    def lags():
        found = statuses_of(builders, lambda name: {"first"} if name == "second" else set())
        return [each.lag_seconds for each in found.values()]

    assert lags() == [None, None]
    for builder in builders.values():
        run(builder)
    an_hour_later()
    assert lags() == [0, 0]
    edit(source, 2, a=9)
    first, second = lags()
    assert first >= 3_600
    assert second == first


def test_a_hand_written_builder_is_judged_by_its_last_whole_run(stores, an_hour_later):
    class Scaled(Double):
        def __init__(self, source, target, factor=2):
            self.factor = factor
            super().__init__(source, target)

    builder = Scaled(*stores[:2])
    run(builder, query={"k": 1})
    assert status_of(builder).problems == ["no whole run is recorded"]
    report = run(builder)
    whole = status_of(builder)
    assert (whole.fresh, whole.last_built) == (True, report.last_built)
    assert whole.last_run_seconds == (whole.last_built - whole.as_of).total_seconds()

    run(builder, query={"kk": 1})
    run(builder, limit=1)
    assert (status_of(builder).fresh, status_of(builder).as_of) == (True, whole.as_of)
    run(Scaled(*stores[:2], factor=5), query={"k": 1})
    run(builder, query={"k": 2})
    assert status_of(builder).problems == ["its last run had other parameters"]

    run(builder)
    an_hour_later()
    assert status_of(builder).is_within(7_200)
    assert not status_of(builder).is_within(3_000)


def test_a_hand_written_run_of_an_earlier_release_still_counts(stores):
    builder = Double(*stores[:2])
    run(builder)
    stores[1].sibling("_runs", "entry").remove_docs({"entry": {"$regex": "/value/note$"}})
    status = status_of(builder)
    assert (status.fresh, status.last_run_ok, status.last_run_seconds) == (True, True, None)


SHOP = """
from prefect_builders.stores import SQLiteStore
from tests.support.templates import Map

__builder__ = Map(*(SQLiteStore({path!r}, name, key="k") for name in ("source", "target")))
"""


def test_max_age_forgives_waiting_work_and_no_fault(
    sqlite, tmp_path, capsys, monkeypatch, an_hour_later
):
    source = sqlite("source", key="k")
    source.update(docs())
    file = tmp_path / "aged.py"
    file.write_text(SHOP.format(path=str(source.path)))
    builder = Map(source, sqlite("target", key="k"))

    def exit_with(max_age):
        return status_command(str(file), max_age=max_age)

    assert exit_with("1d") == 1  # it was never right
    run(builder)
    an_hour_later()
    assert exit_with("1s") == 0
    edit(source, 2, a=9)
    assert [exit_with(age) for age in (None, "30m", "2h")] == [1, 1, 0]
    assert "60 min  1 stale" in capsys.readouterr().out

    status_command(str(file), as_json=True)
    [told] = json.loads(capsys.readouterr().out)
    assert (told["lag_seconds"] >= 3_600, told["last_run_seconds"] > 0) == (True, True)
    monkeypatch.setenv("BROKEN", "2")
    run(builder)
    assert exit_with("2h") == 1
    with pytest.raises(ConfigurationError, match="not a length of time"):
        exit_with("soon")


def test_the_table_is_aligned_after_a_name_in_wide_characters(sqlite, tmp_path, capsys):
    source = sqlite("source", key="k")
    source.update(docs())
    file = tmp_path / "wide.py"
    file.write_text(SHOP.format(path=str(source.path)).replace('"target"', '"注文"'), "utf-8")
    status_command(str(file))
    headings, row = capsys.readouterr().out.splitlines()
    assert "注文" in row
    assert row.index("6 stale") + len("注文") == headings.index("status")  # two cells for each
