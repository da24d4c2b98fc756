"""What runs in this process have done to values, such as filling a cache."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import CellType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.values import Reading

MISSING: Any = object()
FINALIZE = "a finalize method"
"""It is among the authors of a change that came after the items, and so filled no cache."""


class Slot(NamedTuple):
    """A variable or an attribute.

    Its holder is a module's dict, the environment, a cell, an object, or None.
    """

    holder: Any
    name: str
    value: Any
    fetch: Callable[[], Any] | None = None
    """Gives the present value, if the holder does not keep it under the name."""

    def now(self) -> Slot:
        if self.fetch:
            return self._replace(value=self.fetch())
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # the cell is still empty
                return self._replace(value=self.holder.cell_contents)
            return self
        if self.holder is os.environ:
            return self._replace(value=os.environ.get(self.name, MISSING))
        names = getattr(self.holder, "__dict__", self.holder) or {}
        return self._replace(value=names.get(self.name, self.value))


@dataclass
class _Note:
    subject: Any  # it is held, so that no other object can take its id
    after: Any
    before: Reading
    authors: frozenset[str] = frozenset()
    """The names of the builders whose runs made the change."""


_notes: dict[tuple[int, str], _Note] = {}
_first_seen: dict[Any, str] = {}


def _note_on(slot: Slot, reading: Reading) -> _Note | None:
    notes = map(_notes.get, ((id(slot.holder), slot.name), (id(slot.value), "")))
    return next((note for note in notes if note and note.after == _state(reading)), None)


def discounted(slot: Slot, reading: Reading) -> Reading:
    """The reading from before the runs, if the value is still as the last one left it."""
    return note.before if (note := _note_on(slot, reading)) else reading


def authors_of(slot: Slot, reading: Reading) -> frozenset[str]:
    return note.authors if (note := _note_on(slot, reading)) else frozenset()


def note_change(
    old: Slot, new: Slot, before: Reading, after: Reading, authors: frozenset[str]
) -> None:
    """A value that was altered in place is noted itself, because other builders may share it."""
    place = (id(new.holder), new.name)
    subject, key = new.holder, place
    if new.value is old.value and place not in _notes:
        subject, key = new.value, (id(new.value), "")
    if _state(before) == _state(after):
        _notes.pop(key, None)
        return
    _keep(key, _Note(subject, _state(after), replace(before, stores=()), authors))


def copy_notes(original: Any, twin: Any) -> None:
    """A shallow copy has the attributes that runs gave to its original."""
    for (holder, name), note in list(_notes.items()):
        if holder == id(original):
            _keep((id(twin), name), replace(note, subject=twin))


def _keep(key: tuple[int, str], note: _Note) -> None:
    with suppress(TypeError):  # lists, dicts and cells have no weak references
        note.subject = weakref.ref(note.subject, lambda _: _notes.pop(key, None))
    _notes[key] = note


def with_history(key: Any, digest: str) -> str:
    """The digest of something on disk that the process may have loaded long ago.

    Once that has changed, results may come from the old or the new. They then get a digest of
    both, which rebuilds them now and again in the next process.
    """
    first = _first_seen.setdefault(key, digest)
    return digest if digest == first else hashed([first, digest])


def forget_unused() -> None:
    """Let go of the lists, dicts and cells that nothing but a note holds."""
    unused = _Note([], None, Reading(""))
    for key, note in list(_notes.items()):
        weak = isinstance(note.subject, weakref.ref)
        if not weak and sys.getrefcount(note.subject) <= sys.getrefcount(unused.subject):
            _notes.pop(key, None)


def _state(reading: Reading) -> Any:
    return reading.digest, list(map(id, reading.code))
