"""The engine's frozen values as BSON, so that they can wait in a store or go to another machine.

Any of this package's dataclasses, named tuples and enums can be stored, with whatever fields they
have. A scalar is stored as it is, and anything else as a list whose first member says what it is.
So a user's key can never be taken for one of our values, and loading runs nobody's code.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.formats import checked
from prefect_builders.stores.documents.encoding import from_bson, to_bson

FORMAT = 1
_PACKAGE = "prefect_builders."
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def dumps(value: Any) -> bytes:
    """A `Plan`, a `ChunkSpec`, an `Outcome` or the like as one BSON document."""
    return to_bson({"format": FORMAT, "value": _encoded(value)})


def loads(data: bytes) -> Any:
    return _decoded(checked(from_bson(data), "a stored plan or chunk", FORMAT)["value"])


def _encoded(value: Any) -> Any:
    kind = type(value)
    if kind in (str, int) or value is None:
        return value
    if kind.__module__.startswith(_PACKAGE) and (state := _state(value)) is not None:
        name = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__name__}"
        return [name, {field: _encoded(each) for field, each in state.items()}]
    if isinstance(value, Mapping):
        return ["dict", *(_encoded(each) for pair in value.items() for each in pair)]
    if isinstance(value, list | tuple | Set):
        name = "list" if isinstance(value, list) else "tuple" if isinstance(value, tuple) else "set"
        return [name, *map(_encoded, value)]
    if isinstance(value, datetime) and value.tzinfo:
        return ["utc", value]
    # What BSON has no type for, such as an array, may be converted to a list or a dict.
    converted = from_bson(to_bson({"": value}))[""]
    return _encoded(converted) if isinstance(converted, list | dict) else value


def _state(value: Any) -> dict[str, Any] | None:
    """The keywords that make one of our values again."""
    if isinstance(value, Enum):
        return {"value": value.value}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value) if each.init}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _decoded(stored: Any) -> Any:
    if type(stored) is not list:
        return stored
    name, *members = stored
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(_decoded, members))
    if name == "dict":
        return dict(zip(map(_decoded, members[::2]), map(_decoded, members[1::2]), strict=True))
    if name == "utc":
        return members[0].replace(tzinfo=UTC)
    module, _, class_name = name.partition(":")
    kind = getattr(sys.modules.get(_PACKAGE + module), class_name, None)
    state = {field: _decoded(each) for field, each in members[0].items()}
    if isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, Enum | tuple)):
        try:
            return kind(**state)
        except TypeError:
            pass
    raise ConfigurationError(
        f"a stored {class_name} is from another release of prefect-builders. Install the same "
        "release on every machine, and plan again."
    )
