"""Which fields of the user's pydantic-settings classes the code never reads.

The code reads the fields that it names. If it does anything else with a settings object than take
a field, keep the object in a variable or return it, then it may read them all.

`process_state.py` leaves the unread fields out of the fingerprint, so that changing a setting such
as a log level rebuilds nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set
from types import FunctionType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.entries import CountedValue


def unread_fields(
    model: Any,
    functions: list[FunctionType],
    values: list[CountedValue],
    words: Set[str],
) -> set[str]:
    """Return the fields that no result can depend on. `words` are all that the code names."""
    holders = _slots_holding(model, values)
    if not all(slot.value is model or type(slot.value) is model for slot in holders):
        return set()  # it is inside another value, where it has no name to follow
    names = {slot.name for slot in holders}
    if _derives_fields(model):
        return set()
    if _may_be_used_whole(model, names, functions, values):
        return set()
    return set(model.model_fields) - words


def _slots_holding(node: object, values: list[CountedValue]) -> list[Slot]:
    """Return the slots that have a function, a class or an instance of it, at any depth."""
    return [value.slot for value in values if any(each is node for each in value.original.code)]


def _derives_fields(model: Any) -> bool:
    """Return whether a validator or a default may compute one field from another."""
    decorators = model.__pydantic_decorators__
    factories = (
        field.default_factory_takes_validated_data for field in model.model_fields.values()
    )
    hooks = decorators.model_validators or decorators.field_validators
    return bool(hooks or model.__pydantic_post_init__ or any(factories))


def _may_be_used_whole(
    model: Any, names: set[str], functions: list[FunctionType], values: list[CountedValue]
) -> bool:
    """Say whether the code may use the settings object other than by taking named fields.

    The object is followed through assignments and returns. Each new name for it is added to
    `names`.
    """
    methods = {
        function: name for name, function in source_code.methods(model) if function in functions
    }
    known = {*model.model_fields, *methods.values()}
    followed = 0  # Go through the functions again for as long as new names turn up.
    while followed < len(names):
        followed = len(names)
        for function in functions:
            if not source_code.definitions(function) and _may_name(function, names, methods):
                return True
            own = function.__code__.co_varnames[:1] if function in methods else ()
            for parent in _uses(function, {*names, *own}):
                match parent:
                    case ast.Attribute(_, attribute) if attribute in known:
                        pass
                    case ast.Assign([ast.Name(name) | ast.Attribute(_, name)]):
                        names.add(name)
                    case ast.AnnAssign(ast.Name(name) | ast.Attribute(_, name)):
                        names.add(name)
                    case ast.Return() | ast.Lambda():
                        callers = _names_of(function, values)
                        if not callers:
                            return True
                        names |= callers
                    case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.arg():
                        pass  # an annotation
                    case _:
                        return True
    return False


def _may_name(function: FunctionType, names: set[str], methods: dict[FunctionType, str]) -> bool:
    """Return whether a function that has no source can get hold of the object."""
    return function in methods or any(
        names.intersection(code.co_names) or names.intersection(code.co_freevars)
        for code in source_code.nested(function.__code__)
    )


def _names_of(function: FunctionType, values: list[CountedValue]) -> set[str]:
    """Return the names by which code calls the function, or none if it has other callers too."""
    slots = _slots_holding(function, values)
    for slot in slots:
        in_module_or_class = isinstance(slot.holder, dict | type)
        if not (in_module_or_class and source_code.function_behind(slot.value)):
            return set()
    return {slot.name for slot in slots}


def _uses(function: FunctionType, names: Set[str]) -> Iterator[ast.AST]:
    """Yield the node around each `name`, `x.name` and `name(...)` in the function."""
    for definition in source_code.definitions(function):
        for parent in ast.walk(definition):
            for child in ast.iter_child_nodes(parent):
                is_callee = isinstance(parent, ast.Call) and child is parent.func
                if not is_callee and _last_name(child) in names:
                    yield parent


def _last_name(node: ast.AST) -> str | None:
    """Return the `b` of `b`, `a.b` or `a.b()`, or None for any other expression."""
    match node:
        case ast.Call(callee):
            return _last_name(callee)
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            return name
    return None
