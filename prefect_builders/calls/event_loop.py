"""The one event loop of a process. It has its own thread, and lasts as long as the process.

A client that is opened on it therefore serves every later call, and a notebook's loop is no
obstacle.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from prefect_builders.copies import copy_result

T = TypeVar("T")
THREAD_NAME = "prefect-builders event loop"
_starting = threading.Lock()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """Return the loop of this process id. A fork inherits a loop but not its thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD_NAME, daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the loop. It must not raise `SystemExit`, which would end the loop."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(coroutine, _loop_of(os.getpid()))


async def awaited(value: Any) -> Any:
    """Await an awaitable, collect an async generator into a list, or else return the value."""
    if isinstance(value, Awaitable):
        value = await value
    if isinstance(value, AsyncIterator):
        return [copy_result(each) async for each in value]
    return value


def wait_for(value: Any) -> Any:
    """Do what `awaited` does, for a caller that is not async."""
    if type(value) is dict or not isinstance(value, Awaitable | AsyncIterator):
        return value
    if threading.current_thread().name == THREAD_NAME:
        raise RuntimeError("async code cannot call process_item. Await the function itself.")
    future = submit(_caught(value))
    try:
        result, error = future.result()
    finally:
        future.cancel()  # It is still running only after Ctrl-C.
    if error:
        raise error
    return result


async def _caught(value: Any) -> tuple[Any, BaseException | None]:
    """Return the awaited value, or else the exception that would have ended the loop."""
    try:
        return await awaited(value), None
    except (SystemExit, KeyboardInterrupt) as error:
        return None, error
