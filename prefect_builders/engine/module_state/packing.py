"""What the run's process sends along with a builder."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from prefect_builders.engine.module_state.alterations import Alterations, Use, has_identity
from prefect_builders.engine.module_state.arrival import UnnamedGlobals, arrive, import_all
from prefect_builders.engine.module_state.variables import Variable, holder_at, signature_of
from prefect_builders.errors import NotPortable
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.declarations import tracked_entries, untracked_by
from prefect_builders.incremental.fingerprint.origins import place_of
from prefect_builders.incremental.fingerprint.steps import StepRecorder
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.workers import PickledCall, PickledPayload
from prefect_builders.workers.pickling import INSTALLED


class _QuickWalk(Walk):
    max_objects = 20_000  # a larger value is data, in which there is no code to find


def with_module_state(builder: Any, pickled: PickledPayload) -> Any:
    """Something that is unpickled as the builder, with its modules as they are here."""
    walk = _QuickWalk(builder, {}, frozenset())  # the code needs its untracked values too
    slots = [slot for slot, _, _ in walk.readings.values()]
    modules = _modules_to_import(walk, pickled)
    return PickledCall(
        arrive,
        PickledCall(import_all, modules),
        [(slot.value, slot) for slot in slots if slot.name == "__subclasses__"],
        builder,
        list(_unnamed_globals(walk, slots, pickled)),
        list(_variables(walk, slots, modules, pickled)) if modules else [],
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
) -> Iterator[UnnamedGlobals]:
    functions = [node for node in walk.nodes if isinstance(node, FunctionType)]
    for function in {id(each.__globals__): each for each in functions}.values():
        scope = function.__globals__
        if not pickled.copies(sys.modules.get(place_of(scope).name)):
            continue
        code = [each.__code__ for each in functions if each.__globals__ is scope]
        steps = [step for each in code for step in dis.get_instructions(each)]
        named = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        unnamed = (slot for slot in slots if slot.holder is scope and slot.name not in named)
        values = {slot.name: slot.value for slot in unnamed if _copy_of(slot.value, pickled)}
        asks = any({"modules", "getmodule"} & set(each.co_names) for each in code)
        if (values or asks) and _copy_of(function, pickled):
            yield UnnamedGlobals(function, values, asks)


def _variables(
    walk: Walk, slots: list[Slot], modules: list[str], pickled: PickledPayload
) -> Iterator[Variable]:
    alterations = _alterations(walk, modules)
    reader, untracked = StepRecorder(walk.builder, frozenset()), untracked_by(walk.builder)
    addresses = {
        id(value): (module, name)
        for module in modules
        for name, value in vars(sys.modules[module]).items()
        if has_identity(value) and not name.startswith("__")
        if Use.ASSIGNED not in alterations.of(module.rpartition(".")[2], name, value)
    }
    for slot in slots:
        if slot.fetch or not isinstance(slot.holder, dict | type | FunctionType):
            continue
        module = place_of(slot.holder).name
        path = () if isinstance(slot.holder, dict) else tuple(slot.holder.__qualname__.split("."))
        use = alterations.of([*module.split("."), *path][-1], slot.name, slot.value)
        if not use or module == "__main__" or holder_at(module, path) is not slot.holder:
            continue
        if callable(slot.value) and use is Use.HANDLED:  # passing code around does not change it
            continue
        others = {key: address for key, address in addresses.items() if key != id(slot.value)}
        is_certain = use is not Use.HANDLED and Use.BY_WORKERS not in use
        yield Variable(
            module,
            path,
            slot.name,
            signature_of(slot, reader),
            None if _is_defined_in(slot, module) else _copy_of(slot.value, pickled, others),
            is_assigned=Use.ASSIGNED in use,
            is_needed=is_certain and slot.name not in untracked,
        )


def _alterations(walk: Walk, imported: list[str]) -> Alterations:
    """By the code of all the user's modules. Asking that of every installed one would be slow."""
    found, packages = Alterations(), {name.partition(".")[0] for name in imported}
    # A worker gets the builder ready-made, so it does not run these.
    constructors = {f"{kind.__qualname__}.__init__" for kind in type(walk.builder).__mro__}
    functions = (node for node in walk.nodes if isinstance(node, FunctionType))
    run = [function for function in functions if function.__qualname__ not in constructors]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        likely = (file and not file.startswith(INSTALLED)) or name.partition(".")[0] in packages
        if (likely or name == "__main__") and walk.origins.is_users(place_of(module)):
            found.add(module, name in imported, run)
    return found


def _is_defined_in(slot: Slot, module: str) -> bool:
    """Whether it holds the function or class that an import of the module defines under it."""
    defined = getattr(slot.value, "__module__", None), getattr(slot.value, "__name__", None)
    return callable(slot.value) and defined == (module, slot.name)


def _copy_of(
    value: Any, pickled: PickledPayload, addresses: dict[int, Any] | None = None
) -> bytes | None:
    with suppress(NotPortable):
        return None if value is MISSING else pickled.dumps(value, addresses)
    return None
