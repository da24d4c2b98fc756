"""The decorator `@cached`.

    decorator.py   wraps a helper, and makes a plain call outside a run
    session.py     answers its calls during a chunk, from the cache or by calling it
    values.py      encodes its arguments and results
    files.py       follows the files that it reads
    entries.py     stores its results, and uses.py which items have used them

`incremental/fingerprint/helpers.py` finds the code and the values that decide its results.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, overload

from prefect_builders.calls.function import is_async
from prefect_builders.calls.helpers.session import session_for
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.helpers import MARKER, Helper
from prefect_builders.incremental.reads.active_guard import current_guard

F = TypeVar("F", bound=Callable[..., Any])
Version = str | int | float | None


@overload
def cached(function: F, /) -> F: ...


@overload
def cached(*, version: Version = None, untracked: Sequence[str] = ()) -> Callable[[F], F]: ...


def cached(
    function: F | None = None, /, *, version: Version = None, untracked: Sequence[str] = ()
) -> F | Callable[[F], F]:
    """Keep a helper's results beside the builder's target, so that no call is paid for twice.

    A result is known by the arguments and by the helper's own fingerprint, so an edit of the code
    around the helper repeats none of its calls. Outside a template's run it is a plain call.

    Parameters
    ----------
    function : function or method
        It may be async. Its arguments and its result must be data, such as text, lists or models.
    version : str or number, optional
        Stands in for the helper's code. Its calls are then repeated only when you change this.
    untracked : list of str, optional
        The arguments, variables and attributes that decide no result, such as a client.
    """
    if not isinstance(version, Version):
        raise ConfigurationError(f"version must be a text or a number, not {version!r}.")
    if isinstance(untracked, str) or not all(isinstance(name, str) for name in untracked):
        raise ConfigurationError(f'untracked must list names, as in ["client"], not {untracked!r}.')

    def decorate(function: F) -> F:
        helper = _mark_as_helper(function, version, frozenset(untracked))
        wrapper = _async_wrapper(helper) if is_async(function) else _plain_wrapper(helper)
        return cast(F, functools.wraps(function)(wrapper))

    return decorate if function is None else decorate(function)


def _mark_as_helper(
    call: Callable[..., Any], version: Version, untracked: frozenset[str]
) -> Helper:
    """Note on the user's function that it is cached, which is how a fingerprint finds that out."""
    function = source_code.function_behind(call)
    if function is None or not callable(call) or inspect.ismethod(call):
        raise ConfigurationError(
            f"@cached goes on a function or a method that you define, and was given {call!r}. "
            "Write a function that makes the call. A version is given as @cached(version=...)."
        )
    name = function.__qualname__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{name} is @cached, so it cannot yield. Have it return a list.")
    if MARKER in vars(function):
        raise ConfigurationError(f"{name} is @cached twice. Apply it once, where it is defined.")
    source_code.remember(function)
    is_made_by_a_run = "<locals>" in name and current_guard() is not None
    helper = Helper(name, call, version, untracked, is_made_by_a_run)
    vars(function)[MARKER] = helper
    # A fingerprint counts a function's plain attributes, so a new version rebuilds the items.
    if version is not None:
        vars(function)["cached_version"] = version
    return helper


def _plain_wrapper(helper: Helper) -> Callable[..., Any]:
    def call_helper(*args: Any, **kwargs: Any) -> Any:
        if session := session_for(helper):
            return session.call(helper, args, kwargs)
        return helper.call(*args, **kwargs)

    return call_helper


def _async_wrapper(helper: Helper) -> Callable[..., Any]:
    async def call_helper(*args: Any, **kwargs: Any) -> Any:
        if session := session_for(helper):
            return await session.call_async(helper, args, kwargs)
        return await helper.call(*args, **kwargs)

    return call_helper
