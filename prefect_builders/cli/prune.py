"""`prefect-builders prune`, which needs no Prefect server."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timedelta

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import looking_into
from prefect_builders.durations import seconds_in
from prefect_builders.engine.door import define
from prefect_builders.errors import ConfigurationError
from prefect_builders.housekeeping import prune as pruning
from prefect_builders.housekeeping.scrub import scrub_files
from prefect_builders.stores.documents.timestamps import utc_now


def prune(
    file: arguments.File,
    /,
    *,
    older_than: str | None = None,
    select: arguments.Select = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Remove all that the builders keep of deleted documents, and of earlier versions.

    That is removed orphans, unneeded cached results, old runs, and staged or previous releases.

    Parameters
    ----------
    older_than
        Keep what is more recent than this, such as 12h or 30d. By default nothing is kept.
    """
    before = None if older_than is None else _time_before(older_than)
    results = {}
    with looking_into(file, as_json, select, False, False) as builders:
        names = [name for name in builders.by_name if not builders.awaits_sources(name)]
        definitions = {name: define(builders.by_name[name]) for name in names}
        # With --json, these lines go to standard error. Each is said as soon as it is true.
        for name, definition in definitions.items():
            results[name] = pruning.prune(definition, before)
            for line in _lines(results[name]):
                terminal.say(f"{name}: {line}")
        sources = [store for each in definitions.values() for store in each.sources]
        targets = [store for each in definitions.values() for store in each.targets]
        for path in scrub_files(sources, targets):
            terminal.note(f"{path.name} was rewritten without its deleted bytes.")
    for name, pruned in results.items():
        for line in pruned.left:
            terminal.note(f"{name} may still hold deleted data: {line}")
    if as_json:
        terminal.say_json({name: pruned.removed.total() for name, pruned in results.items()})


def _time_before(older_than: str) -> datetime:
    seconds = seconds_in(older_than)
    if seconds is None:
        raise ConfigurationError(
            f"--older-than {older_than!r} is not a length of time, such as 90s, 15m, 6h or 30d."
        )
    now = utc_now()
    return now - timedelta(seconds=min(seconds, (now - datetime(1970, 1, 1)).total_seconds()))


def _lines(pruned: pruning.Pruned) -> Iterator[str]:
    for title, count in pruned.removed.items():
        if count:
            yield f"{count:,} removed from {title}"
    for release in pruned.releases:
        yield f"dropped the release {release}"
    if not (pruned.removed.total() or pruned.releases):
        yield "nothing to remove"
