"""Talking to the Prefect server so that a build never waits for one that is gone.

Prefect's client retries each request for a minute or more. So our requests are made in threads,
and we wait for them only while the server answers at all.
"""

from __future__ import annotations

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


class _Health:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._silent_since: float | None = None
        self._asked = -POLL_SECONDS

    def is_lost(self) -> bool:
        with self._lock:
            if (now := time.monotonic()) - self._asked >= POLL_SECONDS:
                # Having waited once, do not wait as long for each further request.
                answers = _answers(1.0 if self._long_silent() else PATIENCE_SECONDS)
                self._silent_since = None if answers else self._silent_since or now
                self._asked = time.monotonic()
            return self._long_silent()

    def _long_silent(self) -> bool:
        since = self._silent_since
        return since is not None and time.monotonic() - since >= PATIENCE_SECONDS


@cache
def _health_of(url: str | None) -> _Health:
    return _Health()


def _answers(timeout: float) -> bool:
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": timeout}, sync_client=True) as client,
    ):
        error = client.api_healthcheck()
    # A proxy answers for a dead server with a status of 500 or more.
    return not error or (isinstance(error, HTTPStatusError) and error.response.status_code < 500)


def is_lost() -> bool:
    return _health_of(get_current_settings().api.url).is_lost()


def wait_unless_lost(event: threading.Event) -> bool:
    """Wait for something that needs the server. False if the server is lost first."""
    while not event.wait(0.5):
        if is_lost():
            return event.is_set()
    return True


def in_background(call: Callable[[], T], ended: threading.Event | None = None) -> Future[T]:
    """Call it in a thread that shares this one's run, and that does not keep the process alive."""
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


def save(what: str, requests: Callable[[SyncPrefectClient], object]) -> None:
    """Make requests that the build can do without. If they fail, that is only logged."""

    def call() -> None:
        with get_client(sync_client=True) as client:
            requests(client)

    future = in_background(call, ended := threading.Event())
    if not wait_unless_lost(ended):
        get_run_logger().info("Prefect does not answer, so %s was not saved.", what)
        return
    try:
        future.result()
    except (HTTPError, ObjectNotFound) as error:
        get_run_logger().warning("Prefect could not save %s: %s", what, error)


@contextmanager
def repeating(action: Callable[[], object], pause: Callable[[], float]) -> Iterator[None]:
    """Do something over and over in a thread, which is not waited for at the end."""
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
    context = FlowRunContext.get()
    assert context and context.flow_run, "builds are called from a flow"  # noqa: PT018
    return context.flow_run


def run_client() -> SyncPrefectClient:
    """The client of the flow run in progress, which keeps its connection open."""
    context = FlowRunContext.get()
    assert context and isinstance(context.client, SyncPrefectClient)  # noqa: PT018
    return context.client


def is_cancelled() -> bool:
    """A deployment's runner signals its flow, but nothing tells a flow started by hand."""
    state = run_client().read_flow_run(this_run().id).state
    return bool(state and (state.is_cancelling() or state.is_cancelled()))
