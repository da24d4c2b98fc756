"""The list of what counts in a builder: each value's digest, and the code that it leads to.

`EntryRecorder` is the base class of `Walk`. It keeps the list, and `Walk` decides what to add.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.attributes import NameUsage
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot, SlotKey, discounted
from prefect_builders.incremental.fingerprint.homes import homes_of, top_functions
from prefect_builders.incremental.fingerprint.origins import (
    Distribution,
    Origins,
    folders_of,
    location_of,
)
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import is_builder_class, is_connection
from prefect_builders.incremental.fingerprint.values import ABSENT, ValueReader, ValueSnapshot
from prefect_builders.stores import is_store


class FingerprintEntry(NamedTuple):
    """One thing that counts in a fingerprint, such as a function's code or a variable's value.

    Attributes
    ----------
    label : str
        A name for people, which is not digested. It is empty if the entry only leads on to code.
    links : tuple
        The name by which code finds the value, or "", and then the number of each function,
        class and module in the value.
    is_code : bool
        Whether a builder's `version` stands in for the entry.
    """

    label: str
    digest: str
    links: tuple[str | int, ...] = ()
    is_code: bool = True


class CountedValue(NamedTuple):
    """A variable or an attribute that counts.

    Attributes
    ----------
    present : ValueSnapshot
        What the slot holds now.
    original : ValueSnapshot
        What the slot held before any run in this process changed it. The fingerprint uses this.
    """

    slot: Slot
    present: ValueSnapshot
    original: ValueSnapshot

    @property
    def was_changed_by_a_run(self) -> bool:
        return self.present.digest != self.original.digest


class EntryRecorder:
    """Reads each value once, and numbers the code that it finds. `Walk` chooses the values.

    Parameters
    ----------
    left_out : mapping
        The fields of each pydantic-settings class that do not count.
    max_objects : int, optional
        The most objects to read of one value, if that is to be less than a fingerprint allows.

    Attributes
    ----------
    nodes : list
        The user's functions, classes, modules and builders that were found. The number of each
        is its position.
    libraries : set
        The libraries that the code names.
    stores : dict
        The stores in the counted values, by the name of their slot and their `id`.
    names : set of str
        The names that `untracked` may contain.
    usage : NameUsage
        How the visited code uses names: which it reads, alters or passes on.
    handed_over : set
        The keys in `counted` of the values that count as another builder's run left them.
    documented : set of int
        The ids of the functions, classes and modules whose documentation counts.
    home : ModuleLocation, optional
        The user's module in which the builder is defined.
    """

    def __init__(
        self,
        builder: object,
        untracked: frozenset[str],
        left_out: Mapping[type, Set[str]],
        max_objects: int | None,
    ) -> None:
        self.builder = builder
        self.untracked = untracked
        self.left_out = left_out
        self.name = str(getattr(builder, "name", None) or type(builder).__name__)
        self.version: object = getattr(builder, "version", None)
        self.has_version = self.version is not None
        self.sources: list[object] = list(getattr(builder, "sources", ()))
        self.targets: list[object] = list(getattr(builder, "targets", ()))
        self.entries: list[FingerprintEntry] = []
        self.counted: dict[SlotKey, CountedValue] = {}
        self.nodes: list[Any] = []
        self.libraries: set[Distribution] = set()
        self.stores: dict[tuple[str, int], object] = {}
        self.names: set[str] = set()
        self.handed_over: set[SlotKey] = set()
        self.documented: set[int] = set()

        homes = homes_of(builder)
        self.origins = Origins(homes, untracked)
        self.home = next((home for home in homes if self.origins.is_users(home)), None)
        self._folders = folders_of(self.home or homes[0])
        self._max_objects = max_objects
        self._numbers: dict[int, int] = {}
        self._seen: set[SlotKey] = set()
        self.usage = NameUsage()
        self.top_functions = top_functions(builder)

    @property
    def slots(self) -> list[Slot]:
        """The variables and attributes that count."""
        return [value.slot for value in self.counted.values()]

    @property
    def functions(self) -> list[FunctionType]:
        """The user's functions that were found."""
        return [node for node in self.nodes if isinstance(node, FunctionType)]

    def read(self, slot: Slot) -> ValueSnapshot:
        """Take a snapshot of a value, without counting it."""
        if slot.value is MISSING:
            return ABSENT
        folders = self._folders
        if isinstance(slot.holder, dict | type):
            folders = folders_of(location_of(slot.holder)) or folders
        reader = ValueReader(
            self.origins,
            folders,
            self.untracked,
            self.left_out,
            knows_sqlalchemy=not self.has_version,
            max_objects=self._max_objects,
        )
        snapshot = reader.read(slot.value)
        self.names |= reader.attributes
        return snapshot

    def number(self, node: object) -> int:
        """Return the number of a piece of code. A new one joins `nodes`, to be visited later."""
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[id(node)]

    def count(
        self, label: str, slot: Slot, key: str = "", is_code: bool = True, sets_up: bool = False
    ) -> ValueSnapshot:
        """Count a value unless it is untracked, and return the snapshot that counts.

        Parameters
        ----------
        key : str
            The value's name, if code finds it by name and not by its position in the code.
        sets_up : bool
            Whether the value only serves to set the builder up. The builder's own sources and
            targets in such a value are not taken for stores that its code reads.
        """
        name_in_label = label.partition(" ")[2]
        names = {slot.name, slot.name.lstrip("_"), name_in_label} - {""}
        self.names |= names
        if names & self.untracked:
            return ABSENT
        value = self._read_once(slot)
        snapshot = value.original
        self.libraries |= snapshot.libraries
        for store in value.present.stores:
            if not (sets_up and self._is_source_or_target(store)):
                self.stores[slot.name, id(store)] = store
        if key and (snapshot.digest == ABSENT.digest or is_connection(slot.value)):
            return snapshot
        if is_code and slot.value is self.builder:
            self.usage.handed_on = True
        if _only_leads_on(slot.value, snapshot, is_code):
            label = ""
        digest = snapshot.digest
        if snapshot.code:
            digest = hashed([digest, [self._counted_name(node) for node in snapshot.code]])
        numbers = [self.number(node) for node in snapshot.code]
        self.entries.append(FingerprintEntry(label, digest, (key, *numbers), is_code))
        return snapshot

    def texts_in_values(self) -> set[str]:
        """Return every string that the counted values hold."""
        return {text for value in self.counted.values() for text in value.original.texts}

    def is_first_visit(self, holder: object, name: str) -> bool:
        """Return True the first time that this is asked of a name in a holder."""
        key = (id(holder), name)
        is_first = key not in self._seen
        self._seen.add(key)
        return is_first

    def is_part_of_a_builder(self, kind: type) -> bool:
        """Say whether the class is a builder class, or any base class of this builder."""
        return is_builder_class(kind) or kind in type(self.builder).__mro__

    def _read_once(self, slot: Slot) -> CountedValue:
        """Return the slot's snapshots, which are taken the first time that they are asked for."""
        owner = slot.value if slot.holder is None else slot.holder
        key = (id(owner), slot.name)
        if key not in self.counted:
            present = self.read(slot)
            self.counted[key] = CountedValue(slot, present, discounted(slot, present))
        return self.counted[key]

    def _is_source_or_target(self, store: object) -> bool:
        return any(store is each for each in self.sources + self.targets)

    def _counted_name(self, node: object) -> str:
        """Return the name of a function or class, as it can get into results through `__name__`.

        The builder's own class and functions may be renamed freely, so their names do not count.
        """
        if is_builder_class(node) or any(node is top for top in self.top_functions):
            return ""
        return node.__name__ if isinstance(node, FunctionType | type) else ""


def _only_leads_on(value: object, snapshot: ValueSnapshot, is_code: bool) -> bool:
    """Return whether a change in the value is reported under another entry's label."""
    if isinstance(value, ModuleType) or is_store(value):
        return True
    return is_code and bool(snapshot.code) and isinstance(value, FunctionType | type)
