"""Removing runs from a target's ledger, whose plans and reports hold the keys of items.

`prune` and `retire` use this. Each run has one entry with a `builder` field, which stands for the
run here. Its other entries have only the same `run` id.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime

from prefect_builders.incremental import ledger
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document

_IN_STEPS = "steps:"


def runs_of(store: Store, name: str) -> list[Document]:
    """Return the entries of the runs of the builder with this name, the latest first."""
    runs = store.query({"builder": {"$exists": True}}, sort={"at": -1})
    return [ledger.checked(run) for run in runs if _name_in(run["builder"]) == name]


def _name_in(builder: str) -> str:
    """Return the builder's name, given its id in the ledger.

    The ledger knows a builder as `steps:<name>`, or as `<name>:<a digest of its scope>`.
    """
    if builder.startswith(_IN_STEPS):
        return builder.removeprefix(_IN_STEPS)
    name, _, _ = builder.rpartition(":")
    return name


def resumable(runs: list[Document], manifests: Iterable[Manifest]) -> Iterator[Document]:
    """Yield the unfinished runs that no later run has taken the place of."""
    ends = [record.last_run["at"] for record in manifests if record.last_run]
    last_end = max(ends, default=datetime.min)
    seen = set()
    for run in runs:
        if not run["complete"] and run["builder"] not in seen and run["at"] > last_end:
            yield run
        seen.add(run["builder"])


def names_items(run: Document) -> bool:
    """Say whether a run's entries may hold keys. A hand-written run drops those when it ends."""
    return not run["complete"] or run["builder"].startswith(_IN_STEPS)


def remove_runs(store: Store, runs: Iterable[Document]) -> None:
    for page in pages(run["run"] for run in runs):
        # The runs' own entries go last, so that a kill leaves nothing that cannot be found.
        store.remove_docs({"run": {"$in": page}, "builder": {"$exists": False}})
        store.remove_docs({"run": {"$in": page}})
