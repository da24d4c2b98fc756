"""The constructor parameters of a builder that a run may show and change."""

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
from prefect_builders.stores import MemoryStore, as_store, is_store
from prefect_builders.stores.secrets import SECRET_NAME, conceal, redact

_SIMPLE = (bool, int, float, str)
_LIBRARIES = ("prefect_builders", "maggma")
# Text under these names says what to run or where to connect, which a run may not choose.
_CODE_OR_PLACE = re.compile(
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


def own_parameters(builder: Any) -> dict[str, BuilderParameter]:
    """Those that the user's class adds, and that are safe to show and to change."""
    settings = _library_settings(type(builder))
    own = {name: each for name, each in declared(builder).items() if name not in settings}
    if not own:
        return {}
    for store in stores_used(builder):
        as_store(store)  # which notes the password of a maggma store, so that no field shows it
    values, helps, found = parameters(builder), _descriptions(type(builder)), {}
    for name, parameter in own.items():
        value = values.get(name)
        choices = _alternatives(_hint(type(builder), parameter, value))
        kinds = [kind for kind in choices if kind is not NoneType]
        fits = NoneType in choices if value is None else all(_fits(value, kind) for kind in kinds)
        simple = len(kinds) == 1 and _is_simple(kinds[0])
        if simple and fits and not _is_hidden(name, kinds[0], value):
            described = helps.get(name) or f"The builder's {name}."
            found[name] = BuilderParameter(kinds[0], NoneType in choices, value, described)
    return found


def with_answers(builder: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of the builder with other parameters. They may not change its stores."""
    stores = stores_used(builder)
    before, keys = list(map(_place, stores)), [store.key for store in stores]
    changed = with_parameters(builder, changes)
    if list(map(_place, stores_used(changed))) != before:
        for store, key in zip(stores, keys, strict=True):
            store.key = key  # many constructors assign to it
        raise ConfigurationError(f"{', '.join(changes)} would change a store, which a run may not.")
    return changed


def users_classes(kind: type) -> list[type]:
    """A builder's class and its bases, without ours, maggma's and Python's."""
    foreign = {*_LIBRARIES, *sys.stdlib_module_names, "monty"}
    return [base for base in kind.__mro__ if _package(base) not in foreign]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _library_settings(kind: type) -> set[str]:
    """Such as `timeout` and `max_delete`, which a subclass may list only to pass them on."""
    bases = [base for base in kind.__mro__ if _package(base) in _LIBRARIES]
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    return {name for each in constructors for name in inspect.signature(each).parameters}


def stores_used(builder: Any) -> list[Any]:
    """Its sources and targets, and the stores that it only looks into."""
    return [*stores_of(builder), *filter(is_store, vars(builder).values())]


def _place(given: Any) -> tuple[str, str, str]:
    store = as_store(given)
    # A constructor may make its own store in memory, which has a new identity each time.
    where = store.name if type(store) is MemoryStore else store.identity
    return where, store.key, store.last_updated_field


def _hint(kind: Any, parameter: inspect.Parameter, value: Any) -> Any:
    """The parameter's type. Each is read alone, as another's may be for type checkers only."""
    if parameter.annotation is parameter.empty:
        return type(value)
    alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return get_type_hints(alone, inspect.unwrap(kind.__init__).__globals__)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return object


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_simple(kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return all(type(choice) in _SIMPLE for choice in get_args(kind))
    return kind in _SIMPLE


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return type(value) in _SIMPLE and value in get_args(kind)
    return type(value) is kind or (kind is float and type(value) is int)


def _is_hidden(name: str, kind: Any, value: Any) -> bool:
    if name.startswith("_") or SECRET_NAME.search(name):
        return True
    if kind is not str:
        return isinstance(value, float) and not math.isfinite(value)  # JSON cannot hold it
    text = value or ""
    secret = redact(text) != text or conceal(text) != text
    return bool(secret or _CODE_OR_PLACE.search(name) or _is_import_path(text))


def _is_import_path(text: str) -> bool:
    found = re.fullmatch(r"([A-Za-z_]\w*)([.:]\w+)+", text)
    return bool(found and (found[1] in sys.modules or find_spec(found[1])))


def _descriptions(kind: type) -> dict[str, str]:
    """Each parameter's description, from numpydoc, Google or Sphinx docstrings."""
    owners = [o for base in users_classes(kind) for o in (vars(base).get("__init__"), base) if o]
    return {
        entry.name: " ".join(entry.description.split())
        for owner in reversed(owners)
        for parse in (griffe.parse_sphinx, griffe.parse_google, griffe.parse_numpy)
        # Google's style is only recognised after a first line.
        for section in parse(griffe.Docstring(f".\n\n{_doc(owner)}"), warnings=False)
        if isinstance(section, _LISTS_OF_NAMES)
        for entry in section.value
    }


def _doc(owner: Any) -> str:
    text: str = owner.__doc__ or ""
    return text if text.startswith("Args:") else inspect.cleandoc(text)  # which would flatten it
