"""Turning `cron`, `interval` or `rrule` into a schedule that Prefect accepts and will fire."""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from typing import cast
from zoneinfo import ZoneInfo

from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule, RRuleSchedule
from prefect.server.schemas import schedules as server
from prefect.utilities.asyncutils import run_coro_as_sync

from prefect_builders.deployments.options import DeploymentOptions
from prefect_builders.durations import seconds_in
from prefect_builders.errors import ConfigurationError

Schedule = CronSchedule | IntervalSchedule | RRuleSchedule
_LONGEST = timedelta(days=3_660)


def schedule_of(options: DeploymentOptions) -> Schedule | None:
    """Return the one schedule that the options give, or None if they give none."""
    given = options.schedules
    if len(given) > 1:
        raise ConfigurationError(f"give one schedule, not {' and '.join(given)}.")
    if options.cron is not None:
        return _cron(options.cron, _zone(options.timezone))
    if options.interval is not None:
        return _interval(options.interval, _zone(options.timezone))
    if options.rrule is not None:
        return _rrule(options.rrule, _zone(options.timezone))
    if options.timezone is not None:
        raise ConfigurationError("a timezone needs a schedule: cron, interval or rrule.")
    return None


def _zone(name: str | None) -> ZoneInfo:
    try:
        return ZoneInfo("UTC" if name is None else name)
    except (KeyError, ValueError, OSError):
        raise ConfigurationError(f"{name!r} is not a time zone, such as Europe/Paris.") from None


def _cron(text: str, zone: ZoneInfo) -> CronSchedule:
    try:
        schedule = CronSchedule(cron=text, timezone=zone.key)
    except ValueError:
        raise ConfigurationError(
            f"{text!r} is not a cron schedule. Give minute, hour, day, month and weekday, "
            "as in '0 3 * * *'."
        ) from None
    try:
        run_coro_as_sync(server.CronSchedule(cron=text).get_dates(n=1))  # as its scheduler will
    except ValueError:
        raise ConfigurationError(f"the cron schedule {text!r} would never fire.") from None
    return schedule


def _interval(given: object, zone: ZoneInfo) -> IntervalSchedule:
    text = str(given.total_seconds() if isinstance(given, timedelta) else given)
    seconds = seconds_in(text) or 0
    if not 1 <= seconds <= _LONGEST.total_seconds():
        raise ConfigurationError(
            f"{text!r} is not an interval from a second to ten years, such as 90s, 15m, 6h or 1d."
        )
    # Counted from a fixed midnight. Counting from now would put the run off at every deploy.
    anchor = datetime(2024, 1, 1, tzinfo=zone)
    length = timedelta(seconds=seconds)
    return IntervalSchedule(interval=length, anchor_date=anchor, timezone=zone.key)


def _rrule(text: str, zone: ZoneInfo) -> RRuleSchedule:
    try:
        schedule = RRuleSchedule(rrule=text, timezone=zone.key)
    except (ValueError, TypeError):
        raise ConfigurationError(
            f"{text!r} is not a recurrence rule, such as 'FREQ=WEEKLY;BYDAY=MO;BYHOUR=3'."
        ) from None
    # Prefect gives a rule without DTSTART a start of its own.
    started = cast(RRuleSchedule, DeploymentScheduleCreate(schedule=schedule).schedule)
    # With an interval of 0, the search for the next time would never end.
    never_advances = re.search(r"INTERVAL=(-|0+\b)", text.upper())
    if never_advances or not started.to_rrule().after(datetime.now(zone)):
        raise ConfigurationError(
            f"the rule {text!r} would never fire. Without DTSTART, COUNT counts from 2020."
        )
    return schedule
