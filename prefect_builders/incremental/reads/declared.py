"""The files and folders that a builder names in `track` and `untracked`.

The user has said whether these count, so the guard does not note reads of them.
"""

from __future__ import annotations

import os
from pathlib import Path

from prefect_builders.incremental.fingerprint.declarations import tracked_entries, untracked_entries


def untracked_paths(builder: object) -> list[Path]:
    """Return the paths in `untracked`, made absolute. A string there is a name, not a path."""
    paths = (entry for entry in untracked_entries(builder) if isinstance(entry, os.PathLike))
    return [Path(path).expanduser().absolute() for path in paths]


def declared_paths(builder: object) -> list[Path]:
    """Return the paths in `track` and `untracked`. Text that names a module is not a path."""
    entries = tracked_entries(builder)
    tracked = [Path(entry).expanduser().absolute() for entry in entries if _is_a_path(entry)]
    return [*tracked, *untracked_paths(builder)]


def _is_a_path(entry: str | os.PathLike[str]) -> bool:
    return not isinstance(entry, str) or os.sep in entry or Path(entry).is_file()
