"""The record of what counts in a builder: each value's digest, and the code that it leads to."""

from __future__ import annotations

from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.attributes import Use
from prefect_builders.incremental.fingerprint.changes import (
    MISSING,
    Slot,
    discounted,
)
from prefect_builders.incremental.fingerprint.homes import homes_of, top_functions
from prefect_builders.incremental.fingerprint.origins import (
    Distribution,
    Origins,
    folders_of,
    place_of,
)
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import (
    is_builder_class,
    is_connection,
)
from prefect_builders.incremental.fingerprint.values import ABSENT, Reader, Reading
from prefect_builders.stores import is_store


class Step(NamedTuple):
    """One thing that counts."""

    label: str
    """Its name for people, which is not digested. Empty if it only leads on to code."""
    digest: str
    links: tuple[Any, ...] = ()
    """Its name where that matters, and the numbers of the code that it leads to."""
    is_code: bool = True
    """Whether `version` stands in for it."""


class StepRecorder:
    """Reads each value once, and numbers the code that it finds. `Walk` says which values."""

    max_objects: int | None = None
    """The most in one value, if that is to be less than a fingerprint allows."""

    def __init__(self, builder: Any, untracked: frozenset[str]) -> None:
        self.builder, self._untracked = builder, untracked
        self.has_version = getattr(builder, "version", None) is not None
        self.left_out: Mapping[type, Set[str]] = {}
        """The fields of each settings class that do not count."""
        self.libraries: set[Distribution] = set()
        """Those that the code names."""
        self.name = str(getattr(builder, "name", None) or type(builder).__name__)
        self.steps: list[Step] = []
        self.readings: dict[tuple[int, str], tuple[Slot, Reading, Reading]] = {}
        """Each slot with what it holds, and what it held before any run changed it."""
        self.stores: dict[tuple[str, int], Any] = {}
        self.names: set[str] = set()
        """What `untracked` may name."""
        self.nodes: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._use = Use()
        self._tops, homes = top_functions(builder), homes_of(builder)
        self.origins = Origins(homes, untracked)
        self._folders = folders_of(next(filter(self.origins.is_users, homes), homes[0]))

    def _number(self, node: Any) -> int:
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[id(node)]

    def read(self, slot: Slot) -> Reading:
        if slot.value is MISSING:
            return ABSENT
        own = folders_of(place_of(slot.holder)) if isinstance(slot.holder, dict | type) else {}
        reader = Reader(self.origins, own or self._folders, self._untracked, self.left_out)
        reader.knows_sqlalchemy = not self.has_version
        reading = reader.read(slot.value, self.max_objects)
        self.names |= reader.attributes
        return reading

    def _add(
        self, label: str, slot: Slot, key: str = "", is_code: bool = True, sets_up: bool = False
    ) -> Reading:
        """Count a value. `key` is its name, if code finds it by that and not by a number."""
        names = {slot.name, slot.name.lstrip("_"), label.partition(" ")[2]} - {""}
        self.names |= names
        if names & self._untracked:
            return ABSENT
        place = (id(slot.value if slot.holder is None else slot.holder), slot.name)
        if place not in self.readings:
            present = self.read(slot)
            self.readings[place] = slot, present, discounted(slot, present)
        _, present, reading = self.readings[place]
        self.libraries |= reading.libraries
        own = [*getattr(self.builder, "sources", ()), *getattr(self.builder, "targets", ())]
        for store in present.stores:
            if not (sets_up and any(store is each for each in own)):
                self.stores[slot.name, id(store)] = store
        if key and (reading.digest == ABSENT.digest or is_connection(slot.value)):
            return reading
        self._use.handed_on |= is_code and slot.value is self.builder
        leads_on = isinstance(slot.value, ModuleType) or is_store(slot.value)
        leads_on |= is_code and bool(reading.code) and isinstance(slot.value, FunctionType | type)
        digest = hashed([reading.digest, list(map(self._name, reading.code))])
        digest = digest if reading.code else reading.digest
        links = (key, *map(self._number, reading.code))
        self.steps.append(Step("" if leads_on else label, digest, links, is_code))
        return reading

    def _name(self, node: Any) -> str:
        """A name can get into results, as in `{f.__name__: f(x)}`. The builder's own is free."""
        free = is_builder_class(node) or any(node is top for top in self._tops)
        return node.__name__ if isinstance(node, FunctionType | type) and not free else ""
