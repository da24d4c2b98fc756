"""Which builders are listed together, and so may share a target.

Nothing is worked out here. The loader passes on the builders of a file, and a pipeline or a
dataflow passes on its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType
from typing import Any, Protocol, TypeGuard


class Listing:
    """The lists that one builder is in. A copy of the builder shares it, and a pickle drops it."""

    def __init__(self) -> None:
        self.lists: list[list[Listable]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()

    def others(self) -> list[Listable]:
        """Return the other builders in those lists, once each, with the latest list's first."""
        listed = {id(builder): builder for each in reversed(self.lists) for builder in each}
        return [builder for builder in listed.values() if builder.build_listing is not self]


class Listable(Protocol):
    """An incremental builder, which is the only kind that needs to know where it is listed."""

    name: str
    build_listing: Listing | None


def _is_listable(builder: object) -> TypeGuard[Listable]:
    return hasattr(type(builder), "build_listing")


def add_to_list(builder: object, listed: list[Listable]) -> None:
    """List a builder with those in `listed`. A hand-written builder is left out."""
    if not _is_listable(builder):
        return
    if builder.build_listing is None:
        builder.build_listing = Listing()
    builder.build_listing.lists.append(listed)
    listed.append(builder)


def list_together(builders: Iterable[object]) -> None:
    """Record that these builders are those of one file or list."""
    listed: list[Listable] = []
    for builder in builders:
        add_to_list(builder, listed)
