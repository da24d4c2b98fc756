"""The kinds of `Definition` that the engine runs in its own way: templates and map-reduces.

A `Definition` is the frozen description of a user's builder. `door.define` makes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prefect_builders.calls.function import Function
from prefect_builders.engine.shapes.shape import Shape
from prefect_builders.incremental.definition import Definition, IncrementalDefinition


@dataclass(frozen=True, kw_only=True, eq=False)
class TemplateDefinition(IncrementalDefinition):
    """A builder that applies one function to each item.

    Attributes
    ----------
    function : Function
        The user's function, with the settings for calling it.
    shape : Shape
        Turns the function's results into documents.
    through_get_items : callable
        Passes items that the engine has read through the builder's own `get_items`.
    """

    function: Function
    shape: Shape
    through_get_items: Callable[[Iterator[Any]], Iterator[Any]]
    projection: tuple[str, ...]
    grouping_properties: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class MapReduceDefinition(Definition):
    """A builder that is made of two templates. The second reads what the first writes.

    Attributes
    ----------
    find_phases : callable
        Returns the map phase and the reduce phase. It is given `take_over`, because the store of
        pairs that joins them is found through the target's manifest.
    """

    retry_failed: bool
    archive: bool
    find_phases: Callable[[bool], tuple[TemplateDefinition, TemplateDefinition]]


def require_template(definition: Definition) -> TemplateDefinition:
    """Return one stage of an incremental builder, which is always a template, as that type."""
    assert isinstance(definition, TemplateDefinition)
    return definition
