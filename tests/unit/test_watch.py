"""When a watch runs a round, and what it tells."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from types import SimpleNamespace

import pytest

from prefect_builders import ConfigurationError, CopyBuilder
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.stores import MemoryStore
from prefect_builders.watch import bulletins, item_retries, turns
from prefect_builders.watch.bulletins import Bulletins, Occasion
from prefect_builders.watch.item_retries import ItemRetries
from prefect_builders.watch.pace import Pace
from prefect_builders.watch.progress import RoundSoFar, WatchSnapshot
from prefect_builders.watch.watcher import watchable

GOOD = Report(builder="b", built=1)
FAILED = Report(builder="b", ok=False, failed=1)
BROKEN = Report(builder="b", ok=False, errors=("no primary",))


def attempts(retries, keys, rounds, start=0, seconds=0):
    """When each key is tried, in rounds that begin when they are due. All fail, in `seconds`."""
    found, now = {key: [] for key in keys}, start
    for _ in range(rounds):
        retries.begin(now)
        due = list(filter(retries.is_due, keys))
        for key in due:
            found[key].append(now)
        retries.end(now + seconds * bool(due), any_failed=bool(due))
        now = retries.next_round
    return found


def waits(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_each_failed_item_waits_twice_as_long_each_time():
    retries = ItemRetries(1)
    old = attempts(retries, ["old"], 21)["old"]
    assert waits(old) == pytest.approx([2, 4, 8, 16, 32, 64, 128, 256, 300, 300], rel=0.11)

    retries.begin(now := old[-1] + 5)  # a round in which another item is edited, and fails
    assert not retries.is_due("old")
    retries.end(now, any_failed=True)
    both = attempts(retries, ["old", "new"], 7, retries.next_round)
    assert waits([now, *both["new"]]) == pytest.approx([1, 2, 4, 8], rel=0.11)
    assert not both["old"]


def test_an_item_that_fails_slowly_gets_a_small_share_of_the_time():
    times = attempts(ItemRetries(1), ["slow"], 5, seconds=5)["slow"]
    assert waits(times) == pytest.approx([55, 55], rel=0.02)


def test_very_many_failed_items_share_a_wait(monkeypatch):
    monkeypatch.setattr(item_retries, "MOST_ITEMS", 3)
    found = attempts(retries := ItemRetries(1), range(10), 7)
    assert all(waits(times) == pytest.approx([2, 4, 8], rel=0.11) for times in found.values())
    assert len(retries._waits) == 4


def test_errors_back_off_even_while_changes_come():
    pace, times = Pace(1, follows=False), []
    for _ in range(8):
        times.append(now := pace.due(changed=True))
        pace.after(BROKEN, now, now, quiet=10**6, duty_at=now)
    assert waits(times) == [1, 2, 4, 8, 16, 30, 30]


def test_only_a_fault_that_outlasts_the_retries_is_told():
    teller, now = Bulletins(Options()), datetime.now(UTC)

    def told(report, seconds=0):
        rest = {"name": "b", "lag": 0, "rate": 0, "built": 0, "as_of": now, "polls": False}
        due = teller.due([WatchSnapshot(report=report, trouble_seconds=seconds, **rest)])
        return [(bulletin.occasion, bulletin.report.built) for bulletin in due]

    assert told(None) == []
    assert told(GOOD) == [(Occasion.CAUGHT_UP, 1)]
    assert told(replace(FAILED, built=2), 1) == told(replace(GOOD, built=3)) == []
    assert told(replace(FAILED, built=5), 4) == [(Occasion.FAILING, 4)]
    assert told(replace(FAILED, built=6), 9) == []
    assert told(replace(GOOD, built=7)) == [(Occasion.RECOVERED, 2)]


def test_a_long_round_is_told_of_before_it_ends(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr(bulletins, "time", clock)
    teller = Bulletins(Options())

    def told(at, lag, report=None, failed=0):
        clock.now = at
        so_far = RoundSoFar(done=40, total=900, counts=Counts(failed=failed), ok=not failed)
        rest = {"name": "b", "rate": 0, "built": 0, "as_of": datetime.now(UTC), "polls": False}
        snapshot = WatchSnapshot(lag=lag, report=report, round=so_far, trouble_seconds=9, **rest)
        return [str(bulletin).splitlines()[0] for bulletin in teller.due([snapshot])]

    assert told(5, lag=5) == []
    assert told(11, lag=11) == ["11.0 s behind. b: 40 of 900 done in this round, 0 failed"]
    assert told(12, lag=12) == []
    assert told(13, lag=0, report=GOOD)[0].startswith("Caught up. b: 1 built")
    assert told(30, lag=15, report=GOOD) == []  # as it was said less than a minute ago
    assert told(71, lag=56, report=GOOD)[0].startswith("56.0 s behind")
    assert told(80, lag=65, report=GOOD, failed=2) == [
        "Failing, and trying again. b: 40 of 900 done in this round, 2 failed"
    ]


def test_a_builder_that_must_not_write_twice_is_refused():
    builder = CopyBuilder(MemoryStore("s"), MemoryStore("t"))
    builder.idempotent = False
    with pytest.raises(ConfigurationError, match="not idempotent"):
        watchable(builder)


def test_idle_builders_take_turns_until_one_has_work_or_a_turn_lapses(monkeypatch):
    monkeypatch.setattr(turns, "IDLE_TURN_SECONDS", 10**6)
    idle_turns = turns.IdleTurns()

    def looks_before_going_ahead():
        looks = []

        def has_work():
            looks.append(None)
            return len(looks) == 3

        with idle_turns.taken(unless=has_work):
            return len(looks)

    with idle_turns.taken(unless=lambda: False):
        assert [looks_before_going_ahead(), looks_before_going_ahead()] == [3, 3]
    assert looks_before_going_ahead() == 1

    monkeypatch.setattr(turns, "IDLE_TURN_SECONDS", -1)
    with idle_turns.taken(unless=lambda: False):
        assert looks_before_going_ahead() == 1
