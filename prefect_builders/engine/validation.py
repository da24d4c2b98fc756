"""Mistakes in a builder that can be seen before it runs."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.encrypted_fields import check_side_stores
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.modes import declared_mode
from prefect_builders.engine.options import check_number
from prefect_builders.engine.protocol import (
    METHODS,
    is_builder,
    is_staged,
    is_template,
    name_of,
    stores_of,
)
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import is_store


def check(builder: Any) -> None:
    if isinstance(builder, type):
        name = builder.__name__
        raise ConfigurationError(f"{name} is a class. Give an instance: {name}(source, target).")
    if not is_builder(builder):
        raise ConfigurationError(
            f"a {type(builder).__name__} is not a builder: it needs {', '.join(METHODS)}."
        )
    name = name_of(builder)
    if not all(hasattr(builder, attribute) for attribute in ("sources", "targets", "chunk_size")):
        raise ConfigurationError(f"{name}.__init__ must call super().__init__ with its stores.")
    for store in stores_of(builder):
        if not is_store(store):
            raise ConfigurationError(f"{name} was given a {type(store).__name__} for a store.")
    check_number(f"{name}.chunk_size", builder.chunk_size or 0, least=1)
    check_number(f"{name}.timeout", adapt(builder).timeout, least=0, whole=False)
    declared_mode(builder)
    if is_template(builder):
        _check_calls(builder)
    plain = METHODS if is_template(builder) else (*attribute_use.WORKING, "function", "connect")
    for method in plain:
        if inspect.iscoroutinefunction(getattr(builder, method, None)):
            raise ConfigurationError(
                f"{name}.{method} is async. Make it a plain method, or derive from a template, "
                "whose function may be async."
            )
    if not isinstance(archive := getattr(builder, "archive", False), bool) and (
        is_template(builder) or is_staged(builder)
    ):
        raise ConfigurationError(
            f"{name}.archive must be True or False, not a {type(archive).__name__}. "
            "If the attribute is your own, rename it."
        )
    _check_spelling(builder)
    check_side_stores(builder)


def _check_calls(builder: Any) -> None:
    function = builder.build_function()
    function.check()
    if not (function.batch_size or function.cache_on):
        return
    name, option = name_of(builder), "batch_function" if function.batch_size else "cache_on"
    if attribute_use.overrides(builder, "process_item"):
        raise ConfigurationError(
            f"{name} has its own process_item, which {option} would bypass. Move that code into "
            "the function."
        )
    if function.batch_size and attribute_use.overrides(builder, "unary_function"):
        raise ConfigurationError(f"{name} has both unary_function and batch_function. Keep one.")
    read = [f"{path}." for path in builder.projection or ()]
    read += [f"{builder.source.key}.", f"{builder.source.last_updated_field}."]
    for field in function.cache_on or ():
        overlaps = (f"{field}.".startswith(path) or path.startswith(f"{field}.") for path in read)
        if builder.projection and not any(overlaps):
            raise ConfigurationError(f"{name}: add {field!r} to projection, as it is in cache_on.")


def _check_spelling(builder: Any) -> None:
    """The inherited `process_item` copies its item, so a misspelt one must not go unnoticed."""
    if attribute_use.overrides(builder, "process_item"):
        return
    unused = (
        set(dir(builder))
        - attribute_use.mentioned(builder, *attribute_use.WORKING)
        - {"process_item"}
    )
    for near in difflib.get_close_matches("process_item", unused, n=1, cutoff=0.9):
        raise ConfigurationError(
            f"{name_of(builder)} defines {near}, which is never called. Rename it to process_item."
        )
