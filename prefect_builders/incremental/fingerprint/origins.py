"""Whose code a module is: the user's, a library's or Python's.

The walk looks into the user's code. A library counts only by its version, and Python's own modules
only by their names.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

_STANDARD = (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__))  # noqa: PTH120
_SITES = {"site-packages", "dist-packages"}
_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")
_NAME_AND_VERSION = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)
_PLUMBING = {"prefect", "prefect-client", "pymongo"}  # they carry results, and decide none
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C


class ModuleLocation(NamedTuple):
    """A module's name, and its file if it has one."""

    name: str
    file: str | None

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_standard(self) -> bool:
        """Whether the module is in the standard library, and not just named like one there."""
        named = self.package in sys.stdlib_module_names
        return named and (not self.file or self.file.startswith(_STANDARD))

    @property
    def label(self) -> str:
        """The module's name for people. A script is named for its file, however it was loaded."""
        return Path(self.file).stem if self.file and self.name.startswith("_") else self.name


class Distribution(NamedTuple):
    """An installed library, under the name by which it is installed."""

    name: str
    version: str
    from_index: bool
    """False if it was installed from a folder, a file or a repository, as users' own are."""


def location_of(thing: Any) -> ModuleLocation:
    """Return where a function, class or module was defined, or whose globals a dict holds."""
    if isinstance(thing, FunctionType):
        thing = thing.__globals__  # `functools.wraps` overwrites `__module__`
    elif isinstance(thing, ModuleType):
        thing = vars(thing)
    elif not isinstance(thing, dict):
        name = str(getattr(thing, "__module__", None) or type(thing).__module__)
        return ModuleLocation(name, getattr(sys.modules.get(name), "__file__", None))
    name = str(thing.get("__name__", ""))
    if name == "__main__":  # under `python -m`, the spec says which package it is part of
        name = getattr(thing.get("__spec__"), "name", name)
    return ModuleLocation(name, thing.get("__file__"))


def title_of(node: Any) -> str:
    """Return the name by which people know a function, a class or a module of the user's."""
    if isinstance(node, FunctionType):
        name = node.__code__.co_qualname  # `functools.wraps` overwrites `__qualname__`
    else:
        name = getattr(node, "__qualname__", "")
    return f"{location_of(node).label}.{name}".replace(".<locals>", "").removesuffix(".")


def find(package: str) -> ModuleLocation | None:
    """Return where a top-level module is, without importing it."""
    if module := sys.modules.get(package):
        return location_of(module)
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    return ModuleLocation(package, spec.origin if spec.has_location else None) if spec else None


class Origins:
    """Tells the user's code from libraries.

    Code is the user's unless a package index supplied it. The `homes`, where the builder itself is
    defined, are the user's even then. The `untracked` packages never are.
    """

    def __init__(self, homes: Iterable[ModuleLocation], untracked: Iterable[str] = ()) -> None:
        self._foreign = {"prefect_builders", *untracked}
        self._homes = {found.name for home in homes if (found := distribution_of(home))}
        self._known: dict[Any, bool] = {}
        self._libraries: dict[ModuleLocation, Distribution] = {}
        self.packages: set[str] = set()
        """The names of the packages and libraries that it has been asked about."""

    def library_of(self, location: ModuleLocation) -> Distribution | None:
        """Return the library that a module is part of, if the library's version counts."""
        return None if self.is_users(location) else self._libraries.get(location)

    def is_users(self, location: ModuleLocation) -> bool:
        """Return whether the module is the user's own code."""
        if location not in self._known:
            self._known[location] = self._decide(location)
        return self._known[location]

    def _decide(self, location: ModuleLocation) -> bool:
        """Work out whether a module is the user's, and note its library if the version counts."""
        if location.is_standard or location.package == "prefect_builders":
            return False
        self.packages.add(location.package)
        if location.package in self._foreign:
            return False
        found = distribution_of(location)
        if not (found and found.from_index) or found.name in self._homes:
            return True
        self.packages.add(found.name)
        if found.name not in _PLUMBING and found.name not in self._foreign:
            self._libraries[location] = found
        return False

    def is_users_class(self, kind: type) -> bool:
        """Say whether a class is the user's.

        A class that a library made to order, as `make_dataclass` does, is the user's too.
        """
        if id(kind) not in self._known:
            users = self.is_users(location_of(kind))
            found: Any = sys.modules.get(kind.__module__)
            for name in kind.__qualname__.split("."):
                found = getattr(found, "__dict__", {}).get(name)
            compiled = kind.__flags__ & _IMMUTABLE_TYPE
            self._known[id(kind)] = not compiled and (users or found is None)
        return self._known[id(kind)]


