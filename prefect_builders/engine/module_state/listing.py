"""Listing, in the run's process, the parts of the modules that a worker will import.

A *part* is a variable, an attribute, or the code or documentation of a function or class.
`packing.py` makes a `PartList`, and sends its `parts` to the workers, which compare them with their
own. The list starts from the modules' variables, and follows them to each function, class and
module that they hold. Those are called *nodes*. Each node gets a number, because some, such as a
lambda in a dictionary, have no name by which a worker could find them.

A `Walk` is the fingerprint's record of all the code and values that a builder reaches.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.engine.module_state.assignments import assigned_names
from prefect_builders.engine.module_state.parts import (
    Address,
    Inspected,
    Inspector,
    Kind,
    ModulePart,
    cells_of,
    value_at,
)
from prefect_builders.errors import NotPortable
from prefect_builders.incremental.fingerprint import classes, source_code
from prefect_builders.incremental.fingerprint.changes import MISSING
from prefect_builders.incremental.fingerprint.origins import location_of, title_of
from prefect_builders.incremental.fingerprint.values import TOO_LARGE
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.stores import as_store, is_store
from prefect_builders.workers import PickledPayload
from prefect_builders.workers.store_proxies import Proxy


class PartList:
    """The parts of the imported `modules` that a builder reaches.

    Parameters
    ----------
    whole : Walk
        Everything that the builder's code reaches, including the values named in `untracked`.
    tracked : Walk
        What the builder's code reaches when the values named in `untracked` are left out.
    untracked : set of str
        The names that the user has excluded from the fingerprint.
    is_fingerprinted : bool
        Whether the code and variables of `tracked` are in the fingerprint that marks the results.
    """

    def __init__(
        self,
        modules: list[str],
        whole: Walk,
        tracked: Walk,
        untracked: Set[str],
        is_fingerprinted: bool,
    ) -> None:
        self.parts: list[ModulePart] = []
        self.ignored = frozenset(untracked).union(*tracked.left_out.values())
        """The attributes that the fingerprint leaves out of objects."""
        self._tracked = tracked
        self._untracked = untracked
        self._is_fingerprinted = is_fingerprinted
        self._inspector = Inspector(modules, self.ignored)
        self._assigned = assigned_names(whole.origins, modules)
        self._variables = _variables_reached([whole, tracked])
        self._values: list[tuple[ModulePart, Any, Inspected]] = []
        self._nodes: list[Any] = []
        self._numbers: dict[int, int] = {}
        for name in modules:
            self._list_module(name)
        for number, node in enumerate(self._nodes):  # The loop appends to `_nodes`.
            # A node may come from a module that is not in `modules`, but is imported by one.
            self._list_module(location_of(node).name)
            self._list_node(number, node)

    def _list_module(self, name: str) -> None:
        """List the variables that the builder reaches in a module, unless that is done already."""
        if name != "__main__" and name in sys.modules:
            for variable in self._variables.pop(name, ()):
                address = Address(name, Kind.ATTRIBUTE, variable)
                self._list(sys.modules[name], address, f"variable {name}.{variable}")

    def _list_node(self, number: int, node: Any) -> None:
        """List the code, documentation and attributes of one function, class or module."""
        title = title_of(node)
        if isinstance(node, FunctionType):
            code = Kind.SOURCE if _is_rewritten(node) else Kind.CODE
            self._list(node, Address(number, code), f"function {title}")
        elif isinstance(node, type | ModuleType):
            word = "class" if isinstance(node, type) else "module"
            self._list(node, Address(number, Kind.CODE), f"{word} {title}")
        if id(node) in self._tracked.documented:
            self._list(node, Address(number, Kind.DOCUMENTATION), f"documentation of {title}")
        for kind, name in _values_of(node):
            self._list(node, Address(number, kind, name), f"attribute {title}.{name}")

    def _list(self, holder: Any, address: Address, label: str) -> None:
        """Add the part at this address to `parts`. If it is a value, remember it for `add_copies`.

        `holder` is the module, class or function that has the part. `label` is for error messages.
        """
        is_assigned = address.name in self._assigned
        is_untracked = address.name in self._untracked
        if is_untracked and not is_assigned:
            return  # Each worker keeps the value that its own import makes.
        key = _key_in_walk(holder, address)
        is_tracked = key in self._tracked.counted
        found = self._inspector.inspect(holder, address, is_tracked and self._is_fingerprinted)
        part = ModulePart(address, label, found.signature, list(map(self._number, found.code)))
        self.parts.append(part)
        if not address.is_value:
            return
        value = value_at(holder, address)
        part.is_assigned = is_assigned
        part.is_optional = is_untracked
        part.is_client = not found.reading.complete
        if is_tracked and key not in self._tracked.handed_over:
            _, present, before = self._tracked.counted[key]
            part.unused_digest = before.digest if before.digest != present.digest else ""
        if is_assigned and hasattr(type(value), "cache_info") and value.cache_info().currsize:
            # The program may have changed a cached result, as in `get_settings().rate = 3`. This
            # text equals no digest, so every worker finds that the part differs.
            part.signature = part.signature._replace(exact="its cached result was altered")
        self._values.append((part, value, found))

    def _number(self, node: Any) -> int:
        """Return a node's number. A new node is also queued, to have its own parts listed."""
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[id(node)]

    def add_copies(self, pickled: PickledPayload, remote: bool) -> None:
        """Pickle each value into its part's `copy`, for a worker whose own value differs.

        If a value holds the object of another module variable, the pickle has only that variable's
        address. So the two still share one object in the worker.
        """
        addresses = self._addresses()
        for part, value, found in self._values:
            if value is MISSING or _is_definition(part.address, value):
                continue
            has_local_store = any(not as_store(store).shared for store in found.reading.stores)
            if has_local_store and remote and not part.is_assigned:
                # A store that lives in this process cannot be reached from another machine, so
                # a worker there uses the store that its own import makes.
                continue
            copier = _Copier(pickled, part.address, value, addresses)
            if found.reading is TOO_LARGE:
                part.copy = Proxy(pickled.store_server.name(copier))
            else:
                part.copy = copier.pickle()
            if has_local_store and part.copy:
                # A worker's import would make a separate store. This text equals no digest, so
                # every worker takes the copy, which leads back to the store in this process.
                part.signature = part.signature._replace(exact="it has a store of this process")
                part.is_assigned = True

    def _addresses(self) -> dict[int, Address]:
        """Return the addresses of the module variables, by the `id` of each variable's value.

        Values whose identity does not matter, such as numbers, are left out. If several variables
        hold one object, a variable that the program does not change is preferred.
        """
        addresses: dict[int, Address] = {}
        for part, value, _ in sorted(self._values, key=lambda each: each[0].is_assigned):
            if isinstance(part.address.holder, str) and _has_identity(value):
                addresses.setdefault(id(value), part.address)
        return addresses


