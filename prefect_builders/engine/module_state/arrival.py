"""What a worker does as it unpickles a builder."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.engine.module_state.proof import Imports, prove_imports, refuse_differences
from prefect_builders.engine.module_state.surroundings import Surroundings
from prefect_builders.engine.protocol import name_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import Slot

_verdicts: list[ConfigurationError | None] = []
"""How this process's proof ended, once it has."""


class UnnamedGlobals(NamedTuple):
    """What the code of a copied module finds by a text. `function` is any one in that module."""

    function: FunctionType
    values: dict[str, Any]
    asks_for_module: bool


def import_and_prove(imports: Imports) -> None:
    """Do it only once, or each new copy of the builder would empty what the last one has cached."""
    if not _verdicts:
        try:
            prove_imports(imports)
        except ConfigurationError as error:
            _verdicts.append(error)
        else:
            _verdicts.append(None)
    if _verdicts[0]:
        raise _verdicts[0]


def arrive(
    _imported: None,
    subclasses: list[tuple[list[type], Slot]],
    builder: object,
    unnamed: list[UnnamedGlobals],
    surroundings: Surroundings | None,
) -> Any:
    for function, values, asks_for_module in unnamed:
        function.__globals__.update(values)
        if asks_for_module:
            name = function.__globals__["__name__"]
            module = sys.modules.setdefault(name, ModuleType(name))
            vars(module).update(function.__globals__ | vars(module))
    differing = [slot.holder for listed, slot in subclasses if slot.now().value != listed]
    refuse_differences(name_of(builder), [f"subclasses of {kind.__name__}" for kind in differing])
    if surroundings:
        surroundings.prove()
    return builder
