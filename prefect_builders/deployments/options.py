"""What `serve` and `deploy` have in common."""

from __future__ import annotations

from dataclasses import dataclass, field

from prefect_builders.engine.options import check_number
from prefect_builders.errors import ConfigurationError

HEARTBEAT_SECONDS = 30
"""The shortest interval that Prefect allows."""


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
        for name in ("tags", "after"):
            values = getattr(self, name)
            object.__setattr__(self, name, [values] if isinstance(values, str) else list(values))
            if not all(getattr(self, name)):
                raise ConfigurationError(f"{name} cannot hold an empty name.")
        if self.name is not None and (not self.name.strip() or set(self.name) & set("/%&><")):
            raise ConfigurationError(f"the name {self.name!r} must be text without / % & > or <.")
        if self.each and self.select:
            raise ConfigurationError("give each or select, but not both.")
        if (self.upstream or self.downstream) and not self.select:
            raise ConfigurationError("upstream and downstream need a builder to select.")
        for name in ("cron", "interval", "rrule", "after", "dask") if self.watch else ():
            if getattr(self, name):
                raise ConfigurationError(f"give watch or {name}, but not both.")
        if self.poll is not None and not self.watch:
            raise ConfigurationError("poll goes with watch. For a schedule, give interval.")
        check_number("poll", self.poll, least=0, most=10**6, whole=False)
        check_number("crash_after", self.crash_after, least=HEARTBEAT_SECONDS + 10, most=10**6)

    @property
    def reach(self) -> dict[str, bool]:
        """The directions in which the selection is widened."""
        return {way: True for way in ("upstream", "downstream") if getattr(self, way)}
