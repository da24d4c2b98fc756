"""Reading, checking and digesting a builder's `track` and `untracked` settings.

`track` adds libraries, modules and files to the fingerprint. `untracked` leaves names and files out
of it.
"""

from __future__ import annotations

import difflib
import hashlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import with_history
from prefect_builders.incremental.fingerprint.definitions import of_file
from prefect_builders.incremental.fingerprint.documentation import documentation_in
from prefect_builders.incremental.fingerprint.origins import distribution_of, find
from prefect_builders.incremental.fingerprint.plain import hashed

CLOCK = "clock"
OWN_CLIENTS = "pymongo"
"""In `untracked`, they say that the time, or what the code's own clients read, decides nothing."""


@dataclass
class Tracked:
    """The digests of all that a builder names in `track`."""

    parts: list[tuple[str, str]] = field(default_factory=list)
    """A readable name and a digest for each entry."""
    on_disk: list[str] = field(default_factory=list)
    """Each entry's digest as a new process would find it."""
    documentation: list[tuple[str, str]] = field(default_factory=list)
    """More parts, for the docstrings and annotations of modules. A `version` stands in for them."""
    libraries: set[str] = field(default_factory=set)

    def add(self, label: str, where: Any, digest: str) -> None:
        """Add one entry. `where` identifies the entry, to notice a change within this process."""
        self.parts.append((label, with_history(where, digest)))
        self.on_disk.append(digest)

    def add_documentation(self, module: str, files: list[Path]) -> None:
        written = [text for file in files for text in documentation_in(str(file))]
        digest = with_history(("documentation", files[0]), hashed(written))
        self.documentation.append((f"documentation of {module}", digest))
        self.on_disk.append(hashed(written))

    def add_library(self, name: str, version: str) -> None:
        self.libraries.add(name)
        self.add(f"library {name}", name, hashed([name, version]))


def untracked_by(builder: object) -> frozenset[str]:
    """Return the names in `untracked`, without its paths."""
    return frozenset(entry for entry in untracked_entries(builder) if isinstance(entry, str))


def untracked_entries(builder: object) -> list[Any]:
    """Return the names and paths in `untracked`. Raise if the setting is malformed."""
    example = 'names and files, such as ["headers", Path("token.json")]'
    return _listed(builder, "untracked", (str, os.PathLike), example)


def check_untracked(names: Set[str], known: Set[str]) -> None:
    """Raise if one of the names in `untracked` is not among the `known` ones."""
    for name in sorted(names - known - {CLOCK, OWN_CLIENTS}):
        if Path(name).is_file() or os.sep in name:
            raise ConfigurationError(f"untracked takes a file as a path: Path({name!r}).")
        close = difflib.get_close_matches(name, sorted(filter(str.isidentifier, known)), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ConfigurationError(
            f"untracked names {name!r}, but the builder has no such parameter or attribute, and "
            f"its code uses no such variable.{hint}"
        )


def tracked_entries(builder: object) -> list[Any]:
    """Return the names and paths in `track`. Raise if the setting is malformed."""
    example = 'libraries and files, such as ["pymatgen", Path("model.pkl")]'
    return _listed(builder, "track", (str, os.PathLike), example)


def tracked_by(builder: object) -> Tracked:
    """Digest everything that the builder names in `track`."""
    return tracked_in(tracked_entries(builder))


def tracked_in(entries: list[Any]) -> Tracked:
    """Digest the entries of `track`.

    A `Path` is a file or a folder. A string is a library, a module of the user's, or a path.
    """
    tracked = Tracked()
    for entry in entries:
        if isinstance(entry, str) and _add_package(entry, tracked):
            continue
        path = Path(entry).expanduser()
        if not (entry and (path.is_file() or path.is_dir())):
            other = ""
            if isinstance(entry, str):
                other = ", and no installed library or module has that name"
            raise ConfigurationError(
                f"track names {str(entry)!r}, but there is no file {path.absolute()}{other}."
            )
        try:
            tracked.add(f"file {path.name}", path.absolute(), _content(path))
        except OSError as error:
            raise ConfigurationError(f"track names {path}, which cannot be read: {error}") from None
    return tracked


def _listed(builder: object, setting: str, kinds: tuple[type, ...], what: str) -> list[Any]:
    """Return the entries of `track` or `untracked`. `what` describes them for an error message."""
    given = getattr(builder, setting, None)
    if given is None or callable(given):  # the user's class may have a method of this name
        return []
    entries = [given] if isinstance(given, kinds) else given
    if not isinstance(entries, list | tuple | Set) or not all(
        isinstance(entry, kinds) for entry in entries
    ):
        raise ConfigurationError(f"{setting} must be a list of {what}, not {given!r}.")
    return sorted(entries, key=str) if isinstance(entries, Set) else list(entries)


def _add_package(name: str, tracked: Tracked) -> bool:
    """Add the library or the user's module of this name, and return whether there is one."""
    if not name or os.sep in name or Path(name).is_file():
        return False
    location = find(name.partition(".")[0])
    installed = distribution_of(location) if location else None
    if installed and installed.from_index and "." not in name:
        tracked.add_library(installed.name, installed.version)
    elif location and location.file and (files := _files_of(name)):
        code = [(file.name, of_file(str(file))) for file in files]
        tracked.add(f"module {name}", files[0], hashed(code))
        tracked.add_documentation(name, files)
    elif found := next(iter(importlib.metadata.distributions(name=name)), None):
        tracked.add_library(found.name, found.version)
    else:
        return False
    return True


def _files_of(module: str) -> list[Path]:
    """Return the code of a module, or of a package with all its modules."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec and (folders := spec.submodule_search_locations):
        return [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return [Path(spec.origin)] if spec and spec.origin and spec.origin.endswith(".py") else []


def _content(path: Path) -> str:
    """Return a digest of a file's bytes, or of all the visible files under a folder."""
    if path.is_dir():
        return hashed([(each.name, _content(each)) for each in _visible(path.iterdir())])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _visible(paths: Iterable[Path]) -> list[Path]:
    listed = (path for path in paths if not path.name.startswith((".", "__pycache__")))
    return sorted(path for path in listed if path.is_file() or path.is_dir())
