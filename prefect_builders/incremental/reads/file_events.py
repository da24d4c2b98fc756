"""Seeing the user's code use files, through Python's audit events.

A file counts if the user's code opens it, or names it to the library that does. What a library
finds by itself, such as its credentials, does not count.
"""

from __future__ import annotations

import functools
import glob
import inspect
import os
import sys
import sysconfig
import threading
import zoneinfo
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from prefect_builders.incremental.reads.active_guard import (
    Guard,
    code_name,
    current_guard,
    frames_from,
)
from prefect_builders.incremental.reads.callers import UsersCall, users_call
from prefect_builders.incremental.reads.file_versions import FileAccess
from prefect_builders.incremental.reads.helper_reads import note_path

MOST_FILES = 10_000
"""Every plan checks each recorded file, so a builder that reads more must declare their folder."""
MOST_MEMBERS = 100
"""The members of one argument, such as a list, in which to look for a path."""
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev/fd", *zoneinfo.TZPATH)
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ACCESS_BY_EVENT = {
    "os.listdir": FileAccess.LISTING,
    "os.scandir": FileAccess.LISTING,
    "os.stat": FileAccess.PRESENCE,
}
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"}
"""The events that change files. Their last argument is `dir_fd`, which is None or -1 if unused."""
_EVENTS = frozenset({"open", "sqlite3.connect", "tempfile.mkdtemp", *_ACCESS_BY_EVENT, *_CHANGES})
_CREATING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_real_stat = os.stat
_this_thread = threading.local()


@functools.cache
def watch_files() -> None:
    """Install the hook, which lasts as long as the process. Outside a guard it does nothing."""
    sys.addaudithook(_on_audit_event)
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if _real_stat in functions:
            functions.add(_observed_stat)


def watch_presence(on: bool) -> None:
    """Start or stop noting the files whose presence the code tests.

    `Path.exists` and its like raise no audit event, so `os.stat` is wrapped while needed.
    """
    if os.stat in (_real_stat, _observed_stat):
        os.stat = _observed_stat if on else _real_stat


@functools.wraps(_real_stat)
def _observed_stat(path: Any, **options: Any) -> os.stat_result:
    """Stand in for `os.stat`, and report the call as if it had raised an audit event."""
    if options.get("dir_fd") is None:
        _handle("os.stat", (path,), sys._getframe().f_back)
    return _real_stat(path, **options)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        _handle(event, arguments, sys._getframe().f_back)


def _handle(event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
    """Note the event, if the user's code has caused it while under a guard."""
    if not frame or getattr(_this_thread, "is_handling", False):  # handling opens files too
        return
    _this_thread.is_handling = True
    try:
        guard = current_guard()
        call = users_call(guard, frame) if guard else None
        if guard and call:
            _note(guard, call, event, arguments)
    finally:
        _this_thread.is_handling = False


def _note(guard: Guard, call: UsersCall, event: str, arguments: tuple[Any, ...]) -> None:
    """Record what an audit event says about the files that the user's code uses."""
    files = guard.files
    # Of a rename, the destination matters, because it is written.
    given = arguments[1] if event == "os.rename" else arguments[0]
    path = _as_path(given, guard)
    note_change: dict[str, Callable[[str], None]] = {
        "os.mkdir": files.note_creation,
        "os.remove": files.note_removal,
        "os.rename": files.note_write,
        "os.rmdir": files.note_removal,
        "shutil.rmtree": files.note_folder_removal,
        "tempfile.mkdtemp": files.note_write,
    }
    access = _ACCESS_BY_EVENT.get(event, FileAccess.CONTENT)
    if not path or (event in _CHANGES and arguments[-1] not in (None, -1)):
        return
    if event in note_change:
        note_change[event](path)
    elif event == "open" and arguments[2] & _CREATING:
        files.note_write(path)
    elif path in files or _is_an_input(guard, call, Path(path).absolute(), access):
        running = frames_from(call.caller) if guard.permit.caches else ()
        cached = guard.permit.caches.keys() & {code_name(frame.f_code) for frame in running}
        files.note_access(path, access, cached)
        if guard.permit.helpers:
            note_path(guard.permit, path, call.caller)
        if len(files) > MOST_FILES:
            files.forget()
            guard.refuse(
                f"{guard.builder.name} reads over {MOST_FILES:,} files, such as {path} {call.line}"
                ", which are too many to follow. To rebuild everything when one changes, name "
                f"their folder in track=[Path({str(Path(path).parent)!r})]. If a file changes only "
                "together with its item, name the folder in untracked=[...] instead."
            )


def _as_path(given: Any, guard: Guard) -> str:
    """Return an event's path as text, or "" for a file descriptor.

    A relative path stays relative, unless the code has changed directory.
    """
    if not isinstance(given, str | bytes | os.PathLike):
        return ""
    path = _spelt_plainly(os.fsdecode(given))
    if "\0" in path:
        return ""
    stays = path.startswith(os.sep) or os.getcwd() == guard.working_directory  # noqa: PTH109
    return path if stays else str(Path(path).absolute())


@functools.lru_cache(maxsize=1024)  # a function may open the same file for every item
def _spelt_plainly(path: str) -> str:
    return str(Path(path))


def _is_an_input(guard: Guard, call: UsersCall, path: Path, access: FileAccess) -> bool:
    """Say whether the user's code chose this file, by opening it or by naming it to a library."""
    if _is_under(path, _SYSTEM_FOLDERS) or _is_under(path, guard.declared_paths):
        return False
    if not call.library:
        return True
    named = set(_texts_given_to(call.library))
    if any(Path(text).expanduser().absolute() == path for text in named):
        return True
    if _is_under(path, _LIBRARY_FOLDERS):
        return False
    # The code may have named a folder, as for a model, or a file in a folder of templates.
    folders = [Path(text).expanduser().absolute() for text in named]
    if access is FileAccess.LISTING:
        folders += [_before_pattern(folder) for folder in folders]
    is_near = _is_under(path, [guard.permit.project or Path.cwd(), Path.cwd()])
    is_named_in_part = any(str(path).endswith(os.sep + text) for text in named)
    return _is_under(path, folders) or (is_near and is_named_in_part)


def _before_pattern(path: Path) -> Path:
    """Return the folder in which a pattern such as `rates/*.csv` is matched."""
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _is_under(path: Path, folders: Iterable[str | Path]) -> bool:
    text = str(path) + os.sep
    return any(text.startswith(str(folder).rstrip(os.sep) + os.sep) for folder in folders)


def _texts_given_to(function: FrameType) -> Iterator[str]:
    """Yield the texts that could be a path among a call's arguments, or one level down."""
    named, positional, keywords, values = inspect.getargvalues(function)
    for name in filter(None, [*named, positional, keywords]):
        value = values.get(name)
        for each in (value, *islice(_members(value), MOST_MEMBERS)):
            if isinstance(each, str | PurePath) and _may_be_a_path(str(each)):
                yield str(each)


def _members(value: Any) -> list[Any]:
    """Return the first few members of a list or tuple, or values of a dict or an object."""
    if isinstance(value, list | tuple):
        return list(value[:MOST_MEMBERS])
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return list(islice(held.values(), MOST_MEMBERS))


def _may_be_a_path(text: str) -> bool:
    names_a_user = text.startswith("~") and not text.startswith("~/")
    return bool(text.strip(os.sep)) and len(text) < 4096 and not names_a_user
