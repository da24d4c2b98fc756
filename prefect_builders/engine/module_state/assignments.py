"""The names that the user's code assigns to, outside the statements that first make them.

They settle what comparing cannot. A value that each import makes anew, such as a scratch folder, is
meant to be each worker's own, unless the program has put another in its place.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from itertools import chain

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.origins import Origins, place_of
from prefect_builders.incremental.fingerprint.syntax import altered_by
from prefect_builders.workers.pickling import INSTALLED


def assigned_names(origins: Origins, imported: list[str]) -> set[str]:
    """Search the user's modules. To ask whose each installed module is would be too slow."""
    names: set[str] = set()
    for name, module in list(sys.modules.items()):
        scope = getattr(module, "__dict__", {})
        file = scope.get("__file__") or ""
        is_loose = file and not file.startswith(INSTALLED)
        if (
            name == "__main__"
            or name in imported
            or (is_loose and origins.is_users(place_of(scope)))
        ):
            cells = scope.get("_ih")  # those that IPython has run
            for text in cells or ["".join(linecache.getlines(file))]:
                names |= _assigned_in(text, name in imported)
    return names


@lru_cache(maxsize=1024)
def _assigned_in(text: str, is_imported: bool) -> frozenset[str]:
    """A worker runs the top level of a module that it imports, so that changes nothing."""
    module = source_code.parse(text)
    functions = [node for node in ast.walk(module) if isinstance(node, source_code.Definition)]
    names: set[str] = set()
    for node in chain.from_iterable(map(ast.walk, functions if is_imported else [module])):
        match node:
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(ast.Call(ast.Name(name) | ast.Attribute(_, name)), _, ast.Store()):
                names.add(name)  # as in `get_settings().rate = 3`
            case _:
                names.update(altered_by(node))
    return frozenset(names)
