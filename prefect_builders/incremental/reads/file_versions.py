"""What a file held when the code looked at it, and whether it still does.

`files_read.py` takes a `FileVersion` at each read, and `file_log.py` stores the versions and checks
them before the next run.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import stat
import time
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from prefect_builders.incremental.fingerprint.plain import hashed

MISSING = "missing"
PRESENT = "present"
UNREADABLE = "unreadable"
UNSTEADY = "changed while it was read"
"""A digest that no file has."""
NOT_READ_AGAIN = f"changed, and not read again by process {secrets.token_hex(8)}"
"""A library may still hold the old content. This digest is current only in this process."""
unobserved_stat = os.stat
"""`os.stat` as it is while no guard has wrapped it."""
SETTLE_SECONDS = 2
"""The coarsest clock of a common file system. A second edit within it may leave the same times."""


class FileAccess(StrEnum):
    """What the code wanted to know of a path."""

    CONTENT = "content"
    LISTING = "listing"
    PRESENCE = "presence"


class FileVersion(NamedTuple):
    """One answer that the code got from the file system.

    Attributes
    ----------
    path : str
        A relative path starts at the working directory.
    signature : str
        The file's size, times and inode, if those prove that it still has the `digest`.
    """

    path: str
    access: FileAccess
    digest: str
    signature: str = ""

    def is_current(self) -> bool:
        """Say whether the file system would still give the same answer."""
        return self.digest in (NOT_READ_AGAIN, version_now(self.path, self.access, self).digest)


def version_now(path: str, access: FileAccess, known: FileVersion | None = None) -> FileVersion:
    """Look at the path. Its content is not read again if `known` has its signature."""
    try:
        status = unobserved_stat(path)
    except OSError:
        return FileVersion(path, access, MISSING)
    if access is FileAccess.PRESENCE:
        # An empty file is a lock or a signal to pause, which decides when work is done and no more.
        has_content = status.st_size or stat.S_ISDIR(status.st_mode)
        return FileVersion(path, access, PRESENT if has_content else MISSING)
    signature = _signature(status)
    if known and known.signature == signature:
        return known
    has_settled = time.time() - status.st_ctime > SETTLE_SECONDS
    return FileVersion(
        path, access, _digest(path, access, status), signature if has_settled else ""
    )


def signature_now(path: str) -> str:
    """Return the file's size, times and inode as one text, or `MISSING`."""
    try:
        return _signature(unobserved_stat(path))
    except OSError:
        return MISSING


def _signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _digest(path: str, access: FileAccess, status: os.stat_result) -> str:
    """Return a digest of a folder's names or of a file's content, or `UNREADABLE`."""
    try:
        if access is FileAccess.LISTING:
            names = (each.name for each in Path(path).iterdir())
            return hashed(sorted(name for name in names if name != "__pycache__"))
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would take its data from the user
            return UNREADABLE
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return UNREADABLE
