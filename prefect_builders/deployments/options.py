"""What `serve` and `deploy` have in common."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from prefect_builders.engine.options import check_number
from prefect_builders.errors import ConfigurationError

HEARTBEAT_SECONDS = 30
"""The shortest interval that Prefect allows."""
_LEAST_CRASH_SECONDS = HEARTBEAT_SECONDS + 10
_MOST_SECONDS = 10**6
NOT_IN_A_NAME = frozenset("/%&><")
"""The characters that Prefect refuses in a name."""


def check_name(kind: str, name: str | None) -> None:
    """Refuse a name that Prefect would not accept. None means that no name was given."""
    if name is not None and (not name.strip() or set(name) & NOT_IN_A_NAME):
        raise ConfigurationError(f"the {kind} {name!r} must be text without / % & > or <.")


def _list_of_names(option: str, given: str | Iterable[str]) -> list[str]:
    """Return the names that an option was given, either as one text or as several."""
    names = [given] if isinstance(given, str) else list(given)
    if not all(names):
        raise ConfigurationError(f"{option} cannot hold an empty name.")
    return names


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions:
    """What to deploy, when it runs and how.

    Parameters
    ----------
    name
        The deployment's name. By default, that of the file.
    replace
        Replace a deployment of that name even though it runs another file.
    tags
        Tags for the deployment and its runs, beside the names of its collections.
    cron
        Run on a cron schedule, such as "0 3 * * *".
    interval
        Run at an interval: seconds, or a duration such as 90s, 15m, 6h or 1d.
    rrule
        Run on an iCalendar recurrence rule.
    timezone
        The schedule's time zone, such as Europe/Paris. The default is UTC.
    after
        Run whenever a builder of this name has changed something and ended well.
    watch
        Keep one watch alive, which builds each change as it happens, instead of a schedule.
    poll
        With watch, the seconds between two looks at a store that has no change feed.
    select
        Deploy only the builder of this name.
    upstream
        Add what the selected builder depends on.
    downstream
        Add what depends on the selected builder.
    each
        Make one deployment for each builder, not one for the pipeline.
    dask
        Spread the chunks over the Dask cluster with this scheduler address.
    crash_after
        Seconds without a heartbeat after which a run is marked Crashed.
    """

    name: str | None = None
    replace: bool = False
    tags: list[str] = field(default_factory=list)
    cron: str | None = None
    interval: str | None = None
    rrule: str | None = None
    timezone: str | None = None
    after: list[str] = field(default_factory=list)
    watch: bool = False
    poll: float | None = None
    select: str | None = None
    upstream: bool = False
    downstream: bool = False
    each: bool = False
    dask: str | None = None
    crash_after: int = 300

    def __post_init__(self) -> None:
        # The class is frozen, so a plain assignment would raise.
        object.__setattr__(self, "tags", _list_of_names("tags", self.tags))
        object.__setattr__(self, "after", _list_of_names("after", self.after))
        check_name("name", self.name)
        if self.each and self.select:
            raise ConfigurationError("give each or select, but not both.")
        if (self.upstream or self.downstream) and not self.select:
            raise ConfigurationError("upstream and downstream need a builder to select.")
        not_for_a_watch = {**self.schedules, "after": self.after, "dask": self.dask}
        for option, value in not_for_a_watch.items():
            if self.watch and value:
                raise ConfigurationError(f"give watch or {option}, but not both.")
        if self.poll is not None and not self.watch:
            raise ConfigurationError("poll goes with watch. For a schedule, give interval.")
        check_number("poll", self.poll, least=0, most=_MOST_SECONDS, whole=False)
        check_number(
            "crash_after", self.crash_after, least=_LEAST_CRASH_SECONDS, most=_MOST_SECONDS
        )

    @property
    def schedules(self) -> dict[str, str]:
        """The schedules that were given, by their kind."""
        kinds = {"cron": self.cron, "interval": self.interval, "rrule": self.rrule}
        return {kind: value for kind, value in kinds.items() if value is not None}

    @property
    def directions(self) -> dict[str, bool]:
        """The directions in which the selection is widened, as keywords for `as_flow`."""
        directions = {"upstream": self.upstream, "downstream": self.downstream}
        return {direction: True for direction, chosen in directions.items() if chosen}
