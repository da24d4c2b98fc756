"""When a watch runs a round, and what it tells."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from prefect_builders import ConfigurationError, CopyBuilder
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.stores import MemoryStore
from prefect_builders.watch.bulletins import Bulletins, Occasion
from prefect_builders.watch.pace import Pace
from prefect_builders.watch.progress import Snapshot
from prefect_builders.watch.watcher import watchable

GOOD = Report(builder="b", built=1)
FAILED = Report(builder="b", ok=False, failed=1)
BROKEN = Report(builder="b", ok=False, errors=("no primary",))


def waits(pace, report, rounds, seconds=0, changed=False):
    """The pause after each of some rounds, which all begin when they are due."""
    found = []
    for _ in range(rounds):
        began = pace.due(changed)
        pace.after(report, began, began + seconds, quiet=10**6)
        found.append(pace.due(changed) - began - seconds)
    return found


def test_failed_items_wait_twice_as_long_each_time_and_keep_no_change_waiting():
    pace = Pace(1, follows=False, retries_items=True)
    assert waits(pace, FAILED, 11) == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    now = pace.due(changed=True)
    assert not pace.retries(now)
    pace.after(replace(FAILED, failed_earlier=1), now, now, quiet=10**6)  # another item fails
    assert pace.due(changed=False) == pytest.approx(now + 1)


def test_items_that_fail_slowly_get_a_small_share_of_the_time():
    assert waits(Pace(1, False, True), FAILED, 3, seconds=5) == [1, 50, 50]


def test_items_are_not_tried_again_if_the_builder_says_so():
    assert waits(Pace(1, False, retries_items=False), FAILED, 2) == [10**6, 10**6]


def test_errors_back_off_even_while_changes_come():
    assert waits(Pace(1, False, True), BROKEN, 7, changed=True) == [1, 2, 4, 8, 16, 30, 30]


def test_only_a_fault_that_outlasts_the_retries_is_told():
    bulletins, now = Bulletins(Options()), datetime.now(UTC)

    def told(report, seconds=0):
        rest = {"name": "b", "lag": 0, "rate": 0, "built": 0, "as_of": now, "polls": False}
        due = bulletins.due([Snapshot(report=report, trouble_seconds=seconds, **rest)])
        return [(bulletin.occasion, bulletin.report.built) for bulletin in due]

    assert told(None) == []
    assert told(GOOD) == [(Occasion.CAUGHT_UP, 1)]
    assert told(replace(FAILED, built=2), 1) == told(replace(GOOD, built=3)) == []
    assert told(replace(FAILED, built=5), 4) == [(Occasion.FAILING, 4)]
    assert told(replace(FAILED, built=6), 9) == []
    assert told(replace(GOOD, built=7)) == [(Occasion.RECOVERED, 2)]


def test_a_builder_that_must_not_write_twice_is_refused():
    builder = CopyBuilder(MemoryStore("s"), MemoryStore("t"))
    builder.idempotent = False
    with pytest.raises(ConfigurationError, match="not idempotent"):
        watchable(builder)
