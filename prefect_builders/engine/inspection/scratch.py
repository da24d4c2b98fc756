"""A copy of a template that writes to a temporary store, in place of its target."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.incremental.fingerprint.parameters import clone
from prefect_builders.stores import SQLiteStore, Store, as_store

WRITES = ("update", "remove_docs", "ensure_index", "put", "delete")


@contextmanager
def with_scratch_target(builder: Any) -> Iterator[Any]:
    """The copy. Its store takes and refuses the same documents, and goes with the block."""
    real = as_store(builder.target)
    settings = ("key", "last_updated_field", "last_updated_type", "validator")
    with tempfile.TemporaryDirectory(prefix="prefect-builders-") as folder:
        given = {name: getattr(real, name) for name in settings}
        with closing(SQLiteStore(Path(folder, "scratch.db"), "target", **given)) as scratch:
            scratch.max_document_bytes = real.max_document_bytes
            twin = replacing(builder, builder.target, scratch)
            if attribute_use.overrides(builder, "update_targets"):
                twin.update_targets = _confined(twin.update_targets, real, scratch)
            yield twin


def replacing(builder: Any, old: Any, new: Store) -> Any:
    """A copy of the builder with one store for another, in every attribute that holds it."""
    twin = clone(builder)
    for name, value in vars(builder).items():
        if value is old:
            vars(twin)[name] = new
        elif type(value) is list and any(each is old for each in value):
            vars(twin)[name] = [new if each is old else each for each in value]
    return twin


def _confined(method: Callable[[list[Any]], Any], real: Store, scratch: SQLiteStore) -> Any:
    """The user's `update_targets` may reach any store, through a global too.

    While it runs, a write to the real target goes to the scratch store, and others are dropped.
    """

    def diverted(name: str, write: Callable[..., Any]) -> Callable[..., Any]:
        def call(store: Any, *args: Any, **kwargs: Any) -> Any:
            # maggma's JSONStore loads its file by writing to itself.
            if store is scratch or sys._getframe(1).f_code.co_name == "connect":
                return write(store, *args, **kwargs)
            if as_store(store).identity == real.identity:
                return getattr(scratch, name)(*args, **kwargs)
            return None

        return call

    def update_targets(items: list[Any]) -> Any:
        with ExitStack() as undo:
            for kind in _store_classes():
                for name in vars(kind).keys() & WRITES:
                    undo.callback(setattr, kind, name, write := vars(kind)[name])
                    setattr(kind, name, diverted(name, write))
            return method(items)

    return update_targets


def _store_classes() -> set[type]:
    kinds: list[type] = list(Store.__mro__[:2])
    if maggma := sys.modules.get("maggma.core.store"):
        kinds.append(maggma.Store)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return set(kinds)
