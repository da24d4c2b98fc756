"""Finding the files that a glob pattern names.

The standard library's globs pass over a folder that they cannot read. Its files would then count
as deleted, so the walk here lets that error through.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

from prefect_builders.errors import StoreConfigurationError

ANY_FOLDERS = "**"


class Pattern:
    """A pattern such as `**/*.md`. As in a shell, a wildcard does not match a leading dot."""

    def __init__(self, text: str) -> None:
        parts = text.removeprefix("./").split("/") if isinstance(text, str) else [""]
        if not {"", ".", ".."}.isdisjoint(parts):
            raise StoreConfigurationError(
                f"{text!r} is not a pattern for files inside a folder. Give one like '**/*.md'."
            )
        if parts[-1] == ANY_FOLDERS:
            parts.append("*")
        self._parts = parts

    def walk(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield each matching file with its relative path. Links to folders are not followed."""
        waiting = [(folder, "", self._start())]
        while waiting:
            location, prefix, positions = waiting.pop()
            for entry in _entries(location, may_vanish=bool(prefix)):
                after = self._after(entry.name, positions)
                if entry.is_dir(follow_symlinks=False):
                    if after - {len(self._parts)}:
                        waiting.append((entry.path, f"{prefix}{entry.name}/", after))
                elif len(self._parts) in after:
                    yield prefix + entry.name, entry

    def matches(self, path: str) -> bool:
        """Return whether a relative path fits the pattern, and stays inside the folder."""
        positions = self._start()
        for name in path.split("/"):
            if name in ("", ".", "..") or "\0" in name:
                return False
            positions = self._after(name, positions)
        return len(self._parts) in positions

    def _start(self) -> set[int]:
        return self._with_skips({0})

    def _after(self, name: str, positions: set[int]) -> set[int]:
        """Return the parts that may come after `name`, given those that might have matched it."""
        following = set()
        for position in positions - {len(self._parts)}:
            part = self._parts[position]
            if name.startswith(".") and not part.startswith("."):
                continue
            if part == ANY_FOLDERS:
                following.add(position)
            elif fnmatchcase(name, part):
                following.add(position + 1)
        return self._with_skips(following)

    def _with_skips(self, positions: set[int]) -> set[int]:
        """Add the position after each `**`, which may stand for no folder at all."""
        for position, part in enumerate(self._parts):
            if part == ANY_FOLDERS and position in positions:
                positions.add(position + 1)
        return positions


def _entries(folder: str, may_vanish: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except FileNotFoundError:
        if may_vanish:
            return []
        raise
