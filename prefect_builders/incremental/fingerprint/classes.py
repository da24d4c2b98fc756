"""What a user's class holds, without what Python adds to it, which differs between versions.

The walk counts a class by its `members` and its `declaration`. Leaving out generated members keeps
the fingerprint the same on every version of Python.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterator, Set
from contextlib import suppress
from enum import Enum
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.origins import location_of
from prefect_builders.incremental.fingerprint.settings import is_builder_class

_ADDED = {"_abc_impl", "_is_protocol", "_is_runtime_protocol", "__annotate__", "__annotate_func__"}
_DATACLASS_FIELD = ("default", "default_factory", "init", "repr", "compare", "kw_only")
_ATTRS_FIELD = ("default", "converter", "validator")
_MODEL_FIELD = (
    *("annotation", "default", "default_factory", "metadata", "exclude", "discriminator"),
    *("alias", "validation_alias", "serialization_alias", "validate_default", "description"),
)


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the names and values of the methods and attributes that a class's author gave it."""
    for name, member in sorted(vars(kind).items()):
        if not _is_generated(kind, name, member):
            yield name, member


def _is_generated(kind: type, name: str, member: object) -> bool:
    """Return whether Python, or a decorator such as `dataclass`, added the member."""
    if name in _ADDED or isinstance(member, GetSetDescriptorType | MemberDescriptorType):
        return True
    if issubclass(kind, tuple) and name in getattr(kind, "_fields", ()):
        return True
    is_special = name.startswith("__") and name.endswith("__")
    if issubclass(kind, Enum):
        is_special |= name.startswith("_") or name in kind.__members__
    function = source_code.function_behind(member)
    if not function:
        return is_special
    code = function.__code__
    location = location_of(function)
    if location.is_standard and (is_special or code.co_name == name):
        return True
    if name == "__replace__" and location.package == "attr":  # from Python 3.13
        return True
    has_no_file = code.co_filename.startswith(("<string>", "<attrs"))
    return is_special and has_no_file and f"{kind.__name__}." not in code.co_qualname


def declaration(kind: type, untracked: Set[str] = frozenset()) -> list[Any]:
    """Return a class's bases, and the fields that a dataclass, a model or an enum is made from."""
    found: list[Any] = [kind.__bases__, type(kind)]
    if is_builder_class(kind):
        return found
    if issubclass(kind, Enum):
        return [*found, {name: member.value for name, member in kind.__members__.items()}]
    _complete(kind)
    if isinstance(fields := vars(kind).get("__pydantic_fields__"), dict):
        fields = {name: field for name, field in fields.items() if name not in untracked}
        found += [_pick(fields, _MODEL_FIELD), vars(kind).get("__private_attributes__")]
    else:
        found += [annotations_of(kind), sorted(vars(kind).get("__required_keys__", ()))]
    if dataclasses.is_dataclass(kind):
        options = vars(kind).get("__dataclass_params__")
        found += [{field.name: _dataclass_field(field) for field in dataclasses.fields(kind)}]
        found += [getattr(options, name, None) for name in ("eq", "order", "frozen")]
    attrs_fields = {field.name: field for field in vars(kind).get("__attrs_attrs__", ())}
    return [*found, _pick(attrs_fields, _ATTRS_FIELD)]


def _dataclass_field(field: dataclasses.Field[Any]) -> list[Any]:
    """Return the options and the metadata of one field of a dataclass."""
    metadata = MappingProxyType(dict(field.metadata))  # Python 3.15 uses another type of mapping.
    return [*(getattr(field, name) for name in _DATACLASS_FIELD), metadata]


def _complete(kind: type) -> None:
    """Have pydantic resolve the names that were defined after the model, as its first use would."""
    if vars(kind).get("__pydantic_complete__") is False:
        from pydantic import BaseModel  # not at the top, where every worker would wait for it
        from pydantic.dataclasses import rebuild_dataclass

        with suppress(Exception):  # that use will raise it too
            if issubclass(kind, BaseModel):
                kind.model_rebuild(_types_namespace={})
            else:
                rebuild_dataclass(typing.cast(Any, kind), _types_namespace={})


def _pick(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, list[Any]]:
    """Return these attributes of each field, by the field's name."""
    return {key: [getattr(field, name, None) for name in names] for key, field in fields.items()}


def evaluated(annotation: Any, module: str) -> Any:
    """Return the annotation with each quoted name replaced by what the module has under it."""
    with suppress(Exception):
        holder = SimpleNamespace(__annotations__={"": annotation})
        # With locals of its own, `typing` does not reuse what the name meant in another module.
        return typing.get_type_hints(holder, vars(sys.modules[module]), {}, include_extras=True)[""]
    return annotation


def annotations_of(thing: Any) -> dict[str, Any]:
    """Return the annotations, evaluated unless a name in one exists only for type checkers."""
    with suppress(Exception):
        return typing.get_type_hints(thing, include_extras=True)
    with suppress(Exception):
        return inspect.get_annotations(thing)
    return {}
