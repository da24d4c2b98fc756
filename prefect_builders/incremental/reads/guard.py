"""Seeing the user's code read a store, to stop a read that the fingerprint does not cover."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.maggma.inspection import read_from_primary

READS = ("query", "query_one", "count", "distinct", "groupby", "newer_in")
_LIBRARIES = ("prefect_builders.", "maggma.")
_watched: set[type] = set()


class ConstructorReads(dict[int, Any]):
    """The stores that a builder's constructor read. A pickle of the builder drops them.

    `versions` has the digest that each had at the builder's first run, by its identity.
    """

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstructorReads, ()


class _Refused(BaseException):
    """Not an `Exception`, so that the user's code cannot swallow it and go on with a default."""


@dataclass
class _Guard:
    builder: Any
    readable: Collection[str]
    passed: dict[int, Any] = field(default_factory=dict)


_guard: ContextVar[_Guard | None] = ContextVar("guard", default=None)


def watch_stores() -> None:
    """Have our stores report their reads, and maggma's if it is in use. It can be repeated."""
    kinds: list[type] = [Store]
    if maggma := sys.modules.get("maggma.core.store"):
        kinds.append(maggma.Store)
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind not in _watched and kind.__module__.startswith(_LIBRARIES):
            _watched.add(kind)
            for name in READS:
                if isinstance(method := vars(kind).get(name), FunctionType):
                    setattr(kind, name, _reporting(method))


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def read(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not caller.f_globals.get("__name__", "").startswith(_LIBRARIES):
            _note_read(self, caller)
        return method(self, *args, **kwargs)

    return read


def _note_read(store: Any, caller: FrameType) -> None:
    if not (guard := _guard.get()):
        for frame in (frame for frame in _frames(caller) if frame.f_code.co_name == "__init__"):
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            attributes.get("build_constructor_reads", {})[id(store)] = store
    elif id(store) not in guard.passed:
        if (identity := as_store(store).identity) in guard.readable:
            guard.passed[id(store)] = store
            read_from_primary(store)  # in a worker, the user's module may have connected it
        elif not any(map(_decides_no_result, _frames(caller))):
            _refuse(guard.builder, store, identity)


def _decides_no_result(frame: FrameType) -> bool:
    """Whether it writes results, or is inside a store of the user's that someone else called."""
    return frame.f_code.co_name == "update_targets" or is_store(frame.f_locals.get("self"))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _refuse(builder: Any, store: Any, identity: str) -> None:
    reading = f"{builder.name} reads {as_store(store).name}"
    if any(as_store(target).identity == identity for target in builder.targets):
        raise _Refused(
            f"{reading}, its own target, so a result would depend on earlier runs. If it does not, "
            'say so with untracked=["target"].'
        )
    is_source = any(as_store(source).identity == identity for source in builder.sources)
    if is_source or type(store).__name__ != "MemoryStore":  # which it filled by itself
        raise _Refused(
            f"{reading} in a way that cannot be tracked, so its results could go stale. Declare a "
            "Lookup, or make the store beforehand and use it by name, as an attribute or a global. "
            "If it decides no result, put that name in untracked=[...]."
        )


@contextmanager
def only_reading(readable: Collection[str], builder: Any) -> Iterator[None]:
    """In this block, the user's code may read only the stores that have these identities."""
    watch_stores()
    token = _guard.set(_Guard(builder, readable))
    try:
        yield
    except _Refused as refusal:
        raise ConfigurationError(str(refusal)) from None
    finally:
        _guard.reset(token)
