"""What a builder's code finds in its modules, packed so that a worker finds the same.

A worker is a new interpreter. It imports a package afresh, and so lacks what the builders' file
did to that: `config.RATE = 3`, or the import of a plugin that registers itself. Of a file that is
copied to it instead, it gets only the variables that the functions name. The fingerprint's walk
knows every variable that the code uses, so it says what else has to travel.
"""

from __future__ import annotations

import dis
import gc
import importlib
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.engine.protocol import is_template, name_of
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.declarations import tracked_entries, untracked_by
from prefect_builders.incremental.fingerprint.origins import place_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.steps import StepRecorder
from prefect_builders.incremental.fingerprint.values import Reading
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.workers import PickledCall, PickledPayload

MAX_BYTES = 64 * 2**20
"""Every worker is sent every value, though most are just what its own import gives."""
_restored: set[str] = set()


class Variable(NamedTuple):
    """A variable of a module, or an attribute of a class or function at `path` in it."""

    module: str
    path: tuple[str, ...]
    name: str
    signature: str
    first_signature: str
    """That of its value before any run filled it."""
    has_stores: bool
    """If so, an equal signature proves nothing, as a digest leaves out where they lie."""
    data: bytes | None
    """The value, if it can be copied."""

    def __str__(self) -> str:
        return ".".join([self.module, *self.path, self.name])


# In the run's process


def with_module_state(builder: Any, pickled: PickledPayload) -> Any:
    """Something that is unpickled as the builder, with its modules as they are here."""
    walk = Walk(builder, {}, untracked_by(builder))
    slots = [slot for slot, _, _ in walk.readings.values()]
    subclasses = [(slot.value, slot) for slot in slots if slot.name == "__subclasses__"]
    modules = _modules_to_import(walk, pickled)
    return PickledCall(
        _arrive,
        PickledCall(_import, modules),
        subclasses,
        builder,
        list(_unnamed_globals(walk, slots, pickled)),
        list(_variables(walk, pickled)) if modules else [],
    )


def _modules_to_import(walk: Walk, pickled: PickledPayload) -> list[str]:
    """In the order in which they were imported here, which is that of their plugins too."""
    homes = {place_of(node).name for node in walk.nodes}
    wanted = {name for name in homes if not pickled.copies(sys.modules.get(name))} | walk.modules
    tracked = tuple(f"{each}." for each in tracked_entries(walk.builder) if isinstance(each, str))
    return [
        name
        for name, module in list(sys.modules.items())
        if (name in wanted or f"{name}.".startswith(tracked))
        and name != "__main__"
        and walk.origins.is_users(place_of(module))
    ]


def _unnamed_globals(
    walk: Walk, slots: list[Slot], pickled: PickledPayload
) -> Iterator[tuple[FunctionType, dict[str, Any], bool]]:
    """What each copied module's code finds by a text, and whether it asks for the module itself."""
    functions = [node for node in walk.nodes if isinstance(node, FunctionType)]
    for function in {id(each.__globals__): each for each in functions}.values():
        scope = function.__globals__
        if not pickled.copies(sys.modules.get(place_of(scope).name)):
            continue
        code = [each.__code__ for each in functions if each.__globals__ is scope]
        steps = [step for each in code for step in dis.get_instructions(each)]
        named = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        unnamed = (slot for slot in slots if slot.holder is scope and slot.name not in named)
        values = {s.name: s.value for s in unnamed if _copy_of(s.value, pickled) is not None}
        asks = any({"modules", "getmodule"} & set(each.co_names) for each in code)
        if (values or asks) and _copy_of(function, pickled):
            yield function, values, asks


def _variables(walk: Walk, pickled: PickledPayload) -> Iterator[Variable]:
    for slot, present, before in list(walk.readings.values()):
        if slot.fetch or not isinstance(slot.holder, dict | type | FunctionType):
            continue
        module = place_of(slot.holder).name
        path = () if isinstance(slot.holder, dict) else tuple(slot.holder.__qualname__.split("."))
        if module != "__main__" and _holder_at(module, path) is slot.holder:
            now, first = (_signature(each, walk) for each in (present, before))
            data = None if _is_defined_in(slot, module) else _copy_of(slot.value, pickled)
            data = data if data and len(data) <= MAX_BYTES else None
            yield Variable(module, path, slot.name, now, first, bool(present.stores), data)


