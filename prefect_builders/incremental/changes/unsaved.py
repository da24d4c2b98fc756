"""The progress that a run hands to the next one in memory, in place of saving the manifest.

Any earlier checkpoint stays true, so progress that is never saved only has to be traced again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime

from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True, kw_only=True)
class UnsavedProgress:
    """Newer values for some fields of a builder's record. `over` is the stored checkpoint."""

    over: Document
    checkpoint: Document
    sizes: list[Document]
    last_built: datetime | None

    def applied_to(self, record: Manifest) -> Manifest:
        return replace(
            record, checkpoint=self.checkpoint, sizes=self.sizes, last_built=self.last_built
        )


def has_only_advanced(before: Manifest, after: Manifest) -> bool:
    """Say whether two records differ only in how far the feeds have been followed."""
    if not (before.checkpoint and after.checkpoint):
        return False
    return _without_progress(before) == _without_progress(after)


def _without_progress(record: Manifest) -> Manifest:
    feeds = [(entry["role"], entry["store"]) for entry in record.checkpoint["positions"]]
    checkpoint = record.checkpoint | {"positions": feeds}
    return replace(record, checkpoint=checkpoint, sizes=[], last_right=None)
