"""Deciding when to report on a watched builder.

The number of reports depends on how long the watch runs, and not on how many changes it builds.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from prefect_builders.engine import retries
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.watch.progress import WatchSnapshot, since

PERIOD_SECONDS = 60.0


class Occasion(Enum):
    """Why a bulletin is given."""

    CAUGHT_UP = auto()
    BEHIND = auto()
    PERIODIC = auto()
    FAILING = auto()
    RECOVERED = auto()


@dataclass(frozen=True)
class Bulletin:
    """One report on a watched builder, for the logs and the status page.

    Attributes
    ----------
    snapshot : WatchSnapshot
        The builder now, with its round in progress.
    report : Report, optional
        The work of the rounds that have ended since the last bulletin, with the failures of the
        latest one. None if no round has ended since.
    """

    occasion: Occasion
    snapshot: WatchSnapshot
    report: Report | None

    @property
    def has_news(self) -> bool:
        """False for a periodic bulletin on a builder that is well, and has had nothing to do."""
        if self.occasion is not Occasion.PERIODIC or self.snapshot.behind or not self.snapshot.ok:
            return True
        report = self.report
        return bool(report and (report.built or report.deleted or report.new_orphans))

    @property
    def level(self) -> int:
        return logging.INFO if self.snapshot.ok else logging.ERROR

    def __str__(self) -> str:
        snapshot = self.snapshot
        openings = {
            Occasion.CAUGHT_UP: "Caught up",
            Occasion.FAILING: "Failing, and trying again",
            Occasion.RECOVERED: "Recovered",
        }
        opening = openings.get(self.occasion, f"{snapshot.lag:,.1f} s behind")
        lines = []
        if self.report:
            lines.append(replace(self.report, builder=snapshot.name).summary())
        if snapshot.round and (snapshot.behind or not snapshot.round.ok):
            lines.append(snapshot.round.summary(snapshot.name))
        if not lines:
            lines.append(f"{snapshot.name}: {snapshot.state}")
        return f"{opening}. " + "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class _LastBulletin:
    """What a builder's last bulletin said, and when. `behind_at` is when one last said BEHIND."""

    at: float = -math.inf
    behind_at: float = -math.inf
    report: Report | None = None
    ok: bool = True
    behind: bool = False


class Bulletins:
    """Gives one bulletin for each builder in each period, and one whenever its health changes.

    As in any other run, a fault is not reported if it heals within the retries in `options`.
    """

    def __init__(self, options: Options) -> None:
        self._seconds_to_heal = sum(retries.delays(options)) + options.retry_delay
        self._started = time.monotonic()
        self._last: dict[str, _LastBulletin] = {}

    def due(self, snapshots: Iterable[WatchSnapshot]) -> Iterator[Bulletin]:
        """Yield a bulletin for each of the builders that is due for one."""
        for snapshot in snapshots:
            now = time.monotonic()
            last = self._last.get(snapshot.name, _LastBulletin())
            occasion = self._occasion(snapshot, last, now)
            if occasion is None:
                continue
            self._last[snapshot.name] = _LastBulletin(
                at=now,
                behind_at=now if occasion is Occasion.BEHIND else last.behind_at,
                report=snapshot.report,
                ok=snapshot.ok,
                behind=snapshot.behind,
            )
            new_work = None
            if snapshot.report and snapshot.report is not last.report:
                seconds = now - max(last.at, self._started)
                new_work = replace(since(last.report or Counts(), snapshot.report), seconds=seconds)
            yield Bulletin(occasion, snapshot, new_work)

    def _occasion(
        self, snapshot: WatchSnapshot, last: _LastBulletin, now: float
    ) -> Occasion | None:
        """Return why the builder is due for a bulletin, or None if it is not."""
        if last.ok and not snapshot.ok:
            return Occasion.FAILING if snapshot.trouble_seconds >= self._seconds_to_heal else None
        if snapshot.ok and not last.ok:
            return Occasion.RECOVERED
        if snapshot.behind:
            # A builder whose lag hovers at the threshold must not flood the logs.
            if not last.behind and now - last.behind_at >= PERIOD_SECONDS:
                return Occasion.BEHIND
        elif not snapshot.report:
            return None
        elif snapshot.ok and (last.behind or not last.report):
            return Occasion.CAUGHT_UP
        return Occasion.PERIODIC if now - last.at >= PERIOD_SECONDS else None
