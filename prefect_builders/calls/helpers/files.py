"""The files that a `@cached` helper reads. When one changes, its earlier results no longer count.

A helper has its own entries in the builder's log of files, under the owner `<builder's id>/<name>`.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from prefect_builders.incremental.fingerprint.declarations import untracked_entries
from prefect_builders.incremental.reads.active_guard import Guard
from prefect_builders.incremental.reads.file_log import FileLog
from prefect_builders.incremental.reads.file_versions import FileVersion
from prefect_builders.incremental.reads.files_read import files_read_by
from prefect_builders.incremental.reads.helper_reads import paths_read_by


@dataclass
class _HelperAsBuilder:
    """A helper in the role of a builder, as far as a `FileLog` needs one."""

    name: str
    target: Any
    untracked: list[Any]


class HelperFiles:
    """One helper's files, during one chunk.

    Attributes
    ----------
    generation : str
        The name of the present state of the files. It is part of the input of every call.
    """

    def __init__(self, helper: str, guard: Guard, owner: str) -> None:
        builder = guard.builder
        as_builder = _HelperAsBuilder(
            f"{builder.name}/{helper}", builder.target, untracked_entries(builder)
        )
        self._guard = guard
        self._functions = guard.permit.helpers[helper].functions
        self._log = FileLog(as_builder, f"{owner}/{helper}", guard.permit)
        self._unrecorded = files_read_by(as_builder)
        self._unrecorded.forget()
        self._recorded: list[FileVersion] = []
        self._lock = threading.Lock()
        generation = self._log.generation_now()
        self._log.begin(generation)
        self.generation = generation.name

    def record(self) -> None:
        """Record the files that the helper has read. This comes before a result is cached."""
        with self._lock:
            paths = paths_read_by(self._functions)
            versions = [each for each in self._guard.files.versions() if each.path in paths]
            if versions != self._recorded:
                self._unrecorded.add(versions)
                self._log.record(self.generation)
                self._recorded = versions

    def charge_to_builder(self) -> None:
        """Count the helper's files as the builder's, since a result from the cache opens none."""
        _, versions = self._log.latest()
        self._guard.files.add(versions)
