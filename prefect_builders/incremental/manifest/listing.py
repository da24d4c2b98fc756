"""Which builders were listed together, and so are known to be different builders.

A listing is the builders that were made with no run or plan in between: those of one file, one
list or one pipeline. A builder made after another has run may be that one with an edit.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect_builders.incremental.manifest.program import Program, running_file, running_program


class Listing:
    def __init__(self) -> None:
        self.file: Program | None = None
        self.builders: list[weakref.ref[Any]] = []


class Place:
    """A builder's place in its listing. A copy of the builder shares it, and a pickle drops it."""

    def __init__(self, builder: Any = None) -> None:
        self._listing = Listing() if builder is None else _open[0]
        self._number = len(self._listing.builders)
        self._made_by = Program() if builder is None else running_program()
        self.file = "" if builder is None else running_file()
        self.has_run = False
        if builder is not None:
            self._listing.builders.append(weakref.ref(builder))

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, ()

    @property
    def program(self) -> Program:
        return self._listing.file or self._made_by

    def others(self) -> list[Any]:
        listed = (ref() for at, ref in enumerate(self._listing.builders) if at != self._number)
        return [builder for builder in listed if hasattr(builder, "targets")]


_open = [Listing()]


def close_listing() -> None:
    """Builders made from now on are not listed with those made before."""
    _open[0] = Listing()


@contextmanager
def separate_listing() -> Iterator[Listing]:
    """The builders made in this block are listed with each other alone."""
    close_listing()
    try:
        yield _open[0]
    finally:
        close_listing()
