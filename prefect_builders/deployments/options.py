"""What `serve` and `deploy` have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from prefect_builders.engine.options import Options, check_number
from prefect_builders.errors import ConfigurationError

HEARTBEAT_SECONDS = 30
"""The shortest interval that Prefect allows."""

BUILD_SETTINGS = ("workers", "chunks", "retries", "chunk_timeout", "max_failures")


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions:
    """What to deploy, when it runs and how.

    Parameters
    ----------
    name
        The deployment's name. By default, that of the file.
    tags
        Tags for the deployment and its runs.
    cron
        Run on a cron schedule, such as "0 3 * * *".
    interval
        Run at an interval: seconds, or a duration such as 90s, 15m, 6h or 1d.
    rrule
        Run on an iCalendar recurrence rule.
    timezone
        The schedule's time zone, such as Europe/Paris. The default is UTC.
    after
        Run whenever a builder of this name has changed something.
    select
        Deploy only the builder of this name.
    upstream
        Add what the selected builder depends on.
    downstream
        Add what depends on the selected builder.
    each
        Make one deployment for each builder, not one for the pipeline.
    workers
        Worker processes. By default, one for each core.
    chunks
        The number of chunks. By default it follows the work.
    retries
        Further attempts at a failed chunk or write. The default is 2.
    chunk_timeout
        Seconds after which an attempt at a chunk is killed.
    max_failures
        Failed items that a successful run may have. The default is 0.
    dask
        Spread the chunks over the Dask cluster with this scheduler address.
    crash_after
        Seconds without a heartbeat after which a run is marked Crashed.
    """

    name: str | None = None
    tags: list[str] = field(default_factory=list)
    cron: str | None = None
    interval: str | None = None
    rrule: str | None = None
    timezone: str | None = None
    after: list[str] = field(default_factory=list)
    select: str | None = None
    upstream: bool = False
    downstream: bool = False
    each: bool = False
    workers: int | None = None
    chunks: int | None = None
    retries: int | None = None
    chunk_timeout: float | None = None
    max_failures: int | None = None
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
        check_number("crash_after", self.crash_after, least=HEARTBEAT_SECONDS + 10, most=10**6)
        Options(**self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords of `builder_flow` that were given."""
        return {
            name: given for name in BUILD_SETTINGS if (given := getattr(self, name)) is not None
        }

    @property
    def reach(self) -> dict[str, bool]:
        """The directions in which the selection is widened."""
        return {way: True for way in ("upstream", "downstream") if getattr(self, way)}
