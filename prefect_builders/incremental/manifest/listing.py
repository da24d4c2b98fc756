"""Which builders are listed together, and so may share a target.

Nothing is worked out here. The loader passes on the builders of a file, and a pipeline or a
dataflow passes on its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType
from typing import Any


class Listing:
    """The lists that one builder is in. A copy of the builder shares it, and a pickle drops it."""

    def __init__(self) -> None:
        self.lists: list[list[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()

    def others(self) -> list[Any]:
        """Return the other builders in those lists, once each, with the latest list's first."""
        listed = {id(builder): builder for each in reversed(self.lists) for builder in each}
        return [builder for builder in listed.values() if builder.build_listing is not self]


def add_to_list(builder: Any, listed: list[Any]) -> None:
    """List a builder with those in `listed`. Only an incremental builder has a use for that."""
    if not hasattr(type(builder), "build_listing"):
        return
    if builder.build_listing is None:
        builder.build_listing = Listing()
    builder.build_listing.lists.append(listed)
    listed.append(builder)


def list_together(builders: Iterable[Any]) -> None:
    """Record that these builders are those of one file or list."""
    listed: list[Any] = []
    for builder in builders:
        add_to_list(builder, listed)
