"""The names that the user's code may change after the statements that first make them.

Comparing values cannot tell why a worker's value differs from the run's. A value that each import
makes anew, such as a scratch folder, is meant to be each worker's own, unless the program has put
another in its place. These names tell the two cases apart.
"""

from __future__ import annotations

import ast
import linecache
import sys
from functools import lru_cache
from itertools import chain

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.mutations import MutationKind, mutations_in
from prefect_builders.incremental.fingerprint.origins import Origins, location_of
from prefect_builders.workers.pickling import INSTALLED


def assigned_names(origins: Origins, imported: list[str]) -> set[str]:
    """Return the names that the user's modules may change. A worker imports those in `imported`."""
    names: set[str] = set()
    for name, module in list(sys.modules.items()):
        scope = getattr(module, "__dict__", {})
        file = scope.get("__file__") or ""
        is_loose = file and not file.startswith(INSTALLED)
        if (
            name == "__main__"
            or name in imported
            or (is_loose and origins.is_users(location_of(scope)))
        ):
            cells = scope.get("_ih")  # those that IPython has run
            for text in cells or ["".join(linecache.getlines(file))]:
                names |= _assigned_in(text, name in imported)
    return names


@lru_cache(maxsize=1024)
def _assigned_in(text: str, is_imported: bool) -> frozenset[str]:
    """Return the names that a module's source may change."""
    module = source_code.parse(text)
    trees: list[ast.AST] = [module]
    if is_imported:
        # A worker runs the top level of the module too, so only its functions make a difference.
        trees = [node for node in ast.walk(module) if isinstance(node, source_code.FunctionSyntax)]
    names: set[str] = set()
    for mutation in chain.from_iterable(map(mutations_in, trees)):
        if mutation.called and mutation.kind is MutationKind.ASSIGNS:
            names.add(mutation.called)  # as in `get_settings().rate = 3`
        elif not mutation.assigns_attribute_of("self"):
            names.update(mutation.names)
    return frozenset(names)
