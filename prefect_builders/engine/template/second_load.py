"""Loading a builder's file again, to tell a value that was edited from one that never repeats.

A value such as `SEED = random.random()` gives a new fingerprint at every load, so every run would
rebuild everything. When a value has changed, `needless_rebuilds.py` calls `unrepeatable_parts`,
which loads the file in up to two new processes and compares them.
"""

from __future__ import annotations

import ast
import importlib.util
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from prefect_builders.errors import BuildersError
from prefect_builders.incremental.fingerprint import Fingerprint, fingerprint, source_code
from prefect_builders.workers.new_process import in_new_process

_VALUES = ("variable ", "parameter ", "attribute ", "default ")
"""The labels of the parts that are computed while a file is loaded."""
_loaders: dict[int, tuple[Any, Callable[[], Any]]] = {}
"""By the id of each builder that came from a file: the builder, and how to load it again."""


def note_loader(builder: object, load: Callable[[], Any]) -> None:
    """Record a picklable function that gives the same builder in another process."""
    _loaders[id(builder)] = builder, load


def unrepeatable_parts(builder: object, own: Fingerprint, changed: list[str]) -> list[str]:
    """Return those of the `changed` parts that differ even between two loads of the same file.

    This process cannot serve as one of the two, as it may have changed a value on purpose.
    """
    values = [part for part in changed if part.startswith(_VALUES) and part in own.parts]
    load = _loader_of(vars(builder).get("whole", builder)) if values else None
    if load is None:
        return []
    try:
        first = in_new_process(_parts, load)
        suspects = [part for part in values if first.get(part) != own.parts[part]]
        second = in_new_process(_parts, load) if suspects else first
    except BuildersError:
        return []  # the file needs something that only this process has, such as its arguments
    return [part for part in suspects if first.get(part) != second.get(part)]


def _parts(load: Callable[[], Any]) -> Mapping[str, str]:
    """In a new process, load the builder and return the digests of its fingerprint's parts."""
    with redirect_stdout(io.StringIO()):
        return fingerprint(load(), {}).parts


def _loader_of(builder: object) -> Callable[[], Any] | None:
    """Return a function that loads the builder again, or None if there is no safe way to."""
    if id(builder) in _loaders:
        return _loaders[id(builder)][1]
    script = vars(sys.modules["__main__"])
    names = [name for name, value in script.items() if value is builder]
    if names and _has_main_guard(script.get("__file__") or ""):
        return partial(_variable_of_script, script["__file__"], names[0])
    return None


def _has_main_guard(file: str) -> bool:
    """Say whether a script is safe to import.

    By Python's convention, `if __name__ == "__main__"` says that a script may be imported.
    """
    statements = source_code.module_in(file).body
    tests = [ast.unparse(each.test) for each in statements if isinstance(each, ast.If)]
    return "__name__ == '__main__'" in tests


def _variable_of_script(file: str, name: str) -> Any:
    """Import a script under another name than `__main__`, and return one of its variables."""
    spec = importlib.util.spec_from_file_location("_script", file)
    if not (spec and spec.loader):
        raise BuildersError(f"{file} cannot be imported")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return getattr(module, name)
