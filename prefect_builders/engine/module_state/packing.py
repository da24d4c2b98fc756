"""Wrapping a builder, in the run's process, with what a worker needs to check its own imports.

`modes.decide` pickles the result of `with_module_state` in place of the builder. Unpickling that
result in a worker calls the functions in `arrival.py`.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from prefect_builders.engine.module_state.arrival import UnnamedGlobals, arrive, import_and_prove
from prefect_builders.engine.module_state.listing import PartList
from prefect_builders.engine.module_state.parts import SMALL
from prefect_builders.engine.module_state.proof import Imports
from prefect_builders.engine.module_state.surroundings import Surroundings
from prefect_builders.errors import NotPortable
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.declarations import tracked_entries, untracked_by
from prefect_builders.incremental.fingerprint.origins import location_of
from prefect_builders.incremental.fingerprint.walk import Walk, walk_of
from prefect_builders.workers import PickledCall, PickledPayload


def with_module_state(
    builder: object, pickled: PickledPayload, *, is_template: bool, remote: bool
) -> Any:
    """Return an object that, when a worker unpickles it, checks the worker and gives the builder.

    Every worker checks the code and the variables that it imports. A template's workers also check
    the `Surroundings`, such as the versions of libraries. A hand-written builder has no
    fingerprint, so its workers do not. `remote` says that the workers may be on other machines.
    """
    untracked = untracked_by(builder)
    tracked = walk_of(builder, max_objects=None if is_template else SMALL)
    # A worker needs the untracked values too, so a second walk includes them.
    whole = walk_of(builder, untracked=frozenset(), max_objects=SMALL) if untracked else tracked
    modules = _modules_to_import([whole, tracked], pickled)
    imports = Imports(tracked.name, modules, [], untracked)
    if modules:
        is_fingerprinted = is_template and not tracked.has_version
        listing = PartList(modules, whole, tracked, untracked, is_fingerprinted)
        listing.add_copies(pickled, remote)
        imports = Imports(tracked.name, modules, listing.parts, listing.ignored)
    slots = [slot for slot, _, _ in whole.counted.values()]
    return PickledCall(
        arrive,
        PickledCall(import_and_prove, imports),
        [(slot.value, slot) for slot in slots if slot.name == "__subclasses__"],
        builder,
        list(_unnamed_globals(whole, slots, pickled)),
        Surroundings.of(tracked) if is_template else None,
    )


def _modules_to_import(walks: list[Walk], pickled: PickledPayload) -> list[str]:
    """Return the names of the user's modules that a worker must import.

    The names are in the order of this process's `sys.modules`. Order matters where importing a
    module has an effect, such as adding a plugin to a registry.
    """
    walk = walks[0]
    defining_modules = {location_of(node).name for each in walks for node in each.nodes}
    wanted = {name for name in defining_modules if not pickled.copies(sys.modules.get(name))}
    wanted.update(name for each in walks for name in each.modules)
    tracked = tuple(f"{each}." for each in tracked_entries(walk.builder) if isinstance(each, str))
    return [
        name
        for name, module in list(sys.modules.items())
        if (name in wanted or f"{name}.".startswith(tracked))
        and name != "__main__"
        and walk.origins.is_users(location_of(module))
    ]


def _unnamed_globals(
    walk: Walk, slots: list[Slot], pickled: PickledPayload
) -> Iterator[UnnamedGlobals]:
    """Yield the globals that cloudpickle would miss, for each module whose code is pickled.

    These are the globals that the code looks up by a string, as in `globals()[name]`.
    """
    functions = [node for node in walk.nodes if isinstance(node, FunctionType)]
    for function in {id(each.__globals__): each for each in functions}.values():
        scope = function.__globals__
        if not pickled.copies(sys.modules.get(location_of(scope).name)):
            continue
        code = [each.__code__ for each in functions if each.__globals__ is scope]
        instructions = [instruction for each in code for instruction in dis.get_instructions(each)]
        named = {
            instruction.argval
            for instruction in instructions
            if instruction.opname == "LOAD_GLOBAL"
        }
        unnamed = (slot for slot in slots if slot.holder is scope and slot.name not in named)
        values = {slot.name: slot.value for slot in unnamed if _can_copy(slot.value, pickled)}
        asks_for_module = any({"modules", "getmodule"} & set(each.co_names) for each in code)
        if (values or asks_for_module) and _can_copy(function, pickled):
            yield UnnamedGlobals(function, values, asks_for_module)


def _can_copy(value: Any, pickled: PickledPayload) -> bool:
    try:
        return value is not MISSING and bool(pickled.dumps(value))
    except NotPortable:
        return False
