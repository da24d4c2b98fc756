"""The user's code and values that some of a builder's methods and attributes can lead to.

This is the fingerprint's walk with another starting point. So it follows helpers through modules,
classes, objects, closures and imports, as a fingerprint does.
"""

from __future__ import annotations

from collections.abc import Iterable

from prefect_builders.incremental.fingerprint import classes
from prefect_builders.incremental.fingerprint.attributes import unmangled
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.walk import Walk


class PartialWalk(Walk):
    """A walk that starts at some slots, and reads at most `max_objects` objects of each value.

    It takes from a class only the members that the visited code names, and special ones such as
    `__call__`. It takes nothing from the builder's own classes.
    """

    def __init__(self, builder: object, starts: Iterable[Slot], max_objects: int) -> None:
        super().__init__(builder, frozenset(), {}, max_objects)
        self._helper_classes: list[type] = []
        for slot in starts:
            self.count("", slot)
        self._visit_everything_found()

    def _visit_class(self, kind: type) -> None:
        if kind not in type(self.builder).__mro__:
            self._helper_classes.append(kind)
            self.count("", Slot(None, "", kind.__bases__))

    def _count_what_code_implies(self) -> None:
        for kind in self._helper_classes:
            for name, member in classes.members(kind):
                is_used = name.endswith("__") or unmangled(kind, name) in self.usage.words
                if is_used and self.is_first_visit(kind, name):
                    self.count("", Slot(kind, name, member))