def public_name(thing: Any) -> str:
    """Return the name of a library's function or class, without any private module in it.

    Python moves its own classes between private modules from one version to the next.
    """
    location = location_of(thing)
    first, *rest = location.name.split(".")
    if first == "prefect_builders":  # our own layout is free to change
        rest = []
    module = [first.lstrip("_"), *(name for name in rest if not name.startswith("_"))]
    return ".".join([*module, str(getattr(thing, "__qualname__", None) or thing.__name__)])


def distribution_of(location: ModuleLocation) -> Distribution | None:
    """Return the installed distribution that lists the module's file. An editable one does not."""
    root = _import_root(location) if location.file else None
    if not (root and root.is_dir()):
        return None
    folder = _listed_in(location, root, root.stat().st_mtime_ns)
    return _described_in(folder) if folder else None


@lru_cache(maxsize=4096)
def _listed_in(location: ModuleLocation, root: Path, _changed: int) -> Path | None:
    """Return the metadata folder under `root` that lists the module's file.

    `_changed` is the time of the root's last change, so that an installation ends the caching.
    """
    line_start = f"\n{Path(location.file or '').relative_to(root).as_posix()},"

    def is_named_after_package(folder: Path) -> bool:
        return folder.name.lower().startswith(f"{location.package.lower()}-")

    for folder in sorted(root.glob("*-info"), key=is_named_after_package, reverse=True):
        read = importlib.metadata.PathDistribution(folder).read_text
        if record := read("RECORD"):
            if line_start in f"\n{record}":
                return folder
        elif root.name in _SITES:  # a system's package manager keeps the list of files elsewhere
            packages = (read("top_level.txt") or "").split()
            if location.package in packages or is_named_after_package(folder):
                return folder
    return None


def _described_in(folder: Path) -> Distribution:
    """Return the distribution that a metadata folder, such as `x.dist-info`, describes."""
    read = importlib.metadata.PathDistribution(folder).read_text
    head = (read("METADATA") or read("PKG-INFO") or read("") or "").partition("\n\n")[0]
    fields = dict(_NAME_AND_VERSION.findall(head))  # the full parser takes milliseconds
    # conda's packages keep a note of the folder in which they were built.
    from_index = read("direct_url.json") is None or (read("INSTALLER") or "").strip() == "conda"
    return Distribution(fields.get("Name", folder.stem), fields.get("Version", ""), from_index)


def _import_root(location: ModuleLocation) -> Path:
    """Return the folder on `sys.path` from which the module was imported."""
    file = Path(location.file or "")
    depth = location.name.count(".")
    if file.stem == "__init__":
        depth += 1
    return file.parents[min(depth, len(file.parents) - 1)]


@lru_cache(maxsize=1024)
def folders_of(location: ModuleLocation) -> Mapping[str, str]:
    """Map the module's folder, and each above it in its project, to a relative path like "../"."""
    if not location.file:
        return {}
    file = Path(location.file).absolute()
    project = _project_around(_import_root(ModuleLocation(location.name, str(file))))
    return {
        str(folder): "../" * levels_up
        for levels_up, folder in enumerate(file.parents)
        if folder.is_relative_to(project)
    }


def _project_around(root: Path) -> Path:
    """Return the nearest folder upwards that looks like a project's top, or else `root`."""
    for folder in (root, *root.parents):
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            return folder
    return root
