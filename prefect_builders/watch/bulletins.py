"""What is worth telling about a watch. It grows with time, however many changes there are."""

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
from prefect_builders.watch.progress import Snapshot, since

PERIOD_SECONDS = 60.0


class Occasion(Enum):
    CAUGHT_UP = auto()
    BEHIND = auto()
    PERIODIC = auto()
    FAILING = auto()
    RECOVERED = auto()


@dataclass(frozen=True)
class Bulletin:
    """News of one builder.

    Attributes
    ----------
    snapshot : Snapshot
        The builder now, with its round in progress.
    report : Report, optional
        The work of the rounds that have ended since the last bulletin, with the failures of the
        latest one. None if no round has ended since.
    """

    occasion: Occasion
    snapshot: Snapshot
    report: Report | None

    @property
    def has_news(self) -> bool:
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


@dataclass(frozen=True)
class _Told:
    """What a builder's last bulletin said, and when. `behind_at` is when one last said BEHIND."""

    at: float = -math.inf
    behind_at: float = -math.inf
    report: Report | None = None
    ok: bool = True
    behind: bool = False


class Bulletins:
    """One for each builder in a period, and one when it begins or ceases to fail or to be behind.

    A fault that heals within the retries that `options` allow is not told, as in any other run.
    """

    def __init__(self, options: Options) -> None:
        self._patience = sum(retries.delays(options)) + options.retry_delay
        self._started = time.monotonic()
        self._told: dict[str, _Told] = {}

    def due(self, snapshots: Iterable[Snapshot]) -> Iterator[Bulletin]:
        for snapshot in snapshots:
            now = time.monotonic()
            told = self._told.get(snapshot.name, _Told())
            occasion = self._occasion(snapshot, told, now)
            if occasion is None:
                continue
            behind_at = now if occasion is Occasion.BEHIND else told.behind_at
            self._told[snapshot.name] = _Told(
                now, behind_at, snapshot.report, snapshot.ok, snapshot.behind
            )
            news = None
            if snapshot.report and snapshot.report is not told.report:
                seconds = now - max(told.at, self._started)
                news = replace(since(told.report or Counts(), snapshot.report), seconds=seconds)
            yield Bulletin(occasion, snapshot, news)

    def _occasion(self, snapshot: Snapshot, told: _Told, now: float) -> Occasion | None:
        if told.ok and not snapshot.ok:
            return Occasion.FAILING if snapshot.trouble_seconds >= self._patience else None
        if snapshot.ok and not told.ok:
            return Occasion.RECOVERED
        if snapshot.behind:
            # A builder whose lag hovers at the threshold must not flood the logs.
            if not told.behind and now - told.behind_at >= PERIOD_SECONDS:
                return Occasion.BEHIND
        elif not snapshot.report:
            return None
        elif snapshot.ok and (told.behind or not told.report):
            return Occasion.CAUGHT_UP
        return Occasion.PERIODIC if now - told.at >= PERIOD_SECONDS else None
