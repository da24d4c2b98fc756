"""What a worker does as it unpickles a builder."""

from __future__ import annotations

import importlib
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.engine.module_state.variables import Variable
from prefect_builders.engine.protocol import name_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.steps import StepRecorder

_restored: set[str] = set()


class UnnamedGlobals(NamedTuple):
    """What the code of a copied module finds by a text. `function` is any one in that module."""

    function: FunctionType
    values: dict[str, Any]
    asks_for_module: bool


def import_all(modules: list[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def arrive(
    _imported: None,
    subclasses: list[tuple[list[type], Slot]],
    builder: Any,
    unnamed: list[UnnamedGlobals],
    variables: list[Variable],
) -> Any:
    for function, values, asks_for_module in unnamed:
        function.__globals__.update(values)
        if asks_for_module:
            name = function.__globals__["__name__"]
            module = sys.modules.setdefault(name, ModuleType(name))
            vars(module).update(function.__globals__ | vars(module))
    reader = StepRecorder(builder, frozenset())
    # Only once, or each new copy of the builder would empty what the last one has cached.
    fresh = [variable for variable in variables if str(variable) not in _restored]
    others = [str(variable) for variable in fresh if not variable.restore(reader)]
    others += [
        f"{slot.holder.__name__}.__subclasses__()"
        for listed, slot in subclasses
        if slot.now().value != listed
    ]
    if others:
        raise ConfigurationError(
            f"{others[0]} was changed after its module was imported, and cannot be copied to a "
            f"worker process. Make that change in the connect() of {name_of(builder)}, which "
            "every worker calls. If it decides no result, name it in untracked. Or give "
            'build_mode = "one process".'
        )
    _restored.update(map(str, fresh))
    return builder
