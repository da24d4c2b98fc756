"""Running a builder's code under a guard, which sees the stores and the files that it reads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect_builders.incremental.reads.active_guard import Guard, ReadRefused, active_guards, under
from prefect_builders.incremental.reads.callers import follow_threads
from prefect_builders.incremental.reads.file_events import watch_files, watch_presence
from prefect_builders.incremental.reads.kept_values import clear_caches
from prefect_builders.incremental.reads.mongo_clients import watch_mongo_clients
from prefect_builders.incremental.reads.store_reads import watch_stores

_lock = threading.Lock()


@contextmanager
def guarded_by(guard: Guard) -> Iterator[None]:
    """In this block, files are noted, and a read that cannot be tracked stops the builder."""
    if guard.permit.caches and guard.permit.caches != guard.files.emptied_caches:
        clear_caches(guard.builder)  # or a file that was read at import would never be opened
        guard.files.emptied_caches = guard.permit.caches
    with _lock:
        watch_stores()
        watch_mongo_clients()
        watch_files()
        follow_threads()
        watch_presence(on=True)
        active_guards.append(guard)
    try:
        with under(guard), suppress(ReadRefused):
            yield
    finally:
        with _lock:
            active_guards.remove(guard)
            watch_presence(on=bool(active_guards))
    guard.raise_if_refused()
