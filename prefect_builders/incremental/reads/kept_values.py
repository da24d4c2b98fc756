"""Emptying the caches and variables that earlier runs in this process have filled.

A builder may load a file or a store once and keep the content, as in a global dict or under
`functools.cache`. If that input then changes, a later run in the same process would build from the
old copy. So the copy is emptied before the run, and the run is refused if that is impossible.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import CellType
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot, authors_of
from prefect_builders.incremental.fingerprint.source_code import function_behind
from prefect_builders.incremental.fingerprint.walk import Walk, walk_of
from prefect_builders.incremental.reads.active_guard import code_name
from prefect_builders.incremental.reads.file_versions import NOT_READ_AGAIN, FileAccess, FileVersion
from prefect_builders.incremental.reads.files_read import (
    any_file_was_read,
    files_in_cache,
    files_read_by,
    files_read_under,
)
from prefect_builders.incremental.user_builder import UserTemplate


def forget_kept_values(builder: UserTemplate) -> list[str]:
    """Put the builder's values back as a new process would have them.

    Returns the names of the values that cannot be put back.
    """
    walk = walk_of(builder)
    stuck = []
    for slot, present, before in list(walk.counted.values()):
        _clear_cache(slot.value)
        # A slot with `fetch` computes its value each time, and so keeps nothing to empty.
        if present.digest == before.digest or slot.fetch:
            continue
        for empty in _emptied(slot.value):
            if walk.read(slot._replace(value=empty)).digest == before.digest:
                _put_back(slot, empty)
                break
        else:
            stuck.append(slot.name)
    return stuck


def drop_outdated_files(builder: UserTemplate) -> None:
    """Before a run, see that the builder holds nothing from an earlier state of a file."""
    if not any_file_was_read():
        return
    files = files_read_by(builder)
    files.add_what_caches_hold()
    # Another builder may also have filled a variable that this one uses.
    walk = walk_of(builder)
    authors = [authors_of(slot, present) for slot, present, _ in walk.counted.values()]
    files.add(files_read_under(chain.from_iterable(authors)))
    if changed := [each for each in files.versions() if not each.is_current()]:
        forget_or_refuse(builder, changed[0].path)
        files.forget()
        # If the code does not open one again, the next process has to rebuild.
        paths = {each.path for each in changed if each.access is FileAccess.CONTENT}
        present = (path for path in paths if Path(path).exists())
        files.add(FileVersion(path, FileAccess.CONTENT, NOT_READ_AGAIN) for path in present)


def forget_or_refuse(builder: UserTemplate, changed: str) -> None:
    """Empty the builder's kept values, because the store or file with this name has changed."""
    if stuck := forget_kept_values(builder):
        raise ConfigurationError(
            f"{changed} has changed since an earlier run of {builder.name}, which left something "
            f"in {stuck[0]!r} that may come from it. Run it in a new process. If {stuck[0]!r} "
            f'decides no result, give untracked=["{stuck[0]}"].'
        )


def cache_ids(walk: Walk) -> dict[str, int]:
    """Return the id of each cached function that the code reaches, by its `code_name`."""
    functions = (_cached_function(slot.value) for slot, _, _ in walk.counted.values())
    return {_name_of(function): id(function) for function in functions if function}


def _name_of(cached: Any) -> str:
    function = function_behind(cached)
    return code_name(function.__code__) if function else ""


def clear_caches(builder: UserTemplate) -> None:
    """Empty every `functools` cache that the builder's code reaches."""
    for slot, _, _ in walk_of(builder).counted.values():
        _clear_cache(slot.value)


def _clear_cache(value: Any) -> None:
    if function := _cached_function(value):
        function.cache_clear()
        files_in_cache(_name_of(function)).forget()


def _cached_function(value: Any) -> Any:
    """Return the `functools.lru_cache` function that a value is or wraps, or else None."""
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    own_attributes = getattr(value, "__dict__", ())
    if hasattr(type(value), "cache_clear") or "cache_clear" in own_attributes:
        return value
    return None


def _emptied(value: Any, look_inside: bool = True) -> Iterator[Any]:
    """Yield what a value may have been before it was filled. The original is left as it is."""
    yield from (MISSING, None)
    if type(value) in (bool, int, float, str, tuple):
        yield type(value)()
    elif isinstance(value, dict | list | set):
        empty = copy.copy(value)
        empty.clear()
        yield empty
    elif look_inside and not callable(value):
        for name, held in list(getattr(value, "__dict__", {}).items()):
            for empty in _emptied(held, look_inside=False):
                with suppress(TypeError):  # it cannot be copied
                    twin = copy.copy(value)
                    _assign(vars(twin), name, empty)
                    yield twin


def _put_back(slot: Slot, empty: Any) -> None:
    """Empty a value, in place where that is possible, since other code may hold the same object."""
    holder = slot.holder
    same_kind = type(empty) is type(slot.value)
    if same_kind and isinstance(empty, dict | list | set):
        slot.value.clear()
    elif same_kind and hasattr(empty, "__dict__"):
        vars(slot.value).clear()
        vars(slot.value).update(vars(empty))
    elif isinstance(holder, MutableMapping):  # a module's variables, or the environment
        _assign(holder, slot.name, empty)
    else:
        name = "cell_contents" if isinstance(holder, CellType) else slot.name
        if empty is MISSING:
            delattr(holder, name)
        else:
            setattr(holder, name, empty)


def _assign(scope: MutableMapping[str, Any], name: str, value: Any) -> None:
    """Set a variable, or delete it if the value is `MISSING`."""
    if value is MISSING:
        del scope[name]
    else:
        scope[name] = value
