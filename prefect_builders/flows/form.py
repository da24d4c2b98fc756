"""A flow's parameters, which the Prefect UI shows as a form."""

from __future__ import annotations

import ast
import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import Field

from prefect_builders.builders import Options
from prefect_builders.builders.checks import stores_of
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.options import MAX_CHUNKS, MAX_WORKERS
from prefect_builders.engine.queries import read_query
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.parameters import (
    declared,
    is_operational,
    parameters,
    with_parameters,
)
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.maggma.adapter import as_store, is_store
from prefect_builders.stores.secrets import SECRET_NAME, conceal, redact

_SIMPLE = (bool, int, float, str)
_RESERVED = {"return_state", "wait_for"}
# Text under these names says what to run or where to connect, which a run may not choose.
_CODE_OR_PLACE = re.compile(
    r"(^|_)(module|class|cls|function|func|callable|entrypoint|script|command"
    r"|uri|url|host|path|file|filename|database|collection)(_name)?$",
    re.IGNORECASE,
)


def _field(kind: Any, title: str, description: str, **bounds: Any) -> Any:
    return Annotated[kind, Field(title=title, description=description, **bounds)]


RUN_FIELDS = {
    "full": _field(bool, "Full rebuild", "Rebuild documents that are not stale too."),
    "retry_failed": _field(bool, "Retry failed", "Redo what failed in earlier runs."),
    "query": _field(
        dict[str, Any] | None, "Query", "Build only from source documents that match this query."
    ),
    "limit": _field(int | None, "Limit", "Build at most this many items, as a trial.", ge=1),
    "chunks": _field(
        int | None, "Chunks", "The number of chunks. Empty follows the work.", ge=1, le=MAX_CHUNKS
    ),
    "workers": _field(
        int | None, "Workers", "Worker processes. Empty uses every core.", ge=1, le=MAX_WORKERS
    ),
}


class Form:
    """The run's options, and a builder's own parameters that are numbers, text or flags."""

    def __init__(self, defaults: Options, builder: Any = None) -> None:
        self._defaults, self._builder = defaults, builder
        self._own = _simple_parameters(builder) if builder is not None else {}

    def attach_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function of `**answers` the form's fields as its signature."""
        fields = {name: (kind, getattr(self._defaults, name)) for name, kind in RUN_FIELDS.items()}
        signature = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=kind)
            for name, (kind, value) in (fields | self._own).items()
        ]
        function.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in signature}
        return function

    def options(self, answers: Mapping[str, Any]) -> Options:
        chosen = {name: answers[name] for name in RUN_FIELDS if name in answers}
        return replace(self._defaults, **chosen | {"query": read_query(answers.get("query"))})

    def builder(self, answers: Mapping[str, Any]) -> Any:
        changes = {
            n: answers[n] for n, (_, shown) in self._own.items() if answers.get(n, shown) != shown
        }
        if not changes:
            return self._builder
        stores = _stores(self._builder)
        before, keys = list(map(_place, stores)), [store.key for store in stores]
        builder = with_parameters(self._builder, changes)
        if list(map(_place, _stores(builder))) != before:
            for store, key in zip(stores, keys, strict=True):
                store.key = key  # many constructors assign to it
            raise ConfigurationError(
                f"{', '.join(changes)} would change a store, which a run may not."
            )
        return builder


def _stores(builder: Any) -> list[Any]:
    """Its sources and targets, and the stores that it only looks into."""
    return [*stores_of(builder), *filter(is_store, vars(builder).values())]


def _place(given: Any) -> tuple[str, str, str]:
    store = as_store(given)
    # A constructor may make its own store in memory, which has a new identity each time.
    where = store.name if type(store) is MemoryStore else store.identity
    return where, store.key, store.last_updated_field


def _simple_parameters(builder: Any) -> dict[str, tuple[Any, Any]]:
    """The type and present value of each parameter that is safe to show and to change."""
    if not attribute_use.overrides(builder, "__init__"):
        return {}
    for store in _stores(builder):
        as_store(store)  # which notes the password of a maggma store, so that no field shows it
    values, fields = parameters(builder), {}
    for name, parameter in declared(builder).items():
        value = values.get(name)
        if (kind := _kind(parameter.annotation, value)) and not _is_hidden(name, kind, value):
            description = _described(builder, name) or f"The builder's {name}."
            finite = {"allow_inf_nan": False} if kind in (float, float | None) else {}
            fields[name] = _field(kind, name, description, **finite), value
    return fields


def _is_hidden(name: str, kind: Any, value: Any) -> bool:
    if is_operational(name) or name in RUN_FIELDS or name in _RESERVED or name[0] == "_":
        return True
    if kind not in (str, str | None):
        return isinstance(value, float) and not math.isfinite(value)  # JSON cannot hold it
    text = value or ""
    secret = SECRET_NAME.search(name) or redact(text) != text or conceal(text) != text
    return bool(secret or _CODE_OR_PLACE.search(name) or _is_import_path(text))


def _is_import_path(text: str) -> bool:
    found = re.fullmatch(r"([A-Za-z_]\w*)([.:]\w+)+", text)
    return bool(found and (found[1] in sys.modules or find_spec(found[1])))


def _kind(annotation: Any, value: Any) -> Any:
    """The annotation if it is simple and fits the value, or else the value's own simple type."""
    text = inspect.formatannotation(annotation) if not isinstance(annotation, str) else annotation
    if found := re.fullmatch(r"(?:typing\.)?Literal\[(.+)\]", text):
        with suppress(ValueError, SyntaxError):
            choices = ast.literal_eval(f"({found[1]},)")
            if value in choices and all(type(choice) in _SIMPLE for choice in choices):
                return Literal[choices]
    for kind in _SIMPLE:
        name = kind.__name__
        fits = type(value) is kind or (kind is float and type(value) is int)
        if text in (f"{name} | None", f"Optional[{name}]") and (fits or value is None):
            return kind | None
        if text == name and fits:
            return kind
    unannotated = annotation is inspect.Parameter.empty
    return type(value) if unannotated and type(value) in _SIMPLE else None


def _described(builder: Any, name: str) -> str:
    """A parameter's description, from a numpydoc or a Google docstring."""
    kind = type(builder)
    lines = [line.strip() for line in f"{kind.__init__.__doc__}\n{kind.__doc__}".splitlines()]
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if line == name or line.startswith(f"{name} :"):
            return following
        if line.startswith((f"{name}:", f"{name} (")):
            return line.partition(":")[2].strip()
    return ""
