"""Who asked for a read: the user's code, in whatever thread, or the engine or a store.

The answer is read from the call stack. Only a read by the user's code is an input of the builder,
so the hooks on files, stores and MongoDB clients ask here before they note or refuse one.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.origins import location_of
from prefect_builders.incremental.reads.active_guard import (
    OUR_MODULES,
    Guard,
    current_guard,
    frames_from,
    module_of,
    started_for,
    under,
)
from prefect_builders.stores import is_store

STORE_MODULES = (OUR_MODULES, "maggma.")
_IMPORT_MODULES = ("importlib._bootstrap", "_frozen_importlib", "zipimport")


class UsersCall(NamedTuple):
    """A call by the user's code that has led to a read.

    Attributes
    ----------
    caller : frame
        The user's code.
    library : frame, optional
        The library's function that it called. None if it made the read itself.
    """

    caller: FrameType
    library: FrameType | None

    @property
    def line(self) -> str:
        """Where the call is, for a message."""
        if is_submitted_call(self.caller):
            return "in a thread pool"
        return f"at {self.caller.f_code.co_filename}:{self.caller.f_lineno}"


def users_call(guard: Guard, innermost: FrameType) -> UsersCall | None:
    """Return the call behind a read. None if the engine, a store or an import reads for itself."""
    library = None
    for frame in frames_from(innermost):
        if is_submitted_call(frame):
            return UsersCall(frame, library)
        if module_of(frame).startswith((*STORE_MODULES, *_IMPORT_MODULES)):
            return None
        if guard.origins.is_users(location_of(frame.f_globals)):
            return None if is_inside_a_store(frame) else UsersCall(frame, library)
        library = frame
    return None


def is_inside_a_store(innermost: FrameType) -> bool:
    """Say whether the code is running for a method of a store, which may be the user's own."""
    for frame in frames_from(innermost):
        if module_of(frame).startswith(OUR_MODULES):
            return False
        if is_store(owner := first_argument(frame)) and is_method_of(owner, frame):
            return True
    return False


def is_method_of(owner: Any, frame: FrameType) -> bool:
    """Say whether the frame's code is defined in the class of `owner`, or in a base class."""
    defined_in = frame.f_code.co_qualname.split(".")[:-1]
    return any(kind.__name__ in defined_in for kind in type(owner).__mro__)


def first_argument(frame: FrameType) -> Any:
    """Return the first argument of the frame's function, which in a method is `self`."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def is_submitted_call(frame: FrameType) -> bool:
    """Say whether the frame stands for a call that the user's code gave to a thread pool."""
    return frame.f_code is _call_submitted.__code__


def _call_submitted(guard: Guard, call: Callable[[], Any]) -> Any:
    """Run a call in a pool's thread, under the guard of the code that submitted it."""
    with under(guard):
        return call()


@functools.cache
def follow_threads() -> None:
    """Wrap `Thread.start` and `ThreadPoolExecutor.submit`, once in each process.

    A thread or a pooled call that the user's code starts then runs under that code's guard.
    """
    start = threading.Thread.start
    submit = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_guarded(thread: threading.Thread) -> None:
        guard = current_guard()
        if guard and users_call(guard, sys._getframe(1)):
            started_for[thread] = id(guard.builder)
        start(thread)

    @functools.wraps(submit)  # type: ignore[arg-type]
    def submit_guarded(
        pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        guard = current_guard()
        if guard and users_call(guard, sys._getframe(1)):
            call = functools.partial(function, *args, **kwargs)
            return submit(pool, _call_submitted, guard, call)
        return submit(pool, function, *args, **kwargs)

    threading.Thread.start = start_guarded  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_guarded  # type: ignore[method-assign, assignment]
