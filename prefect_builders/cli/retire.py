"""`prefect-builders retire`, which needs no Prefect server."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.exit import REFUSED
from prefect_builders.cli.looking import looking_into
from prefect_builders.engine.door import define
from prefect_builders.errors import ConfigurationError
from prefect_builders.housekeeping import retire as retiring
from prefect_builders.housekeeping.finding import Found, find_in, manifests_of, targets_near
from prefect_builders.housekeeping.scrub import scrub_files
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.stores import Store


def retire(
    file: arguments.File, name: str, /, *, target: str | None = None, yes: bool = False
) -> int:
    """Remove a builder's documents and all its records. Without --yes, only show what would go.

    Parameters
    ----------
    name
        The builder's name. If the file no longer has it, the file's databases are searched.
    target
        Its target, as this command shows it. This is needed if several builders have that name.
    yes
        Go ahead. It cannot be undone.
    """
    with looking_into(file, False, None, False, False) as builders, ExitStack() as cleanup:
        definitions = {label: define(builder) for label, builder in builders.by_name.items()}
        found = _find(definitions, name, target)
        cleanup.callback(found.target.close)
        removals = retiring.removals_for(found)
        if yes:
            retiring.retire(found, removals)
            scrub_files([], [found.target])
    terminal.say(f"{'Retired' if yes else 'To retire'} {found.name}:")
    for removal in removals:
        what = "the whole store, with " if removal.whole else ""
        terminal.say(f"  {removal.store}: {what}{removal.documents:,} documents")
    if not (found.records or found.pairs):
        terminal.note(f"{found.name} is hand-written, so its documents are not known, and stay.")
    if not yes:
        terminal.note("Nothing was changed. To remove all this, add --yes.")
        return REFUSED
    if name in definitions:
        terminal.note(f"Take {name} out of {file}, or its next run builds everything again.")
    return 0


def _find(definitions: dict[str, Definition], name: str, target: str | None) -> Found:
    """Look in the builder's own target if the file has it, and then in wider circles."""
    targets = [store for each in definitions.values() for store in each.targets]
    if name in definitions and target is None:
        own = definitions[name]
        circles: list[Iterable[Store]] = [own.targets[:1]]
        name = own.name
    else:
        stores = [store for each in definitions.values() for store in each.sources]
        stores += [store.sibling(manifest.SUFFIX, manifest.KEY) for store in targets]
        circles = [targets, targets_near(stores)]
    known: set[str] = set()
    for circle in circles:
        candidates = [store for store in circle if target in (None, store.name)]
        found = find_in(candidates, name)
        if len(found) == 1:
            return found[0]
        if found:
            choices = ", ".join(each.target.name for each in found)
            raise ConfigurationError(f"{name} has written {choices}. Choose one with --target.")
        known.update(record.given_name for store in candidates for record in manifests_of(store))
    recorded = ", ".join(sorted(known - {""})) or "none"
    raise ConfigurationError(f"there is no record of a builder {name!r}. Recorded are: {recorded}.")
