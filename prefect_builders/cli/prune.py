"""`prefect-builders prune`, which needs no Prefect server."""

from __future__ import annotations

from prefect_builders.builders import MapBuilder
from prefect_builders.cli import arguments, terminal
from prefect_builders.engine.protocol import name_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.workers import explained


def prune(
    file: arguments.File, /, *, select: arguments.Select = None, as_json: arguments.AsJson = False
) -> None:
    """Remove the cached results of earlier versions, and of inputs that no document has now."""
    with terminal.output_to_stderr(as_json), explained():
        runnable = runnable_of(load(file), select, False, False)
        builders = runnable.builders() if is_graph(runnable) else {name_of(runnable): runnable}
        cached = {n: b for n, b in builders.items() if isinstance(b, MapBuilder) and b.cache_on}
        if not cached:
            raise ConfigurationError(f"no builder in {file} has cache_on, so there is no cache.")
        removed = {name: builder.prune_cache() for name, builder in cached.items()}
    if as_json:
        terminal.say_json(removed)
    else:
        for name, count in removed.items():
            terminal.say(f"{name}: {count:,} removed from the cache")
