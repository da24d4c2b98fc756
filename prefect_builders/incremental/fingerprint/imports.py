"""Following an import or a dotted name into the user's modules. No library is imported.

For `config.RATE`, the walk then counts the one variable `RATE`, and not the whole of `config`.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.definitions import of_file
from prefect_builders.incremental.fingerprint.origins import (
    ModuleLocation,
    Origins,
    find,
    location_of,
)
from prefect_builders.incremental.fingerprint.syntax import Dotted, Syntax


class Unloadable(NamedTuple):
    """A module of the user's that only the workers can import. It counts by its whole text."""

    name: str
    digest: str


def imported(syntax: Syntax, scope: dict[str, Any], origins: Origins) -> Iterator[Slot]:
    """Yield a slot for each thing that the code uses of the modules that it imports when called.

    A library is not imported, so its slot holds its `Distribution`.
    """
    for bound, module, taken in syntax.imports:
        try:
            name = importlib.util.resolve_name(module, scope.get("__package__"))
        except ImportError:  # the function will raise it too
            continue
        paths = [use[1:] for use in syntax.uses if use[0] == bound] or [()]
        for path in paths:
            first, *rest = (*name.split("."), *taken, *path)
            location = find(first)
            if location and origins.is_users(location):
                yield followed(Slot(None, first, _load(first, origins)), tuple(rest), origins)
            elif location and (library := origins.library_of(location)):
                yield Slot(None, first, library)


def followed(slot: Slot, path: Dotted, origins: Origins) -> Slot:
    """Return the variable that `a.b.c` ends in, or the whole module if that cannot be told."""
    for name in path:
        module = slot.value
        if not (isinstance(module, ModuleType) and origins.is_users(location_of(module))):
            break
        if name in vars(module):
            slot = Slot(vars(module), name, vars(module)[name])
        elif hasattr(module, "__path__") and (inner := _load(f"{module.__name__}.{name}", origins)):
            slot = Slot(None, name, inner)
        else:
            break
    return slot


def _load(name: str, origins: Origins) -> Any:
    """Return the user's module, or else an `Unloadable` or a library's `Distribution`."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            location = ModuleLocation(name, spec.origin if spec.has_location else None)
            if not origins.is_users(location):
                return origins.library_of(location)  # a library in a namespace package
            with suppress(Exception):
                return importlib.import_module(name)
            return Unloadable(name, of_file(spec.origin or ""))
    return None
