"""The user's functions that some of a builder's methods and attributes can lead to.

This is the fingerprint's walk with another starting point. So it follows helpers through modules,
classes, objects, closures and imports, exactly as a fingerprint does.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType

from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.walk import Walk


def functions_behind(
    builder: object, values: Iterable[object], max_objects: int
) -> list[FunctionType]:
    """Return the user's functions in these values, and all that their code uses, at any depth.

    At most `max_objects` objects of each value are read. The builder's own methods are left out
    unless they are among the values, so that naming its class does not bring in all of them.
    """
    walk = _PartialWalk(builder, frozenset(), {}, max_objects)
    walk.visit_from(list(values))
    return walk.functions


class _PartialWalk(Walk):
    """A walk that starts at some values, and does not enter the builder's classes."""

    def visit_from(self, values: list[object]) -> None:
        """Visit all the code that these values lead to."""
        for value in values:
            self.count("", Slot(None, "", value))
        self._visit_everything_found()

    def _visit_builder_class(self, kind: type) -> None:
        if kind not in type(self.builder).__mro__:
            super()._visit_builder_class(kind)
