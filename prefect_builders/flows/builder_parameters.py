"""The constructor parameters of a builder that a run may show and change.

`form.py` makes a field of each. Anyone who may start a run can see and fill in the form, so
secrets, and text that chooses code or a location, are left out.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import griffe

from prefect_builders.engine.protocol import stores_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.parameters import (
    declared,
    parameters,
    with_parameters,
)
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import MemoryStore, as_store, is_store
from prefect_builders.stores.secrets import SECRET_NAME, conceal, redact

_SIMPLE = (bool, int, float, str)
_LIBRARIES = ("prefect_builders", "maggma")
# Text under these names says what to run or where to connect, which a run may not choose.
_NAMES_CODE_OR_LOCATION = re.compile(
    r"(^|_)(module|class|cls|function|func|callable|entrypoint|script|command|credentials"
    r"|uri|url|host|path|file|filename|database|collection)(_name)?$",
    re.IGNORECASE,
)
_LISTS_OF_NAMES = (
    griffe.DocstringSectionAttributes,
    griffe.DocstringSectionOtherParameters,
    griffe.DocstringSectionParameters,
)


@dataclass(frozen=True)
class BuilderParameter:
    """A number, text, a flag or a `Literal`, with its value in the code and its description."""

    kind: Any
    takes_none: bool
    value: Any
    help: str


def own_parameters(builder: UserBuilder) -> dict[str, BuilderParameter]:
    """Return the parameters that the user's class adds, if they are safe to show and to change."""
    settings = _library_settings(type(builder))
    own = {name: each for name, each in declared(builder).items() if name not in settings}
    if not own:
        return {}
    for store in stores_used(builder):
        as_store(store)  # which notes the password of a maggma store, so that no field shows it
    values = parameters(builder)
    descriptions = _descriptions(type(builder))
    found = {}
    for name, parameter in own.items():
        value = values.get(name)
        alternatives = _alternatives(_hint(type(builder), parameter, value))
        takes_none = NoneType in alternatives
        kinds = [kind for kind in alternatives if kind is not NoneType]
        if len(kinds) != 1 or not _is_simple(kinds[0]):
            continue
        [kind] = kinds
        fits = takes_none if value is None else _fits(value, kind)
        if fits and not _is_hidden(name, kind, value):
            description = descriptions.get(name) or f"The builder's {name}."
            found[name] = BuilderParameter(kind, takes_none, value, description)
    return found


def with_answers(builder: UserBuilder, changes: Mapping[str, Any]) -> UserBuilder:
    """Return a copy of the builder with other parameters. Refuse any that would change a store."""
    stores = stores_used(builder)
    locations = [_location(store) for store in stores]
    keys = [store.key for store in stores]
    changed = with_parameters(builder, changes)
    if [_location(store) for store in stores_used(changed)] != locations:
        for store, key in zip(stores, keys, strict=True):
            store.key = key  # many constructors assign to it, and the original shares the store
        raise ConfigurationError(f"{', '.join(changes)} would change a store, which a run may not.")
    return changed


def users_classes(kind: type) -> list[type]:
    """Return a class and its bases, without ours, maggma's and Python's."""
    foreign = {*_LIBRARIES, *sys.stdlib_module_names, "monty"}
    return [base for base in kind.__mro__ if _package(base) not in foreign]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _library_settings(kind: type) -> set[str]:
    """Return the parameters of our classes and maggma's, such as `timeout`.

    A subclass may list one of them only to pass it on.
    """
    bases = [base for base in kind.__mro__ if _package(base) in _LIBRARIES]
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    return {name for each in constructors for name in inspect.signature(each).parameters}


def stores_used(builder: UserBuilder) -> list[Any]:
    """Return the builder's sources and targets, and every other store among its attributes."""
    return [*stores_of(builder), *filter(is_store, vars(builder).values())]


def _location(given: Any) -> tuple[str, str, str]:
    """Return all that says where a store's documents are: its address and its two fields."""
    store = as_store(given)
    # A constructor may make its own store in memory, which has a new identity each time.
    where = store.name if type(store) is MemoryStore else store.identity
    return where, store.key, store.last_updated_field


def _hint(kind: Any, parameter: inspect.Parameter, value: Any) -> Any:
    """Return the parameter's type, or without an annotation the type of its value.

    Each annotation is evaluated alone, since another may name something that only type checkers
    import.
    """
    if parameter.annotation is parameter.empty:
        return type(value)
    alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return get_type_hints(alone, inspect.unwrap(kind.__init__).__globals__)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return object


def _alternatives(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union. Any other type is its own only member."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_simple(kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return all(type(choice) in _SIMPLE for choice in get_args(kind))
    return kind in _SIMPLE


def _fits(value: Any, kind: Any) -> bool:
    """Say whether a field of this type can hold the value."""
    if get_origin(kind) is Literal:
        return type(value) in _SIMPLE and value in get_args(kind)
    return type(value) is kind or (kind is float and type(value) is int)


def _is_hidden(name: str, kind: Any, value: Any) -> bool:
    """Say whether the form must leave a parameter out, as private, secret, or choosing code."""
    if name.startswith("_") or SECRET_NAME.search(name):
        return True
    if kind is not str:
        return isinstance(value, float) and not math.isfinite(value)  # JSON cannot hold it
    text = value or ""
    secret = redact(text) != text or conceal(text) != text
    return bool(secret or _NAMES_CODE_OR_LOCATION.search(name) or _is_import_path(text))


def _is_import_path(text: str) -> bool:
    """Say whether the text is like `package.name` or `package:name`, and that package exists."""
    found = re.fullmatch(r"([A-Za-z_]\w*)([.:]\w+)+", text)
    if not found:
        return False
    package = found[1]
    return package in sys.modules or find_spec(package) is not None


def _descriptions(kind: type) -> dict[str, str]:
    """Return each parameter's description. A subclass's docstrings override its bases'."""
    descriptions = {}
    for base in reversed(users_classes(kind)):
        descriptions.update(_described_in(base.__doc__))
        if constructor := vars(base).get("__init__"):
            descriptions.update(_described_in(constructor.__doc__))
    return descriptions


def _described_in(docstring: str | None) -> dict[str, str]:
    """Return the descriptions of parameters in a numpydoc, Google or Sphinx docstring."""
    text = docstring or ""
    if not text.startswith("Args:"):  # `cleandoc` would remove the indentation under that line
        text = inspect.cleandoc(text)
    text = f".\n\n{text}"  # Google's style is only recognised after a first line
    descriptions = {}
    for parse in (griffe.parse_sphinx, griffe.parse_google, griffe.parse_numpy):
        for section in parse(griffe.Docstring(text), warnings=False):
            if isinstance(section, _LISTS_OF_NAMES):
                for entry in section.value:
                    descriptions[entry.name] = " ".join(entry.description.split())
    return descriptions
