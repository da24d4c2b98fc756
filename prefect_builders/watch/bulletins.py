"""What is worth telling about a watch. It grows with time, however many changes there are."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto

from prefect_builders.engine import retries
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.watch.progress import Snapshot, since

PERIOD_SECONDS = 60.0


class Occasion(Enum):
    CAUGHT_UP = auto()
    PERIODIC = auto()
    FAILING = auto()
    RECOVERED = auto()


@dataclass(frozen=True)
class Bulletin:
    """`report` has the work since the builder's last bulletin, and its present failures."""

    name: str
    occasion: Occasion
    report: Report
    lag: float
    as_of: datetime

    @property
    def has_news(self) -> bool:
        report = self.report
        changed = report.built or report.deleted or report.new_orphans
        behind = self.lag > PERIOD_SECONDS
        return bool(changed or behind or not report.ok or self.occasion is not Occasion.PERIODIC)

    @property
    def level(self) -> int:
        return logging.ERROR if not self.report.ok else logging.INFO

    def __str__(self) -> str:
        opening = {
            Occasion.CAUGHT_UP: "Caught up",
            Occasion.PERIODIC: f"{self.lag:.1f} s behind",
            Occasion.FAILING: "Failing, and trying again",
            Occasion.RECOVERED: "Recovered",
        }
        return f"{opening[self.occasion]}. {replace(self.report, builder=self.name).summary()}"


class Bulletins:
    """One for each builder in a period, and one when it begins or ceases to fail.

    A fault that heals within the retries that `options` allow is not told, as in any other run.
    """

    def __init__(self, options: Options) -> None:
        self._patience = sum(retries.delays(options)) + options.retry_delay
        self._started = time.monotonic()
        self._last: dict[str, tuple[float, Report]] = {}

    def due(self, snapshots: Iterable[Snapshot]) -> Iterator[Bulletin]:
        for snapshot in snapshots:
            name, report, now = snapshot.name, snapshot.report, time.monotonic()
            at, told = self._last.get(name, (-math.inf, None))
            if report and (occasion := self._occasion(snapshot, report, told, now - at)):
                self._last[name] = now, report
                news = replace(
                    since(told or Counts(), report), seconds=now - max(at, self._started)
                )
                yield Bulletin(name, occasion, news, snapshot.lag, snapshot.as_of)

    def _occasion(
        self, snapshot: Snapshot, report: Report, told: Report | None, age: float
    ) -> Occasion | None:
        if not report.ok and (told is None or told.ok):
            return Occasion.FAILING if snapshot.trouble_seconds >= self._patience else None
        if told is None:
            return Occasion.CAUGHT_UP
        if report.ok and not told.ok:
            return Occasion.RECOVERED
        return Occasion.PERIODIC if age >= PERIOD_SECONDS else None
