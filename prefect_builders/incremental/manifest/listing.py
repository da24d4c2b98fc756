"""Which builders were listed together, and so are known to be different builders.

A listing is the builders that were made with no run or plan in between: those of one file, one
list or one pipeline. A builder made after another has run may be that one with an edit.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Listing:
    def __init__(self, file: str = "") -> None:
        self.file = file
        self.builders: list[weakref.ref[Any]] = []


class Place:
    """A builder's place in its listing. A copy of the builder shares it, and a pickle drops it."""

    def __init__(self, builder: Any = None) -> None:
        self._listing = Listing() if builder is None else _open[0]
        self._number = len(self._listing.builders)
        self.has_run = False
        if builder is not None:
            self._listing.builders.append(weakref.ref(builder))

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, ()

    @property
    def file(self) -> str:
        """The name of the file that defines the builder, if it was loaded from one."""
        return self._listing.file

    @property
    def script(self) -> str:
        """Otherwise, the name of the script that is running, as in `python build.py`."""
        main = vars(sys.modules["__main__"])
        path = Path(main.get("__file__") or "")
        return path.name if path.suffix == ".py" and not (self.file or main.get("__spec__")) else ""

    def others(self) -> list[Any]:
        listed = (ref() for at, ref in enumerate(self._listing.builders) if at != self._number)
        return [builder for builder in listed if hasattr(builder, "targets")]


_open = [Listing()]


def close_listing() -> None:
    """Builders made from now on are not listed with those made before."""
    _open[0] = Listing()


@contextmanager
def listing_of(file: str) -> Iterator[None]:
    """The builders made in this block are all that a file defines."""
    _open[0] = Listing(file)
    try:
        yield
    finally:
        close_listing()
