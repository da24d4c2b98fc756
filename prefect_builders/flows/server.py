"""Talking to the Prefect server so that a build never waits for one that is gone.

Prefect's client retries each request for a minute or more. So our requests are made in threads,
and we wait for them only while the server answers at all.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache
from typing import TypeVar

from httpx import HTTPError, HTTPStatusError
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_run_logger
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

T = TypeVar("T")
PATIENCE_SECONDS = 10.0
"""A server that has been silent for this long counts as lost, until it answers again."""
POLL_SECONDS = 3.0
_QUICK_CHECK_SECONDS = 1.0
_WAIT_STEP_SECONDS = 0.5


class _Health:
    """Tracks whether one server answers. It asks the server at most once in `POLL_SECONDS`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._silent_since: float | None = None
        self._last_asked = -math.inf

    def is_lost(self) -> bool:
        with self._lock:
            if time.monotonic() - self._last_asked >= POLL_SECONDS:
                self._ask()
            return self._is_long_silent()

    def _ask(self) -> None:
        asked_at = time.monotonic()
        # Having waited once, do not wait as long for each further request.
        timeout = _QUICK_CHECK_SECONDS if self._is_long_silent() else PATIENCE_SECONDS
        if _answers(timeout):
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = asked_at
        self._last_asked = time.monotonic()

    def _is_long_silent(self) -> bool:
        since = self._silent_since
        return since is not None and time.monotonic() - since >= PATIENCE_SECONDS


@cache
def _health_of(url: str | None) -> _Health:
    """Return the one `_Health` that this process keeps for the server at this address."""
    return _Health()


def _answers(timeout: float) -> bool:
    """Say whether the server answers a health check, with no retry, within the timeout."""
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": timeout}, sync_client=True) as client,
    ):
        error = client.api_healthcheck()
    # A proxy answers for a dead server with a status of 500 or more.
    return not error or (isinstance(error, HTTPStatusError) and not error.response.is_server_error)


def is_lost() -> bool:
    """Say whether the configured server has been silent for `PATIENCE_SECONDS`."""
    return _health_of(get_current_settings().api.url).is_lost()


def wait_unless_lost(event: threading.Event) -> bool:
    """Wait for an event that needs the server. Return False if the server is lost first."""
    while not event.wait(_WAIT_STEP_SECONDS):
        if is_lost():
            return event.is_set()
    return True


def in_background(call: Callable[[], T], ended: threading.Event | None = None) -> Future[T]:
    """Make a call in a thread that shares this flow run, and set `ended` when it is over.

    The thread does not keep the process alive.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - whoever asks for the result gets it
            future.set_exception(error)
        if ended:
            ended.set()

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


def save(what: str, requests: Callable[[SyncPrefectClient], T]) -> T | None:
    """Make requests that the build can do without. If they fail, log that and return None."""

    def call() -> T:
        with get_client(sync_client=True) as client:
            return requests(client)

    ended = threading.Event()
    future = in_background(call, ended)
    if not wait_unless_lost(ended):
        get_run_logger().info("Prefect does not answer, so %s was not saved.", what)
        return None
    try:
        return future.result()
    except (HTTPError, ObjectNotFound) as error:
        get_run_logger().warning("Prefect could not save %s: %s", what, error)
        return None


@contextmanager
def repeating(action: Callable[[], object], pause: Callable[[], float]) -> Iterator[None]:
    """Repeat an action in a thread, `pause()` seconds apart, until the block ends.

    The end of the block does not wait for an action that is in progress.
    """
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(pause()):
            # A server that is away, or a client closed by now, must not fail a build.
            with suppress(HTTPError, ObjectNotFound, RuntimeError):
                action()

    in_background(repeat)
    try:
        yield
    finally:
        stopped.set()


def this_run() -> FlowRun:
    """Return the flow run in progress, as it was when it started."""
    context = FlowRunContext.get()
    assert context and context.flow_run, "builds are called from a flow"  # noqa: PT018
    return context.flow_run


def run_client() -> SyncPrefectClient:
    """Return the client of the flow run in progress, which keeps its connection open."""
    context = FlowRunContext.get()
    assert context and isinstance(context.client, SyncPrefectClient)  # noqa: PT018
    return context.client


def is_cancelled() -> bool:
    """Ask the server whether this run was cancelled. No signal reaches a run started by hand."""
    state = run_client().read_flow_run(this_run().id).state
    return bool(state and (state.is_cancelling() or state.is_cancelled()))
