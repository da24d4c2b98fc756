"""Making sure that no deleted bytes stay in the SQLite files that some builders use.

SQLite may leave the bytes of a deleted row in its file. So the `prune` command calls this at its
end.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.stores import SQLiteStore, Store
from prefect_builders.stores.whole_database import scrub_file


def scrub_files(sources: Iterable[Store], targets: Iterable[Store]) -> list[Path]:
    """Rewrite each SQLite file of these stores and of the targets' records. Return their paths."""
    stores = list(sources)
    for target in targets:
        stores += [target, target.sibling(manifest.SUFFIX, manifest.KEY)]
    by_path = {store.path: store for store in stores if isinstance(store, SQLiteStore)}
    scrubbed = []
    for path, store in by_path.items():
        with closing(store):
            if scrub_file(store):
                scrubbed.append(path)
    return scrubbed
