"""The changes that runs in this process were observed to make to values, such as filling a cache.

Such a change is no edit of a builder. For as long as a value is as a run left it, the fingerprint
counts the value as it was before the run.

For example, a global `CACHE = {}` that a run has filled still counts as `{}`. Otherwise a second
run in the same process would rebuild everything. `parts.discounting_changes` notes the changes.
"""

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
from prefect_builders.incremental.fingerprint.values import ValueSnapshot

SlotKey = tuple[int, str]
"""The `id` of a slot's holder, and the slot's name."""

MISSING: Any = object()
"""The value of a variable or an attribute that does not exist."""
FINALIZE = "a finalize method"
"""Added to the authors of a change that `finalize` made. Such a change is a result, not a cache."""


class Slot(NamedTuple):
    """A variable or an attribute, with the value that it had when it was looked at.

    The holder is a module's dict, `os.environ`, a closure's cell or any object. It is None for a
    value that is kept under no name, such as a parameter's default.
    """

    holder: Any
    name: str
    value: Any
    fetch: Callable[[], Any] | None = None
    """Gives the present value, if the holder does not keep it under the name."""

    @property
    def key(self) -> SlotKey:
        return id(self.holder), self.name

    def now(self) -> Slot:
        """Return the same slot with its present value."""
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
class _Effect:
    """What runs have done to one slot or one object. `after` is the `_contents` they left."""

    subject: Any  # it is held, so that no other object can take its id
    after: Any
    before: ValueSnapshot
    authors: frozenset[str] = frozenset()
    """The names of the builders whose runs made the change."""


_effects: dict[SlotKey, _Effect] = {}
_first_seen: dict[Any, str] = {}


def _key_of_value(value: object) -> SlotKey:
    """Return the key for an effect on the object itself, whatever slots hold the object."""
    return id(value), ""


def _effect_on(slot: Slot, present: ValueSnapshot) -> _Effect | None:
    """Return what runs did to the slot, unless something else has changed the slot since."""
    for key in (slot.key, _key_of_value(slot.value)):
        effect = _effects.get(key)
        if effect and effect.after == _contents(present):
            return effect
    return None


def discounted(slot: Slot, present: ValueSnapshot) -> ValueSnapshot:
    """Return the snapshot from before the runs, if the value is as the last run left it."""
    effect = _effect_on(slot, present)
    return effect.before if effect else present


def authors_of(slot: Slot, present: ValueSnapshot) -> frozenset[str]:
    """Return the names of the builders whose runs have made the value what it is."""
    effect = _effect_on(slot, present)
    return effect.authors if effect else frozenset()


def note_change(
    old: Slot, new: Slot, before: ValueSnapshot, after: ValueSnapshot, authors: frozenset[str]
) -> None:
    """Remember what a run did to a slot. If the slot is as it was at first, forget it."""
    if new.value is old.value and new.key not in _effects:
        # The object was altered in place, and other builders may have it under other names.
        subject = new.value
        key = _key_of_value(new.value)
    else:
        subject = new.holder
        key = new.key
    if _contents(before) == _contents(after):
        _effects.pop(key, None)
    else:
        _keep(key, _Effect(subject, _contents(after), replace(before, stores=()), authors))


def copy_effects(original: Any, copy: Any) -> None:
    """Record for a copy the changes that runs have made to its original.

    A shallow copy has the attributes that runs gave to its original.
    """
    for (holder, name), effect in list(_effects.items()):
        if holder == id(original):
            _keep((id(copy), name), replace(effect, subject=copy))


def _keep(key: tuple[int, str], effect: _Effect) -> None:
    """Keep the effect for as long as its subject lives."""
    with suppress(TypeError):  # lists, dicts and cells have no weak references
        effect.subject = weakref.ref(effect.subject, lambda _: _effects.pop(key, None))
    _effects[key] = effect


def with_history(key: Any, digest: str) -> str:
    """Return the digest of something on disk that the process may have loaded long ago.

    Once that has changed, results may come from the old or the new. They then get a digest of
    both, which rebuilds them now and again in the next process.
    """
    first = _first_seen.setdefault(key, digest)
    return digest if digest == first else hashed([first, digest])


def forget_unused() -> None:
    """Let go of the lists, dicts and cells that nothing but an effect holds."""
    # Python versions count references differently, so compare with a list that is surely unused.
    unused = _Effect([], None, ValueSnapshot(""))
    for key, effect in list(_effects.items()):
        weak = isinstance(effect.subject, weakref.ref)
        if not weak and sys.getrefcount(effect.subject) <= sys.getrefcount(unused.subject):
            _effects.pop(key, None)


def _contents(present: ValueSnapshot) -> Any:
    """Return something that is equal for two snapshots only if the value has not changed."""
    return present.digest, list(map(id, present.code))
