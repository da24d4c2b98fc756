from datetime import timedelta

import pytest

from prefect_builders import ConfigurationError
from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.deployments.schedules import schedule_of


def schedule(**options):
    return schedule_of(DeploymentOptions(**options))


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("90", 90),
        (90, 90),
        ("15m", 900),
        ("1.5h", 5_400),
        ("1d", 86_400),
        (timedelta(hours=1), 3_600),
    ],
)
def test_intervals(given, seconds):
    assert schedule(interval=given).interval == timedelta(seconds=seconds)


def test_an_interval_counts_from_a_fixed_local_midnight():
    first, again = (schedule(interval="1d", timezone="Asia/Tokyo") for _ in range(2))
    assert first == again
    assert (first.anchor_date.hour, first.anchor_date.utcoffset()) == (0, timedelta(hours=9))


def test_cron_rrule_and_none():
    assert schedule() is None
    assert schedule(cron="0 3 * * *").timezone == "UTC"
    weekly = schedule(rrule="FREQ=WEEKLY;BYDAY=MO", timezone="Europe/Paris")
    assert (weekly.rrule, weekly.timezone) == ("FREQ=WEEKLY;BYDAY=MO", "Europe/Paris")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"cron": "61 * * * *"}, "not a cron schedule"),
        ({"cron": ""}, "not a cron schedule"),
        ({"cron": "0 0 30 2 *"}, "would never fire"),
        ({"rrule": "weekly"}, "not a recurrence rule"),
        ({"rrule": "BYDAY=MO"}, "not a recurrence rule"),
        ({"rrule": "FREQ=DAILY;COUNT=3"}, "would never fire"),
        ({"rrule": "FREQ=DAILY;INTERVAL=0"}, "would never fire"),
        ({"interval": "0"}, "not an interval"),
        ({"interval": "-5m"}, "not an interval"),
        ({"interval": "9" * 400}, "not an interval"),
        ({"interval": "5m", "cron": "* * * * *"}, "one schedule, not cron and interval"),
        ({"interval": "5m", "timezone": "Mars/Olympus"}, "not a time zone"),
        ({"interval": "5m", "timezone": "../UTC"}, "not a time zone"),
        ({"timezone": "UTC"}, "needs a schedule"),
    ],
)
def test_mistakes(options, problem):
    with pytest.raises(ConfigurationError, match=problem):
        schedule(**options)
