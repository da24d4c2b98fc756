"""`FolderSource`: the files of a folder as documents."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.adapters.endpoints import SavedEndpoint
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.folder.pattern import Pattern
from prefect_builders.stores.seams import Source

NANOSECONDS = 10**9
# How long a file system's clock may stand still: if it has fractions of a second, and if not.
FINE_TICK_SECONDS = 0.02
COARSE_TICK_SECONDS = 2.0


class FolderSource(Source, SavedEndpoint):
    """Files as documents of the form ``{"path": "guides/start.md", "content": b"..."}``.

    A file is read again only if its size, its inode or one of its two times of change differs.
    No program can set the second of those times, so an edit that puts the date back is still seen.

    Parameters
    ----------
    folder
        The folder. Each `path` is relative to it, with ``/`` between its parts.
    pattern
        Which files count, such as ``"**/*.md"``. A wildcard does not match a leading dot, and
        links to folders are not followed.
    """

    key = "path"

    def __init__(self, folder: str | os.PathLike[str], pattern: str = "**/*") -> None:
        # Made absolute now, because a worker process may have another working directory.
        self.folder = Path(folder).expanduser().absolute()
        self.pattern = pattern
        self._pattern = Pattern(pattern)

    @property
    def name(self) -> str:
        return f"{self.folder.name}/{self.pattern}"

    @property
    def identity(self) -> str:
        return f"folder://{os.path.normpath(self.folder)}#{self.pattern}"

    @property
    def shared(self) -> bool:
        return True

    def exists(self) -> bool:
        return self.folder.is_dir()

    def revisions(self) -> Iterator[tuple[str, str]]:
        with self._translated():
            for path, entry in self._pattern.walk(str(self.folder)):
                if status := _status_of_file(entry.path):
                    self._check_name(path)
                    yield path, _revision(status)

    def fetch_documents(self, keys: Sequence[Any]) -> Iterator[tuple[str, Document]]:
        with self._translated():
            for path in keys:
                if isinstance(path, str) and self._is_listed(path) and (found := self._read(path)):
                    yield found
            self.folder.stat()  # If the folder has gone, the files must not pass for deleted.

    def _is_listed(self, path: str) -> bool:
        """Return whether `revisions` would list such a file. A look-up may ask for any text."""
        if not self._pattern.matches(path):
            return False
        folders = Path(path).parents[:-1]
        return not any(os.path.islink(self.folder / each) for each in folders)  # noqa: PTH114

    def _read(self, path: str) -> tuple[str, Document] | None:
        """Read a file after its status, so that an edit in between changes the next revision."""
        file = self.folder / path
        status = _status_of_file(file)
        if status is None:
            return None
        _await_next_tick(status)
        try:
            return _revision(status), {"path": path, "content": file.read_bytes()}
        except FileNotFoundError:
            return None

    def _check_name(self, path: str) -> None:
        if not path.isascii() and path.encode(errors="replace").decode() != path:
            raise StoreConfigurationError(
                f"source {self.name}: the file name {path!a} is not UTF-8. Rename the file."
            )

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (PermissionError, FileNotFoundError, NotADirectoryError) as error:
            raise StoreConfigurationError(f"cannot read source {self.name}: {error}") from None
        except OSError as error:
            raise StoreUnavailable(f"cannot read source {self.name}: {error}") from None


def _status_of_file(location: str | Path) -> os.stat_result | None:
    """Return the status of a regular file, or None if there is none, as with a broken link."""
    try:
        status = Path(location).stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return None
        raise
    return status if stat.S_ISREG(status.st_mode) else None


def _revision(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _await_next_tick(status: os.stat_result) -> None:
    """Wait if a file was written so lately that a second write could get the same times."""
    tick = FINE_TICK_SECONDS if status.st_ctime_ns % NANOSECONDS else COARSE_TICK_SECONDS
    age = time.time() - status.st_ctime
    if abs(age) < tick:
        time.sleep(tick - age)
