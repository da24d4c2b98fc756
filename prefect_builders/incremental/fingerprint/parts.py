"""A builder's fingerprint, which joins the entries of a walk into one digest and named parts.

The digest is stored in every target document, so a change to the rules in this package rebuilds
every collection of every user. `tests/unit/fingerprint/test_stability.py` pins it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import (
    FINALIZE,
    MISSING,
    Slot,
    authors_of,
    forget_unused,
    note_change,
    with_history,
)
from prefect_builders.incremental.fingerprint.declarations import (
    Tracked,
    check_untracked,
    tracked_by,
)
from prefect_builders.incremental.fingerprint.entries import FingerprintEntry
from prefect_builders.incremental.fingerprint.origins import Distribution
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import is_builder_class
from prefect_builders.incremental.fingerprint.values import ABSENT, MAX_OBJECTS, TOO_LARGE
from prefect_builders.incremental.fingerprint.walk import Walk, walk_of

LENGTH = 12


@dataclass(frozen=True)
class Fingerprint:
    """What decides a builder's results. `dataclasses.asdict` gives a document to store."""

    digest: str
    parts: Mapping[str, str]
    """A digest of each part, by a readable name such as "parameter factor".

    They explain a difference and do not decide it: renaming a file changes names, not the digest.
    """


def fingerprint(builder: object, settings: Mapping[str, Any]) -> Fingerprint:
    """Digest the builder's values, its template's `settings`, and its version or its code."""
    return fingerprint_of(walk_of(builder, settings))


def fingerprint_of(walk: Walk) -> Fingerprint:
    """Digest all that a walk has found, and all that its builder names in `track`."""
    tracked = tracked_by(walk.builder)
    _refuse_unknown_untracked(walk)
    entries = _entries_that_count(walk, tracked)
    digests_by_label: dict[str, set[str]] = {}
    for entry in entries:
        if entry.digest == TOO_LARGE.digest:
            raise ConfigurationError(
                f"the {entry.label} is too large or too deeply nested to fingerprint (the limit is "
                f"{MAX_OBJECTS:,} objects or 2 GB of arrays). Name it in untracked, and name the "
                "file that it comes from in track."
            )
        if entry.label:
            digests_by_label.setdefault(entry.label, set()).add(entry.digest)
    parts = {
        label: hashed(sorted(digests), LENGTH)
        for label, digests in sorted(digests_by_label.items())
    }
    return Fingerprint(_digest_of(entries), parts)


def digest_of_part(walk: Walk) -> str:
    """Digest a walk of a part of a builder, whose whole fingerprint has been taken."""
    return _digest_of(_entries_that_count(walk, tracked_by(walk.builder)))


def _digest_of(entries: list[FingerprintEntry]) -> str:
    return hashed([(entry.digest, entry.links) for entry in entries], LENGTH)


def _refuse_unknown_untracked(walk: Walk) -> None:
    """Raise if a name in `untracked` would leave nothing out."""
    unknown = walk.untracked - walk.names
    if not unknown:
        return
    known = set(walk.names)
    # One phase of a map-reduce has only some of the whole builder's functions.
    whole = vars(walk.builder).get("whole")
    if is_builder_class(type(whole)):
        known |= walk_of(whole, untracked=walk.untracked).names
    check_untracked(unknown, known)


def _entries_that_count(walk: Walk, tracked: Tracked) -> list[FingerprintEntry]:
    """Return the entries to digest: the walk's, the libraries' versions, and those of `track`.

    If the builder has a `version`, that replaces the entries for code and libraries' versions.
    """
    if walk.has_version:
        # The numbers and the order of the entries come from the code, which must not count.
        entries = [
            entry._replace(links=entry.links[:1]) for entry in walk.entries if not entry.is_code
        ]
        entries.sort(key=lambda entry: entry.links)
        entries.append(FingerprintEntry("version", walk.read(Slot(None, "", walk.version)).digest))
    else:
        entries = list(walk.entries)
        for library in sorted(walk.libraries):
            if library.name not in tracked.libraries:
                entries.append(_library_entry(library))
        entries += [FingerprintEntry(label, digest) for label, digest in tracked.documentation]
    return entries + [FingerprintEntry(label, digest) for label, digest in tracked.parts]


def _library_entry(library: Distribution) -> FingerprintEntry:
    digest = hashed([library.name, library.version])
    # A process that began before an upgrade may still run the old version.
    return FingerprintEntry(f"version of {library.name}", with_history(library.name, digest))


@contextmanager
def discounting_changes(builder: object, finalizing: bool = False) -> Iterator[None]:
    """Treat what the block does to values, such as filling a cache, as no edit of the builder.

    Later fingerprints count such a value as it was before, until something else changes it.
    """
    walk = walk_of(builder)
    owners = [node for node in walk.nodes if not isinstance(node, ModuleType)]
    attributes_before = [set(vars(owner)) for owner in owners]
    authors_before = {
        key: authors_of(value.slot, value.present) for key, value in walk.counted.items()
    }
    this_run = frozenset([walk.name, FINALIZE] if finalizing else [walk.name])
    try:
        yield
    finally:
        forget_unused()
        for key, value in walk.counted.items():
            slot = value.slot.now()
            after = walk.read(slot)
            authors = authors_before[key]
            if after.digest != value.present.digest:
                authors |= this_run | authors_of(slot, after)
            note_change(value.slot, slot, value.original, after, authors)
        for owner, known in zip(owners, attributes_before, strict=True):
            for name in vars(owner).keys() - known:
                _note_new_attribute(walk, Slot(owner, name, MISSING), this_run)


def _note_new_attribute(walk: Walk, absent: Slot, authors: frozenset[str]) -> None:
    """Note an attribute that a run has added, so that later fingerprints count it as absent."""
    is_pythons = isinstance(absent.holder, FunctionType | type) and absent.name.startswith("__")
    if not is_pythons and absent.key not in walk.counted:
        present = absent.now()
        note_change(absent, present, ABSENT, walk.read(present), authors)
