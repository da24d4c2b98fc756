"""The files that a builder's code has read in this process.

They are remembered from run to run, because the code may keep what it read and never open the
file again.

`file_events.py` reports each access here, and `file_log.py` takes the new versions and stores them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from prefect_builders.incremental.reads.file_versions import (
    MISSING,
    NOT_READ_AGAIN,
    UNSTEADY,
    FileAccess,
    FileVersion,
    signature_now,
    version_now,
)
from prefect_builders.incremental.user_builder import FileReader
from prefect_builders.stores import as_store


class News(NamedTuple):
    """The versions to record, and the recorded ones that proved to be the code's own output."""

    read: list[FileVersion]
    withdrawn: list[FileVersion]


class FilesRead:
    """The versions of the files that one builder, or one cache, has read. It is thread-safe.

    Attributes
    ----------
    emptied_caches : mapping
        The `Permit.caches` that were emptied last. All that they hold was read under a guard.
    """

    def __init__(self) -> None:
        self.emptied_caches: Mapping[str, int] = {}
        self._lock = threading.RLock()
        self._versions: dict[str, dict[tuple[FileAccess, str], FileVersion]] = {}
        """By path, and then by access and digest, with the latest last."""
        self._scratch: set[str] = set()
        """The files and folders that the code made without looking for them first."""
        self._opened: dict[str, str] = {}
        """The signature that each file had when it was opened, since the last `take_news`."""
        self._news = News([], [])
        self._recorded_for: Any = None

    def __len__(self) -> int:
        return len(self._versions)

    def __contains__(self, path: str) -> bool:
        return path in self._versions

    def versions(self) -> list[FileVersion]:
        with self._lock:
            return [each for versions in self._versions.values() for each in versions.values()]

    def note_access(self, path: str, access: FileAccess, cached_functions: Iterable[str]) -> None:
        """Note the path's version, just before the code reads it.

        `cached_functions` are the running functions that have a `functools` cache. The version is
        noted for each of those caches too.
        """
        with self._lock:
            if self._is_scratch(path):
                return
            if access is FileAccess.CONTENT:
                self._opened.setdefault(path, signature_now(path))
            earlier = [
                each for each in self._versions.get(path, {}).values() if each.access is access
            ]
            version = version_now(path, access, earlier[-1] if earlier else None)
            self.add([version])
        for name in cached_functions:
            files_in_cache(name).add([version])

    def add(self, versions: Iterable[FileVersion]) -> None:
        """Add versions, and queue the new ones to be recorded.

        A version replaces any `NOT_READ_AGAIN` placeholder for its file.
        """
        with self._lock:
            for version in versions:
                known = self._versions.setdefault(version.path, {})
                if placeholder := known.pop((version.access, NOT_READ_AGAIN), None):
                    self._news.withdrawn.append(placeholder)
                if not known.pop((version.access, version.digest), None):
                    self._news.read.append(version)
                known[version.access, version.digest] = version

    def add_what_caches_hold(self) -> None:
        """Add the files that the builder's caches have read.

        Another builder may have filled a cache, so that this one never opens the file.
        """
        for name in self.emptied_caches:
            self.add(files_in_cache(name).versions())

    def note_write(self, path: str) -> None:
        """Note a write. A file that the code writes before it reads it is no input."""
        with self._lock:
            if path in self._versions:
                self.note_creation(path)
            elif not self._is_scratch(path):
                self._scratch.add(path)

    def note_creation(self, path: str) -> None:
        """Note that the code makes a file that it found missing. Later reads of the file count."""
        with self._lock:
            versions = self._versions.get(path, {}).values()
            if all(version.digest == MISSING for version in versions):
                self._withdraw(path)

    def note_removal(self, path: str) -> None:
        """Forget a file that the code deletes, because no later run could read it."""
        with self._lock:
            self._scratch.discard(path)
            self._withdraw(path)

    def note_folder_removal(self, folder: str) -> None:
        with self._lock:
            inside = [path for path in self._versions if path.startswith(folder + os.sep)]
            for path in (folder, *inside):
                self.note_removal(path)
            self._scratch.add(folder)  # it is still to be listed, emptied and then removed

    def _withdraw(self, path: str) -> None:
        """Stop counting a file as an input, and queue its records to be deleted."""
        for name in self.emptied_caches:
            files_in_cache(name).note_removal(path)
        self._opened.pop(path, None)
        self._news.withdrawn.extend(self._versions.pop(path, {}).values())

    def _is_scratch(self, path: str) -> bool:
        """Say whether the code itself made this path, or a folder above it."""
        while self._scratch and path:
            if path in self._scratch:
                return True
            path = path.rpartition(os.sep)[0]
        return False

    def take_news(self, recorded_for: Any) -> News:
        """Return the versions that are not recorded yet.

        `recorded_for` names the record. If it differs from the last call's, every version is new.
        """
        with self._lock:
            self.add_what_caches_hold()
            for path, signature in self._opened.items():
                if signature_now(path) != signature:
                    self.add([FileVersion(path, FileAccess.CONTENT, UNSTEADY)])
            read, withdrawn = self._news
            if recorded_for != self._recorded_for:
                read = self.versions()
            self._opened = {}
            self._news = News([], [])
            self._recorded_for = recorded_for
            return News([each for each in read if self._holds(each)], withdrawn)

    def _holds(self, version: FileVersion) -> bool:
        return (version.access, version.digest) in self._versions.get(version.path, {})

    def start_over(self) -> None:
        """Treat everything as unrecorded, as for a new run or after a failed write."""
        with self._lock:
            self._recorded_for = None

    def forget(self) -> None:
        """Forget every file, because the code keeps nothing of them any more."""
        with self._lock:
            self._versions = {}
            self._scratch = set()
            self._opened = {}
            self._news = News([], [])


_by_builder: dict[tuple[str, str], FilesRead] = {}
_by_cache: dict[str, FilesRead] = {}


def files_in_cache(function: str) -> FilesRead:
    """Return the files that the function with this `code_name` has in its cache."""
    return _by_cache.setdefault(function, FilesRead())


def files_read_by(builder: FileReader) -> FilesRead:
    """Return the files that a builder has read in this process.

    A builder that is made again has the same ones, since its module's caches live on.
    """
    return _by_builder.setdefault((builder.name, as_store(builder.target).identity), FilesRead())


def files_read_under(names: Iterable[str]) -> list[FileVersion]:
    """Return what the builders with these names have read, whatever their targets."""
    wanted = set(names)
    found = [files for (name, _), files in list(_by_builder.items()) if name in wanted]
    return [version for files in found for version in files.versions()]


def any_file_was_read() -> bool:
    """Say whether any builder's code has read a file in this process."""
    return any(map(len, list(_by_builder.values())))