class _Copier:
    """Pickles one value for the workers: at once if it is small, or else when a worker asks.

    `own` is the value's address, and `addresses` is the result of `PartList._addresses`.
    """

    def __init__(
        self, pickled: PickledPayload, own: Address, value: Any, addresses: dict[int, Address]
    ) -> None:
        self._pickled = pickled
        self._own = own
        self._value = value
        self._addresses = addresses

    def pickle(self) -> bytes | None:
        """Return the pickled value, or None if the value cannot be sent to a worker."""
        with suppress(NotPortable):
            return self._pickled.dumps(self._value, self._address_of)
        return None

    def _address_of(self, value: Any) -> tuple[Any, str] | None:
        """Return the module and name of another variable that holds this object, or None."""
        address = self._addresses.get(id(value))
        if address is None or address == self._own:
            return None
        return address.holder, address.name


def _variables_reached(walks: list[Walk]) -> dict[str, dict[str, None]]:
    """Return, for each module, the names of its variables that the walks reach.

    The inner dictionaries serve as ordered sets. They include the top-level name of each function
    and class that is reached, such as `Rules` for `Rules.apply`, as pickle looks these up by name.
    """
    names = defaultdict[str, dict[str, None]](dict)
    for walk in walks:
        for slot, _, _ in walk.counted.values():
            if isinstance(slot.holder, dict):
                names[location_of(slot.holder).name][slot.name] = None
        for node in walk.nodes:
            if isinstance(node, FunctionType | type):
                name = node.__qualname__.partition(".")[0]
                if hasattr(sys.modules.get(node.__module__), name):
                    names[node.__module__][name] = None
    return names


def _values_of(node: Any) -> Iterator[tuple[Kind, str]]:
    """Yield the kind and name of each value that a class or a function holds."""
    if isinstance(node, type):
        yield from ((Kind.ATTRIBUTE, name) for name, _ in classes.members(node))
    elif isinstance(node, FunctionType):
        names = [name for name in ("__defaults__", "__kwdefaults__") if getattr(node, name)]
        names += [name for name in vars(node) if not name.startswith("__")]
        yield from ((Kind.ATTRIBUTE, name) for name in names)
        yield from ((Kind.CLOSED_OVER, name) for name in source_code.closed_over(node))


def _key_in_walk(holder: Any, address: Address) -> tuple[int, str]:
    """Return this part's key in `Walk.counted`: the `id` of what stores it, and its name."""
    if address.kind is Kind.CLOSED_OVER:
        return id(cells_of(holder)[address.name]), address.name
    return id(vars(holder) if isinstance(holder, ModuleType) else holder), address.name


def _is_rewritten(function: FunctionType) -> bool:
    """Say whether a function came through an import hook, which may have changed its bytecode."""
    loader = function.__globals__.get("__loader__")
    return loader is not None and type(loader) is not SourceFileLoader


def _is_definition(address: Address, value: Any) -> bool:
    """Say whether the value is a function or class that is stored under its own name.

    This is true of `clean` after `def clean():`, and false of `alias` after `alias = clean`. For a
    module variable, the definition must also come from that module.
    """
    code = value if isinstance(value, type) else source_code.function_behind(value)
    if code is None or code.__name__ != address.name:
        return False
    return isinstance(address.holder, int) or code.__module__ == address.holder


def _has_identity(value: Any) -> bool:
    """Say whether it matters that two variables share this very object, and not an equal one.

    It matters for a list, a dictionary, a store or an ordinary instance. It does not matter for
    None, or for a value that is hashed by its content, such as a number, a string or a path.
    """
    hashing: Any = type(value).__hash__
    is_placeholder = value is None or value is MISSING
    return not is_placeholder and (hashing in (None, object.__hash__) or is_store(value))
