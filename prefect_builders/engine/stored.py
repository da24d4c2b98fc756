"""The engine's frozen values as BSON, so that they can wait in a store or go to another machine.

Any of this package's dataclasses, named tuples and enums can be stored, with whatever fields they
have. A scalar is stored as it is, and anything else as a list whose first member says what it is.
So a user's key can never be taken for one of our values, and loading runs nobody's code.

For example, the tuple `(1, "a")` is stored as `["tuple", 1, "a"]`, and the named tuple `Timing(0.5,
"x")` as `["engine.report:Timing", {"seconds": 0.5, "item": "x"}]`. `steps/` keeps its plans, chunks
and outcomes in the ledger in this form.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.formats import checked
from prefect_builders.stores.documents.encoding import from_bson, to_bson

FORMAT = 1
_PACKAGE = "prefect_builders."
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "Decimal": Decimal,
    "utc": lambda time: time.replace(tzinfo=UTC),
}
_RETIRED_FIELDS = {
    "incremental.fingerprint.parts:Fingerprint": {"libraries"},
    "engine.template.messages:TemplateSpec": {"plain"},
}
"""Fields that an earlier release stored, and that nothing needs now."""


def dumps(value: Any, reference: Callable[[Any], Any] | None = None) -> bytes:
    """Encode a `Plan`, a `ChunkSpec`, an `Outcome` or the like as one BSON document.

    `reference` is asked about each object first. It answers None for one that is to be stored as it
    is. For any other it answers a list of scalars, which `loads` passes to its `resolve`.
    """
    return to_bson({"format": FORMAT, "value": _encoded(value, reference)})


def loads(data: bytes, resolve: Callable[..., Any] | None = None) -> Any:
    """Return the value that `dumps` encoded. `resolve` turns each reference into its object."""
    return _decoded(checked(from_bson(data), "a stored plan or chunk", FORMAT)["value"], resolve)


def _encoded(value: Any, reference: Callable[[Any], Any] | None) -> Any:
    """Return a value as a BSON scalar, or as a list that starts with the name of its type."""
    kind = type(value)
    if kind is str or value is None or (kind is int and abs(value) < 2**63):
        return value
    if kind is list or kind is tuple:
        return [kind.__name__, *[_encoded(each, reference) for each in value]]
    if reference and isinstance(found := reference(value), list):
        return ["reference", *found]
    if kind.__module__.startswith(_PACKAGE):
        name = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__name__}"
        if (state := _state(value)) is not None:
            return [name, {field: _encoded(each, reference) for field, each in state.items()}]
    if isinstance(value, Mapping):
        return ["dict", *(_encoded(each, reference) for pair in value.items() for each in pair)]
    if isinstance(value, Set):
        return ["set", *(_encoded(each, reference) for each in value)]
    if isinstance(value, datetime) and value.tzinfo:
        return ["utc", value]
    if kind in (int, Decimal):
        return [kind.__name__, str(value)]
    # What BSON has no type for, such as an array, may be converted to a list or a dict.
    converted = from_bson(to_bson({"": value}))[""]
    return _encoded(converted, None) if isinstance(converted, list | dict) else value


def _state(value: Any) -> dict[str, Any] | None:
    """Return the constructor's keywords for an enum, dataclass or named tuple, or else None."""
    if isinstance(value, Enum):
        return {"value": value.value}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.init}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _decoded(stored: Any, resolve: Callable[..., Any] | None) -> Any:
    if type(stored) is not list:
        return stored
    name, *members = stored
    if name in _SEQUENCES:
        return _SEQUENCES[name]([_decoded(each, resolve) for each in members])
    if name == "dict":
        flat = [_decoded(each, resolve) for each in members]
        return dict(zip(flat[::2], flat[1::2], strict=True))
    if name in _SCALARS:
        return _SCALARS[name](*members)
    if name == "reference" and resolve:
        return resolve(*members)
    kind = _class(name)
    retired = _RETIRED_FIELDS.get(name, ())
    stored_fields = {field: each for field, each in members[0].items() if field not in retired}
    state = {field: _decoded(each, resolve) for field, each in stored_fields.items()}
    if is_dataclass(kind) or issubclass(kind, Enum | tuple):
        with suppress(TypeError):
            return kind(**state)
    raise _from_another_release(name)


def _class(name: str) -> type:
    """Find one of this package's classes by its stored name, without importing anything."""
    module, _, class_name = name.partition(":")
    kind = getattr(sys.modules.get(_PACKAGE + module), class_name, None)
    if not (isinstance(kind, type) and kind.__module__ == _PACKAGE + module):
        raise _from_another_release(name)
    return kind


def _from_another_release(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"a stored {name.rpartition(':')[2]} is from another release of prefect-builders. Install "
        "the same release on every machine, and plan again."
    )
