"""What a worker does as it unpickles a builder.

`packing.py` pickles the builder inside a call of `arrive`, whose first argument is a call of
`import_and_prove`. So unpickling imports and compares the user's modules first, then restores the
builder, and then calls `arrive`.
"""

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
"""The result of `import_and_prove`: empty before the first call, then `[error]` or `[None]`."""


class UnnamedGlobals(NamedTuple):
    """The globals of a copied module that its code looks up by a string, as in `globals()[name]`.

    A copied module is one whose code is pickled for the worker, which does not import it.
    Cloudpickle copies only the globals that a function names in its code, so the others are sent in
    `values`. `function` is any function of the module: the worker adds the values to that
    function's `__globals__`. `asks_for_module` says that the code may use `sys.modules` or
    `inspect.getmodule`, so the worker must also put a module with these globals in `sys.modules`.
    """

    function: FunctionType
    values: dict[str, Any]
    asks_for_module: bool


def import_and_prove(imports: Imports) -> None:
    """Import the user's modules, and raise if they cannot be made to match the run's.

    A process does this only once. A later call does nothing, or raises the same error again.
    Otherwise, each time that the worker unpickled the builder, it would reset the module variables
    in which the builder had cached something.
    """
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
    """Finish setting up the worker, and return the builder.

    This restores the unnamed globals. It raises if a class has other subclasses here than in the
    run's process, or if the surroundings differ. `_imported` is there only so that
    `import_and_prove` is called before the other arguments are unpickled.
    """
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
