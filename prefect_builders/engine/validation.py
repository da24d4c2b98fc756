"""The mistakes in a builder that can be seen before it runs.

`door.define` calls `check_object` on the user's object, and `check_definition` on its description.
No store is opened.
"""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Sequence

from prefect_builders.engine.definition import MapReduceDefinition, TemplateDefinition
from prefect_builders.engine.encrypted_fields import check_side_stores
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.modes import declared_mode
from prefect_builders.engine.options import check_number
from prefect_builders.engine.protocol import METHODS, is_builder, name_of, stores_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.stores import is_store

_SET_BY_CONSTRUCTOR = ("sources", "targets", "chunk_size")


def check_object(builder: object) -> None:
    """Refuse an object that cannot be described as a builder."""
    if isinstance(builder, type):
        name = builder.__name__
        raise ConfigurationError(f"{name} is a class. Give an instance: {name}(source, target).")
    if not is_builder(builder):
        raise ConfigurationError(
            f"a {type(builder).__name__} is not a builder: it needs {', '.join(METHODS)}."
        )
    name = name_of(builder)
    if not all(hasattr(builder, attribute) for attribute in _SET_BY_CONSTRUCTOR):
        raise ConfigurationError(f"{name}.__init__ must call super().__init__ with its stores.")
    for store in stores_of(builder):
        if not is_store(store):
            raise ConfigurationError(f"{name} was given a {type(store).__name__} for a store.")


def check_definition(definition: Definition) -> None:
    """Refuse settings that are out of range or contradict each other."""
    check_number(f"{definition.name}.chunk_size", definition.chunk_size or 0, least=1)
    check_number(f"{definition.name}.timeout", definition.timeout, least=0, whole=False)
    declared_mode(definition)
    if isinstance(definition, TemplateDefinition):
        _check_calls(definition)
    if isinstance(definition, TemplateDefinition | MapReduceDefinition):
        _check_archive(definition.name, definition.archive)
    _check_plain_methods(definition)
    _check_spelling(definition)
    check_side_stores(definition)


def _check_archive(name: str, archive: object) -> None:
    if not isinstance(archive, bool):
        raise ConfigurationError(
            f"{name}.archive must be True or False, not a {type(archive).__name__}. "
            "If the attribute is your own, rename it."
        )


def _check_plain_methods(definition: Definition) -> None:
    """Refuse async methods that nothing would await. Only a template has an event loop."""
    methods: Sequence[str] = METHODS
    if not isinstance(definition, TemplateDefinition):
        methods = (*attribute_use.WORKING, "function", "connect")
    for method in methods:
        if inspect.iscoroutinefunction(getattr(definition.builder, method, None)):
            raise ConfigurationError(
                f"{definition.name}.{method} is async. Make it a plain method, or derive from a "
                "template, whose function may be async."
            )


def _check_calls(template: TemplateDefinition) -> None:
    """Refuse settings for batches and the cache that the template's own methods would defeat."""
    function = template.function
    function.check()
    if not (function.batch_size or function.cache_on):
        return
    if "process_item" in template.overrides:
        option = "batch_function" if function.batch_size else "cache_on"
        raise ConfigurationError(
            f"{template.name} has its own process_item, which {option} would bypass. Move that "
            "code into the function."
        )
    if function.batch_size and "unary_function" in template.overrides:
        raise ConfigurationError(
            f"{template.name} has both unary_function and batch_function. Keep one."
        )
    if template.projection:
        _check_cached_fields_are_read(template)


def _check_cached_fields_are_read(template: TemplateDefinition) -> None:
    source = template.sources[0]
    read = [*template.projection, source.key, source.last_updated_field]
    for field in template.function.cache_on or ():
        if not any(_paths_overlap(field, path) for path in read):
            raise ConfigurationError(
                f"{template.name}: add {field!r} to projection, as it is in cache_on."
            )


def _paths_overlap(first: str, second: str) -> bool:
    """Say whether two dotted paths are equal, or one leads into the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _check_spelling(definition: Definition) -> None:
    """Refuse a method that is never called and whose name is close to `process_item`.

    The inherited `process_item` copies its item, so a misspelt one must not go unnoticed.
    """
    if "process_item" in definition.overrides:
        return
    called = attribute_use.mentioned(definition.builder, *attribute_use.WORKING)
    uncalled = set(dir(definition.builder)) - called - {"process_item"}
    near = difflib.get_close_matches("process_item", uncalled, n=1, cutoff=0.9)
    if near:
        raise ConfigurationError(
            f"{definition.name} defines {near[0]}, which is never called. "
            "Rename it to process_item."
        )
