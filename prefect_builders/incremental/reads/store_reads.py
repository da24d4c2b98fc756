"""Seeing the user's code read a store, to stop a read that the fingerprint does not cover.

`watch_stores` wraps the reading methods of the store classes. Under a guard, each read is checked
against the guard's `Permit`. Outside one, a read by a builder's constructor is noted, so that the
fingerprint can cover that store.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from prefect_builders.incremental.reads.active_guard import (
    Guard,
    current_guard,
    frames_from,
    module_of,
)
from prefect_builders.incremental.reads.callers import (
    STORE_MODULES,
    first_argument,
    is_inside_a_store,
    is_submitted_call,
)
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.adapters.enriched.store import whole_collection
from prefect_builders.stores.maggma.inspection import read_from_primary

READS = ("query", "query_one", "count", "distinct", "groupby", "newer_in")
_watched: set[type] = set()


class ConstructorReads(dict[int, Any]):
    """The stores that a builder's constructor read. A pickle of the builder drops them.

    `versions` has the digest that each had at the builder's first run, by its identity.
    """

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstructorReads, ()


def watch_stores() -> None:
    """Have our stores report their reads, and maggma's if it is in use. It can be repeated."""
    kinds: list[type] = [Store]
    if maggma := sys.modules.get("maggma.core.store"):
        kinds.append(maggma.Store)
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind not in _watched and kind.__module__.startswith(STORE_MODULES):
            _watched.add(kind)
            for name in READS:
                if isinstance(method := vars(kind).get(name), FunctionType):
                    setattr(kind, name, _reporting(method))


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method, wrapped to report the calls that come from the user's code."""

    @functools.wraps(method)
    def read(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if is_submitted_call(caller) or not module_of(caller).startswith(STORE_MODULES):
            _note_read(self, caller)
        return method(self, *args, **kwargs)

    return read


def _note_read(store: Any, caller: FrameType) -> None:
    """Allow or refuse a read under a guard. Without a guard, note a constructor's read."""
    guard = current_guard()
    if not guard:
        _note_constructor_read(store, caller)
    elif id(store) not in guard.allowed_stores:
        identity = as_store(store).identity
        if identity in guard.permit.stores:
            guard.allowed_stores[id(store)] = store
            read_from_primary(store)  # in a worker, the user's module may have connected it
        elif not is_inside_a_store(caller):
            _refuse(guard, store, identity)


def _note_constructor_read(store: Any, caller: FrameType) -> None:
    """Charge the read to any builder whose constructor is running."""
    for frame in frames_from(caller):
        if frame.f_code.co_name == "__init__":
            attributes = getattr(first_argument(frame), "__dict__", {})
            attributes.get("build_constructor_reads", {})[id(store)] = store


def _refuse(guard: Guard, store: Any, identity: str) -> None:
    """Stop the builder, with the advice that fits the store that it has read.

    A `MemoryStore` that is neither a source nor a target is let through, as the code's own scratch
    space.
    """
    builder = guard.builder
    reading = f"{builder.name} reads {as_store(store).name}"
    is_source = any(as_store(source).identity == identity for source in builder.sources)
    if any(as_store(target).identity == identity for target in builder.targets):
        guard.refuse(
            f"{reading}, its own target, so a result would depend on earlier runs. If it does not, "
            'say so with untracked=["target"].'
        )
    elif any(whole_collection(as_store(each)).identity == identity for each in builder.targets):
        guard.refuse(
            f"{reading}, which it enriches, so a result could depend on earlier runs. Declare a "
            "Lookup with a projection."
        )
    elif is_source or type(store).__name__ != "MemoryStore":
        guard.refuse(
            f"{reading} in a way that cannot be tracked, so its results could go stale. Declare a "
            "Lookup, or make the store beforehand and use it by name, as an attribute or a global. "
            "If it decides no result, put that name in untracked=[...]."
        )
