"""Which builder's code a thread is running, so that its reads can be charged to that builder.

The hooks on files, stores and MongoDB clients are shared by the whole process. Each asks
`current_guard` whose read it has seen. `guard.guarded_by` makes a guard active.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint.declarations import untracked_by
from prefect_builders.incremental.fingerprint.homes import homes_of
from prefect_builders.incremental.fingerprint.origins import Origins
from prefect_builders.incremental.reads.declared import declared_paths
from prefect_builders.incremental.reads.files_read import files_read_by
from prefect_builders.incremental.user_builder import UserTemplate

OUR_MODULES = "prefect_builders."


@dataclass(frozen=True, kw_only=True)
class HelperVersion:
    """The fingerprint of a `@cached` helper.

    Attributes
    ----------
    is_declared : bool
        Whether the helper has a `version`, which stands in for its code.
    functions : tuple of str
        The `code_name` of each function that the helper reaches, or that sets a value it reads.
    helpers : tuple of str
        The names of the cached helpers that it reaches, and its own.
    """

    digest: str
    is_declared: bool
    functions: tuple[str, ...]
    helpers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Permit:
    """What the fingerprint found out about a builder's code, for the processes that run it.

    Attributes
    ----------
    stores : tuple of str
        The identities of the stores that the code may read: tracked ones, and untracked ones.
    functions : tuple of str
        The `code_name` of each function that the builder reaches.
    folder, project : str
        The folder of the file that defines the builder, and the top folder of its project.
    caches : mapping
        For each function under a `functools` cache, by `code_name`: the cache's `id` in the process
        that planned.
    helpers : mapping
        The version of each `@cached` helper, by its name.
    """

    stores: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    folder: str = ""
    project: str = ""
    caches: Mapping[str, int] = field(default_factory=dict)
    helpers: Mapping[str, HelperVersion] = field(default_factory=dict)


class ReadRefused(BaseException):
    """Raised inside a builder's code when it makes a read that cannot be tracked.

    It is not an `Exception`, so that the user's code cannot swallow it and go on with a default.
    """


class Guard:
    """The state that the hooks need to judge one builder's reads in this process."""

    def __init__(self, permit: Permit, builder: UserTemplate) -> None:
        self.permit = permit
        self.builder = builder
        self.untracked = untracked_by(builder)
        self.origins = Origins(homes_of(builder), self.untracked)
        self.files = files_read_by(builder)
        self.working_directory = str(Path.cwd())
        self.declared_paths = declared_paths(builder)
        self.allowed_stores: dict[int, Any] = {}
        self._refusal = ""

    def refuse(self, message: str) -> None:
        """Stop the builder. No result is written from now on."""
        self._refusal = self._refusal or message
        # Ending a thread that the user's code started could leave that code waiting for ever.
        if _guard.get(None) is self:
            raise ReadRefused

    def raise_if_refused(self) -> None:
        """Raise `ConfigurationError` with the first refusal's message, if there was a refusal."""
        if self._refusal:
            raise ConfigurationError(self._refusal) from None


_guard: ContextVar[Guard | None] = ContextVar("guard")
active_guards: list[Guard] = []
"""The guards of the builders whose code is running in this process now."""
started_for: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
"""The threads that a builder's code has started, each with the `id` of that builder."""


def current_guard() -> Guard | None:
    """Return the guard of the builder that this thread is working for, if any."""
    if not active_guards:
        return None
    try:
        guard = _guard.get()
    except LookupError:
        return _guard_of_users_thread()
    return guard if guard in active_guards else None


@contextmanager
def under(guard: Guard | None) -> Iterator[None]:
    """Charge this thread's reads to the guard. With None, the reads are not observed."""
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def _guard_of_users_thread() -> Guard | None:
    """Return the guard for a thread that we did not start, if it works for a builder.

    A thread works for the builder that started it, or else for the one whose code it runs.
    """
    thread = threading.current_thread()
    guards = list(active_guards)
    for guard in guards:
        if started_for.get(thread) == id(guard.builder):
            return guard
    if thread is threading.main_thread():
        return None
    running = set()
    for frame in frames_from(sys._getframe()):
        if not module_of(frame).startswith(OUR_MODULES):
            running.add(code_name(frame.f_code))
        elif frame.f_globals["__package__"] != __package__:
            return None  # The engine has called it, for example as a check.
    return next((guard for guard in guards if running.intersection(guard.permit.functions)), None)


def code_name(code: CodeType) -> str:
    """Return a name for a function's code that is the same in a worker."""
    return f"{code.co_filename}:{code.co_firstlineno}"


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame, and then its callers."""
    while frame:
        yield frame
        frame = frame.f_back
