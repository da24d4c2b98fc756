"""`prefect-builders prune`, which needs no Prefect server."""

from __future__ import annotations

from prefect_builders.builders import MapBuilder
from prefect_builders.cli import arguments, terminal
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.workers import explained


def prune(file: arguments.File, /, *, select: arguments.Select = None) -> None:
    """Remove the cached results of earlier versions, and of inputs that no document has now."""
    with explained():
        runnable = runnable_of(load(file), select, False, False)
        builders = runnable.builders().values() if is_graph(runnable) else [runnable]
        cached = [each for each in builders if isinstance(each, MapBuilder) and each.cache_on]
        if not cached:
            raise ConfigurationError(f"no builder in {file} has cache_on, so there is no cache.")
        for builder in cached:
            terminal.say(f"{builder.name}: {builder.prune_cache():,} removed from the cache")
