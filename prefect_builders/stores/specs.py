"""A store as a monty spec: its class and its constructor's arguments, without passwords."""

import inspect
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any, TypeVar

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.secrets import conceal

T = TypeVar("T")

# Builders assign these after construction, so a spec has them whatever the constructor takes.
ASSIGNABLE = ("key", "last_updated_field")


def to_spec(store: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a store that was constructed with the keyword arguments `keywords`."""
    kind = type(store)
    ours = kind.__module__.startswith(f"{__package__}.")
    spec = {"@module": __package__ if ours else kind.__module__, "@class": kind.__name__}
    for name in dict.fromkeys([*_parameters(kind), *keywords, *ASSIGNABLE]):
        spec[name] = conceal(_plain(_argument(store, name, keywords)), name)
    return spec


def _argument(store: Any, name: str, keywords: Mapping[str, Any]) -> Any:
    """Return the present value of one of the arguments of the store's constructor."""
    for attribute in (name, f"_{name}"):
        if hasattr(store, attribute):
            return getattr(store, attribute)
    if name in keywords:
        return keywords[name]
    raise StoreConfigurationError(
        f"{type(store).__name__} cannot be saved: keep its argument {name!r} as self.{name}"
    )


def from_spec(kind: type[T], spec: Mapping[str, Any]) -> T:
    """Make a store of this class from the arguments in a spec."""
    from monty.json import MontyDecoder

    decode = MontyDecoder().process_decoded
    arguments = {name: decode(value) for name, value in spec.items() if not name.startswith("@")}
    later = (set(ASSIGNABLE) & set(arguments)) - set(_parameters(kind))
    try:
        store = kind(**{name: arguments[name] for name in arguments if name not in later})
    except TypeError as error:
        raise StoreConfigurationError(f"bad spec for {kind.__name__}: {error}") from error
    for name in later:
        setattr(store, name, arguments[name])
    return store


def _parameters(kind: type[Any]) -> list[str]:
    """Return the names of the constructor's parameters, without `self`, `*args` and `**kwargs`."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _plain(value: Any) -> Any:
    """Return an argument in the form that monty can write as JSON and read again."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return {"@module": value.__module__, "@callable": value.__qualname__}
    if hasattr(value, "as_dict"):
        return value.as_dict()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return str(value) if isinstance(value, PurePath) else value
