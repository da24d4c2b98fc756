"""Finding the names of the variables and attributes that the user's code may change.

A worker's value can differ from the run's for two reasons. With `SCRATCH = tempfile.mkdtemp()`,
every import makes another value, and each worker should keep its own. But if the program then sets
`config.SCRATCH = "/data"`, the worker needs the run's value. Comparing the values cannot tell these
cases apart, so this module searches the source code for statements that make such changes.

Only bare names are collected. An assignment to `a.RATE` marks every `RATE` as possibly changed.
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
    """Return the names that the user's code may assign to, or change in place.

    The search covers the main script or the notebook's cells, the modules in `imported`, which a
    worker will import, and the user's other loaded modules that are not installed.
    """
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
            cells = scope.get("_ih")  # IPython keeps the text of each cell that it has run here.
            for text in cells or ["".join(linecache.getlines(file))]:
                names |= _assigned_in(text, name in imported)
    return names


@lru_cache(maxsize=1024)
def _assigned_in(text: str, is_imported: bool) -> frozenset[str]:
    """Return the names that this source code may change, except by a plain `self.x = ...`.

    `is_imported` says that a worker will import the module that has this source.
    """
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
