"""A builder's fingerprint.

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
    check_untracked,
    tracked_by,
    untracked_by,
)
from prefect_builders.incremental.fingerprint.origins import Distribution
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import is_builder_class
from prefect_builders.incremental.fingerprint.steps import Step
from prefect_builders.incremental.fingerprint.values import ABSENT, MAX_OBJECTS, TOO_LARGE
from prefect_builders.incremental.fingerprint.walk import Walk

LENGTH = 12


@dataclass(frozen=True)
class Fingerprint:
    """What decides a builder's results. `dataclasses.asdict` gives a document to store."""

    digest: str
    parts: Mapping[str, str]
    """A digest of each part, by a readable name such as "parameter factor".

    They explain a difference and do not decide it: renaming a file changes names, not the digest.
    """


def fingerprint(builder: Any, settings: Mapping[str, Any]) -> Fingerprint:
    """Digest the builder's values, its template's `settings`, and its version or its code."""
    return fingerprint_of(Walk(builder, settings, untracked_by(builder)))


def fingerprint_of(walk: Walk) -> Fingerprint:
    builder = walk.builder
    untracked, tracked = untracked_by(builder), tracked_by(builder)
    if unknown := untracked - walk.names:
        # One phase of a map-reduce has only some of the whole's functions.
        whole = vars(builder).get("whole")
        other = Walk(whole, {}, untracked).names if is_builder_class(type(whole)) else set()
        check_untracked(unknown, walk.names | other)
    steps = walk.steps
    if (version := getattr(builder, "version", None)) is not None:
        values = [step._replace(links=step.links[:1]) for step in steps if not step.is_code]
        steps = sorted(values, key=lambda step: step.links)
        steps.append(Step("version", walk.read(Slot(None, "", version)).digest))
    else:
        named = sorted(each for each in walk.libraries if each.name not in tracked.libraries)
        steps = [*steps, *map(_library_step, named)]
        steps += [Step(label, content) for label, content in tracked.documentation]
    steps += [Step(label, content) for label, content in tracked.parts]
    parts: dict[str, list[str]] = {}
    for step in steps:
        if step.digest == TOO_LARGE.digest:
            raise ConfigurationError(
                f"the {step.label} is too large or too deeply nested to fingerprint (the limit is "
                f"{MAX_OBJECTS:,} objects or 2 GB of arrays). Name it in untracked, and name the "
                "file that it comes from in track."
            )
        parts.setdefault(step.label, []).append(step.digest)
    return Fingerprint(
        hashed([(step.digest, step.links) for step in steps], LENGTH),
        {
            label: hashed(sorted(set(each)), LENGTH)
            for label, each in sorted(parts.items())
            if label
        },
    )


def _library_step(library: Distribution) -> Step:
    """A process that began before an upgrade may still run the old version."""
    label = f"version of {library.name}"
    return Step(label, with_history(library.name, hashed([library.name, library.version])))


@contextmanager
def discounting_changes(builder: Any, finalizing: bool = False) -> Iterator[None]:
    """What happens to values inside the block, such as filling a cache, is no change of a builder.

    Later fingerprints count such a value as it was before, until something else changes it.
    """
    walk = Walk(builder, {}, untracked_by(builder))
    owners = [node for node in walk.nodes if not isinstance(node, ModuleType)]
    names = [set(vars(owner)) for owner in owners]
    authors = {at: authors_of(slot, present) for at, (slot, present, _) in walk.readings.items()}
    me = frozenset([walk.name, FINALIZE] if finalizing else [walk.name])
    try:
        yield
    finally:
        forget_unused()
        for place, (slot, present, before) in walk.readings.items():
            after = walk.read(slot.now())
            own = me | authors_of(slot.now(), after) if after.digest != present.digest else set()
            note_change(slot, slot.now(), before, after, authors[place] | own)
        for owner, known in zip(owners, names, strict=True):
            for name in vars(owner).keys() - known:
                dunder = isinstance(owner, FunctionType | type) and name.startswith("__")
                if not dunder and (id(owner), name) not in walk.readings:
                    slot = Slot(owner, name, MISSING)
                    note_change(slot, slot.now(), ABSENT, walk.read(slot.now()), me)
