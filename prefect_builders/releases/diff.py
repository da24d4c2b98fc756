"""Comparing every document of a staged target with the live one. Nothing is written."""

from __future__ import annotations

import heapq
import random
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.engine.inspection.differences import (
    MAX_FIELDS,
    Difference,
    FieldChange,
    field_changes,
)
from prefect_builders.engine.options import Options
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import digest_of
from prefect_builders.incremental.manifest.record import read_manifests
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.pages import grouper
from prefect_builders.releases.survey import Selection, surveyed
from prefect_builders.releases.target import ReleasedTarget, key_rows
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import from_bson
from prefect_builders.stores.documents.values import Document, equality_key, order_key

SAMPLES = 5
OTHER_FIELDS = "(other fields)"
_KINDS = ("differs", "missing", "extra", "failed")


@dataclass
class FieldCount:
    """In how many of the changed documents one field differs, with the first as an example.

    The positions in lists are left out of `path`, as they are in a query.
    """

    path: str
    key: Any
    example: FieldChange
    documents: int = 0


@dataclass
class Diff:
    """How a staged target differs from the live one.

    Attributes
    ----------
    added, removed, changed, unchanged : int
        Documents. A failure record or a marked orphan counts as absent.
    failed : int
        Documents whose place a failure record has in the staged target.
    fields : list of FieldCount
        The most often changed come first.
    samples : list of Difference
        A few documents of each kind, chosen at random. "missing" is added, and "extra" removed.
    is_complete : bool
        Whether the last run on the staged target was green, and left nothing out.
    """

    target: str
    staged: str
    is_complete: bool
    added: int = 0
    removed: int = 0
    changed: int = 0
    unchanged: int = 0
    failed: int = 0
    fields: list[FieldCount] = field(default_factory=list)
    samples: list[Difference] = field(default_factory=list)

    def summary(self) -> str:
        """Return the counts on one line."""
        line = f"{self.target}: {self.added:,} added, {self.removed:,} removed, "
        line += f"{self.changed:,} changed, {self.unchanged:,} unchanged"
        if self.failed:
            line += f", {self.failed:,} failed"
        if not self.is_complete:
            line += " (the staged build is not complete)"
        return line


def diff(selection: Selection, samples: int = SAMPLES) -> list[Diff]:
    """Compare each of the selection's staged targets, in the order of a run."""
    with surveyed(selection, Options()) as survey:
        targets = survey.staged().values()
        if not targets:
            raise ConfigurationError(f"{selection.name} has no staged release. Use `run --stage`.")
        return [_diff_of(target, samples) for target in targets]


def _diff_of(target: ReleasedTarget, samples: int) -> Diff:
    live = target.store
    with closing(target.open(target.record.staged)) as staged:
        tally = _DiffCounter(Diff(live.name, staged.name, _is_complete(target)), live, samples)
        pairs = side_by_side(key_rows(live), key_rows(staged))
        keys = (row[0] for in_live, in_staged in pairs if (row := in_live or in_staged))
        for page in grouper(keys, limits.DIFF_PAGE):
            old = live.fetch_encoded(page)
            new = staged.fetch_encoded(page)
            for key in page:
                tally.compare(key, old.get(equality_key(key)), new.get(equality_key(key)))
    return tally.result()


def _is_complete(target: ReleasedTarget) -> bool:
    manifests = target.manifests(target.record.staged).values()
    for record in chain.from_iterable(map(read_manifests, manifests)):
        if record.writing or not record.last_run.get("ok") or record.last_run.get("unfinished"):
            return False
    return True


class _DiffCounter:
    """Counts the differences, and keeps an even sample of each kind."""

    def __init__(self, counts: Diff, store: Store, samples: int) -> None:
        self._counts = counts
        self._store = store
        self._size = samples
        self._random = random.Random(0)
        self._fields: dict[str, FieldCount] = {}
        self._samples: dict[str, list[tuple[float, Difference]]] = {kind: [] for kind in _KINDS}

    def compare(self, key: Any, old_data: bytes | None, new_data: bytes | None) -> None:
        """Count one key, given the BSON of its live and of its staged document."""
        counts = self._counts
        if old_data and new_data and _are_equal_results(old_data, new_data):
            counts.unchanged += 1
            return
        old = self._decoded(old_data)
        new = self._decoded(new_data)
        if new and marks.is_failure(new):
            counts.failed += 1
            self._sample(Difference(key, "failed", error=new.get("error", "")))
        elif old and new and marks.is_live(old) and marks.is_live(new):
            self._compare_fields(key, old, new)
        elif new and marks.is_live(new):
            counts.added += 1
            self._sample(Difference(key, "missing"))
        elif old and marks.is_live(old):
            counts.removed += 1
            self._sample(Difference(key, "extra"))

    def _decoded(self, data: bytes | None) -> Document | None:
        return self._store.as_stored(from_bson(data, self._store.codec)) if data else None

    def _compare_fields(self, key: Any, old: Document, new: Document) -> None:
        changes = list(field_changes(self._store, old, new))
        if not changes:  # Only the order of the fields differs, or the width of a number.
            self._counts.unchanged += 1
            return
        self._counts.changed += 1
        self._sample(Difference(key, "differs", changes[:MAX_FIELDS], len(changes) > MAX_FIELDS))
        counted = set()
        for change in changes:
            path = _without_positions(change.path)
            if path not in self._fields and len(self._fields) >= limits.DIFF_FIELDS:
                path = OTHER_FIELDS
            if path not in self._fields:
                self._fields[path] = FieldCount(path, key, change)
            if path not in counted:
                counted.add(path)
                self._fields[path].documents += 1

    def _sample(self, difference: Difference) -> None:
        chosen = self._samples[difference.kind]
        heapq.heappush(chosen, (self._random.random(), difference))
        if len(chosen) > self._size:
            heapq.heappop(chosen)

    def result(self) -> Diff:
        counts = self._counts
        counts.fields = sorted(self._fields.values(), key=lambda each: (-each.documents, each.path))
        for chosen in self._samples.values():
            differences = [difference for _, difference in chosen]
            counts.samples += sorted(differences, key=lambda each: order_key(each.key))
        return counts


def _are_equal_results(old: bytes, new: bytes) -> bool:
    """Return True if two documents are surely results with the same content. None is decoded."""
    if any(ending in data for data in (old, new) for ending in (b":failed\0", b":orphan\0")):
        return False
    return digest_of(old) == digest_of(new)


def _without_positions(path: str) -> str:
    first, *rest = path.split(".")
    return ".".join([first, *(part for part in rest if not part.isdigit())])
