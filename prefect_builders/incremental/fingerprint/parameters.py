"""A builder's constructor parameters: what they are, and the same builder with other values."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import copy_effects
from prefect_builders.incremental.fingerprint.settings import is_connection
from prefect_builders.stores.secrets import SECRET_NAME, is_word

B = TypeVar("B")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_OPERATIONAL = {
    "chunk_size",
    "compare_content",
    "delete_orphans",
    "ignore_last_updated",
    "query",
    "query_by_key",
    "retry_failed",
    "store_process_time",
    "timeout",
}


def is_secret(name: str, value: Any = None) -> bool:
    """Return whether a parameter is kept out of output. `pad_token` and `token="a"` are not."""
    if hasattr(type(value), "get_secret_value") or name.endswith(("api_key", "credentials")):
        return True
    is_login_token = name.endswith(("api_token", "auth_token", "access_token"))
    if name.endswith("_token") and not is_login_token:
        return False
    return bool(SECRET_NAME.search(name)) and not is_word(name, value)


def is_operational(name: str, value: Any = None) -> bool:
    """Say whether a parameter stays off the form and out of the ledger's name.

    Fingerprints do not ask this: they never go by spelling.
    """
    return name in _OPERATIONAL or is_secret(name) or is_connection(value)


def declared(builder: object) -> dict[str, inspect.Parameter]:
    """Return the named parameters of the builder's own constructor."""
    _, *named = inspect.signature(type(builder).__init__).parameters.values()
    return {parameter.name: parameter for parameter in named if parameter.kind not in _VARIADIC}


def arguments(builder: object) -> dict[str, Any]:
    """Return the arguments that the constructor was called with, by name.

    Our builders record them. maggma's keep each argument in an attribute, as monty asks.
    """
    names = list(declared(builder))
    if recorded := vars(builder).get("_arguments"):
        positional, named = recorded
        found = {**dict(zip(names, positional, strict=False)), **named}
        if unnamed := positional[len(names) :]:
            found["*"] = unnamed
        return found
    found = dict(getattr(builder, "kwargs", None) or {})
    for name in names:
        if attribute := attribute_for(builder, name):
            found[name] = getattr(builder, attribute)
    return found


def attribute_for(builder: object, name: str) -> str | None:
    """Return the attribute that holds a parameter, by monty's convention."""
    return next((kept for kept in (name, f"_{name}") if hasattr(builder, kept)), None)


def parameters(builder: object) -> dict[str, Any]:
    """Return each parameter's present value: its attribute if it has one, else its argument."""
    defaults = {
        name: parameter.default
        for name, parameter in declared(builder).items()
        if parameter.default is not parameter.empty
    }
    values = defaults | arguments(builder)
    return {name: vars(builder).get(name, value) for name, value in values.items()}


def clone(builder: B) -> B:
    """Return a shallow copy. `copy.copy` would rerun the constructor of a maggma builder."""
    twin = object.__new__(type(builder))
    vars(twin).update(vars(builder))
    copy_effects(builder, twin)
    return twin


def with_parameters(builder: B, changes: Mapping[str, Any]) -> B:
    """Return the builder as its constructor would have made it with these other arguments.

    Attributes that the changes do not affect keep their values, even if assigned afterwards.
    """
    given = arguments(builder)
    current = parameters(builder)
    changes = {name: value for name, value in changes.items() if value != current.get(name)}
    if not changes:
        return builder
    try:
        before = vars(type(builder)(**given))
        after = vars(type(builder)(**given | changes))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{type(builder).__name__} refuses {changes}: {error}") from None
    twin = clone(builder)
    for name, value in after.items():
        if name in changes or name not in before or not _same(value, before[name]):
            vars(twin)[name] = value
    return twin


def _same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except ValueError:  # arrays compare by element
        return False
