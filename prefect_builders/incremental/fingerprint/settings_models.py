"""What the user's pydantic-settings classes would take from the environment and `.env` files.

Such a class reads its variables inside the library, where the walk does not look. So
`process_state.py` counts each field by the value that these functions find for it.
"""

from __future__ import annotations

import sys
import typing
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.syntax import is_secret_class


def is_settings_model(node: Any) -> bool:
    """Say whether the value is a subclass of pydantic-settings' `BaseSettings`."""
    library = sys.modules.get("pydantic_settings")
    return bool(library and isinstance(node, type) and issubclass(node, library.BaseSettings))


def fields_of(model: Any) -> Iterator[tuple[str, Slot]]:
    """Yield the usual name of each field's environment variable, and a slot for the field.

    No instance is made: that would run the user's validators, and may need arguments.
    """
    sources = _sources(model)
    for name in model.model_fields:
        slot = Slot(model, name, given_to(model, name, sources), partial(given_to, model, name))
        yield variable_for(model, name), slot


def variable_for(model: Any, name: str) -> str:
    """Return the usual name of the environment variable that sets a field."""
    alias = model.model_fields[name].validation_alias
    variable: str = alias if isinstance(alias, str) else model.model_config["env_prefix"] + name
    return variable if model.model_config["case_sensitive"] else variable.upper()


def own_texts(model: Any) -> set[str]:
    """Return the names and the prefix by which the model finds its variables, secret ones too."""
    aliases = (field.validation_alias for field in model.model_fields.values())
    paths = [each for alias in aliases for each in getattr(alias, "choices", [alias])]
    names = [getattr(each, "path", [each])[0] for each in paths if each]
    return {model.model_config["env_prefix"], *model.model_fields, *names}


def _sources(model: Any) -> list[Any]:
    """Return the library's readers of the environment and of the model's `.env` files."""
    library = sys.modules["pydantic_settings"]
    found = []
    for kind in (library.EnvSettingsSource, library.DotEnvSettingsSource):
        with suppress(OSError, ValueError):  # the user's code will raise it too
            source = kind(model)
            source.env_vars = dict(sorted(source.env_vars.items()))  # each shell has its own order
            found.append(source)
    return found


def given_to(model: Any, name: str, sources: list[Any] | None = None) -> list[Any]:
    """Return what the environment and then the files have for a field, apart from secrets."""
    field = model.model_fields[name]
    values = []
    for source in sources or _sources(model):
        value, _, is_complex = source.get_field_value(field, name)
        with suppress(ValueError):  # text that is no JSON counts as it is
            value = source.prepare_field_value(name, field, value, is_complex)
        values.append(_without_secrets(value, field.annotation))
    return [value for value in values if value is not None]


def _without_secrets(value: Any, annotation: Any) -> Any:
    """Return a field's value with None in place of each part that is declared as a secret."""
    kinds = list(_parts(annotation))
    if isinstance(value, list):
        return [_without_secrets(each, annotation) for each in value]
    if isinstance(value, dict):
        inner = {
            str(key).lower(): field.annotation
            for kind in kinds
            for name, field in getattr(kind, "__pydantic_fields__", {}).items()
            for key in (name, field.validation_alias or name)
        }
        return {
            key: _without_secrets(member, inner.get(key.lower(), annotation))
            for key, member in value.items()
        }
    return None if any(map(is_secret_class, kinds)) else value


def _parts(annotation: Any) -> Iterator[Any]:
    """Yield each type in an annotation, such as `list` and `int` for `list[int]`."""
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)
