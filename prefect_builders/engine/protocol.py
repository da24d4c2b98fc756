"""Recognising a builder, and reading its name, stores and items.

`builders/` imports the engine, so the engine cannot import the builder classes. It tells them apart
by the methods that they have.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeGuard

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import is_store

CHUNK_SIZE = 1000
METHODS = ("get_items", "process_item", "update_targets")


def is_builder(value: object) -> TypeGuard[UserBuilder]:
    """Say whether a value is an instance of our Builder, or of anything with its three methods."""
    return not isinstance(value, type) and all(hasattr(type(value), name) for name in METHODS)


def is_template(builder: object) -> bool:
    return hasattr(type(builder), "build_lineage")


def is_map_reduce(builder: object) -> bool:
    """Say whether a builder is a map-reduce, which is two templates in a row."""
    return hasattr(type(builder), "build_phases")


def name_of(builder: object) -> str:
    """Return the builder's `name` attribute if it is text, and otherwise its class's name."""
    name = getattr(builder, "name", None)
    return name if name and isinstance(name, str) else type(builder).__name__


def stores_of(builder: UserBuilder) -> list[Any]:
    return [*builder.sources, *builder.targets]


def items_of(builder: UserBuilder) -> Iterable[Any]:
    """Call `get_items`, and refuse what is not a collection of items."""
    items: Iterable[Any] | None = builder.get_items()
    if items is None or isinstance(items, str | bytes) or is_store(items):
        what = "None" if items is None else f"a {type(items).__name__}"
        raise ConfigurationError(
            f"{name_of(builder)}.get_items returned {what}. Return a list or a cursor, or yield."
        )
    return items
