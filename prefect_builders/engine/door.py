"""The engine's entry point for a user's builder: `define` turns it into a `Definition`.

A user's object may have any attributes, of any type. They are checked and read here, so that the
rest of the engine can work with one frozen, typed value.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import cast

from prefect_builders import withholding
from prefect_builders.engine import validation
from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.checks import checks_of
from prefect_builders.engine.handwritten import attribute_use, method_calls
from prefect_builders.engine.protocol import is_map_reduce, is_template, name_of
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.lookups.lookup import lookups_of
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores import as_store

STANDARD_METHODS = (
    "connect",
    "ensure_indexes",
    "prechunk",
    "get_items",
    "process_item",
    "unary_function",
    "update_targets",
    "finalize",
)


def define(builder: object) -> Definition:
    """Check a builder for mistakes, and describe it. A `Definition` is returned as it is.

    No store is opened. Raises `ConfigurationError` for a mistake.
    """
    if isinstance(builder, Definition):
        return builder
    validation.check_object(builder)
    definition = describe(builder)
    validation.check_definition(definition)
    return definition


def describe(builder: object) -> Definition:
    """Describe a builder that has been checked already, such as a worker's copy of it."""
    withholding.note_builder(builder)
    common = _common_facts(cast(UserBuilder, builder))
    # Our templates and map-reduces add the facts of their own kind.
    refine: Callable[[Definition], Definition] | None = getattr(builder, "build_definition", None)
    return refine(common) if refine else common


def is_incremental(builder: object) -> bool:
    """Say whether a builder leaves the choice of its items to the planner.

    A template does not if its own `get_items` changes its query or its projection, or never calls
    `super().get_items()`. Such a template is run as a hand-written builder.
    """
    if is_map_reduce(builder):
        return True
    if not is_template(builder):
        return False
    if attribute_use.changed(builder, "get_items") & {"query", "projection"}:
        return False
    return method_calls.reaches_inherited(builder, "get_items")


def _asks_for_releases(builder: object) -> bool:
    """Say whether a builder has `staged=True`, or is a phase of a map-reduce that has."""
    whole = vars(builder).get("whole", builder)
    return hasattr(type(whole), "build_identities") and getattr(whole, "staged", False) is True


def _common_facts(builder: UserBuilder) -> Definition:
    """Return the part of a definition that every kind of builder has."""
    name = name_of(builder)
    adapter = adapt(builder)
    sources = tuple(map(as_store, builder.sources))
    overrides = [each for each in STANDARD_METHODS if attribute_use.overrides(builder, each)]
    return Definition(
        builder=builder,
        name=name,
        logger=getattr(builder, "logger", None) or logging.getLogger(name),
        sources=sources,
        targets=tuple(map(as_store, builder.targets)),
        lookups=lookups_of(builder),
        chunk_size=builder.chunk_size,
        timeout=adapter.timeout,
        idempotent=adapter.idempotent,
        checks=checks_of(builder),
        indexes=getattr(builder, "build_indexes", ()),
        overrides=frozenset(overrides),
        declared_mode=getattr(builder, "build_mode", None),
        is_incremental=is_incremental(builder),
        staged=_asks_for_releases(builder),
        find_inputs=lambda: list(sources),
    )