def _is_defined_in(slot: Slot, module: str) -> bool:
    """Whether it holds the function or class that an import of the module defines under it."""
    is_code = isinstance(slot.value, FunctionType | type)
    return is_code and (place_of(slot.value).name, slot.value.__name__) == (module, slot.name)


def _copy_of(value: Any, pickled: PickledPayload) -> bytes | None:
    with suppress(NotPortable):
        return None if value is MISSING else pickled.dumps(value)
    return None


# In both


def _holder_at(module: str, path: tuple[str, ...]) -> Any:
    found: Any = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, None)
    return vars(found) if isinstance(found, ModuleType) else found


def _signature(reading: Reading, reader: StepRecorder, deep: bool = True) -> str:
    """A digest leaves out which code a value holds, so this adds it."""
    parts = [reading.digest]
    for node in reading.code:
        parts += [place_of(node).name, getattr(node, "__qualname__", "")]
        if isinstance(node, FunctionType):
            parts.append(str(node.__code__.co_firstlineno))
            cells = (Slot(cell, "", MISSING).now() for cell in (deep and node.__closure__) or ())
            parts += [_signature(reader.read(cell), reader, deep=False) for cell in cells]
    return hashed(parts)


# In a worker


def _import(modules: list[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def _arrive(
    _imported: None,
    subclasses: list[tuple[list[type], Slot]],
    builder: Any,
    unnamed: list[tuple[FunctionType, dict[str, Any], bool]],
    variables: list[Variable],
) -> Any:
    for function, values, asks_for_module in unnamed:
        function.__globals__.update(values)
        if asks_for_module:
            name = function.__globals__["__name__"]
            module = sys.modules.setdefault(name, ModuleType(name))
            vars(module).update(function.__globals__ | vars(module))
    reader = StepRecorder(builder, untracked_by(builder))
    # Only once, or each new copy of the builder would empty what the last one has cached.
    fresh = [variable for variable in variables if str(variable) not in _restored]
    others = [str(variable) for variable in fresh if not _restore(variable, reader)]
    if subclasses:
        gc.collect()  # a class that is unpickled twice leaves a twin
    others += [
        f"{slot.holder.__name__}.__subclasses__()"
        for listed, slot in subclasses
        if slot.now().value != listed
    ]
    if others:
        _complain(builder, others[0])
    _restored.update(map(str, fresh))
    return builder


def _restore(variable: Variable, reader: StepRecorder) -> bool:
    """Give the variable the value that it has in the run's process. False if that is impossible."""
    if (holder := _holder_at(variable.module, variable.path)) is None:
        return True  # its code was copied, with its values
    own = Slot(holder, variable.name, MISSING).now()
    signature = _signature(reader.read(own), reader)
    if signature == variable.signature and not variable.has_stores:
        return True
    with suppress(Exception):  # unpickling may raise anything
        if variable.data and (value := pickle.loads(variable.data)) is not own.value:
            owner = sys.modules[variable.module] if isinstance(holder, dict) else holder
            setattr(owner, variable.name, value)
            return True
    unset = own.value is None or own.value is MISSING  # as is a client that is made on first use
    return unset or signature in (variable.signature, variable.first_signature)


def _complain(builder: Any, what: str) -> None:
    """A hand-written builder has no fingerprint, so its values may differ in each process."""
    message = (
        f"{what} is not the same in a worker process as in the run's, and cannot be copied there. "
        f"Set it up when its module is imported, or in the connect() of {name_of(builder)}. If it "
        'decides no result, name it in untracked. Or give build_mode = "one process".'
    )
    if is_template(builder):
        raise ConfigurationError(message)
    logging.getLogger(name_of(builder)).warning("%s", message)
