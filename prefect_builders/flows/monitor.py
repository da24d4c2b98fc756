"""A thread that shows a run's progress, and stops the run if it is cancelled."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from uuid import UUID

from httpx import HTTPError
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from prefect_builders.engine.run import Run

DISPLAY_SECONDS = 0.2
SERVER_SECONDS = 3.0

Display = Callable[[str, int, int | None], None]
display: ContextVar[Display | None] = ContextVar("display", default=None)
"""Set it to be told the builder's name, the work done and the work in all, as a run goes on."""


class Monitor:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._stop = threading.Event()
        self._artifact: UUID | None = None
        self._thread = threading.Thread(target=copy_context().run, args=[self._watch], daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        self._thread.join(SERVER_SECONDS if failure else None)  # Ctrl-C must not wait on a server

    def _watch(self) -> None:
        show, due, stopped = display.get(), 0.0, False
        while not stopped:
            stopped = self._stop.wait(DISPLAY_SECONDS)
            done, total = self.run.progress()
            if show and total != 0:
                show(self.run.name, done, total)
            if stopped or time.monotonic() > due:
                # A server that is away, or a client closed by now, must not fail a build.
                with suppress(HTTPError, ObjectNotFound, RuntimeError):
                    self._publish(done, total or (done if stopped else None))
                    if not stopped and is_cancelled():
                        self.run.cancel()
                due = time.monotonic() + SERVER_SECONDS

    def _publish(self, done: int, total: int | None) -> None:
        if not (total or done):
            return
        percent = min(100.0, 100 * done / total) if total else 0.0
        words = f"{done:,} of {total:,}" if total else f"{done:,} done"
        context = FlowRunContext.get()
        assert context and context.flow_run  # noqa: PT018
        with get_client(sync_client=True) as client:
            if self._artifact:
                client.update_artifact(
                    self._artifact, ArtifactUpdate(data=percent, description=words)
                )
            else:
                bar = ArtifactCreate(
                    type="progress",
                    data=percent,
                    description=words,
                    flow_run_id=context.flow_run.id,
                )
                self._artifact = client.create_artifact(bar).id


def is_cancelled() -> bool:
    """A deployment's runner signals its flow, but nothing tells a flow started by hand."""
    context = FlowRunContext.get()
    if not (context and context.flow_run):
        return False
    state = context.client.read_flow_run(context.flow_run.id).state  # type: ignore[union-attr]
    return bool(state and (state.is_cancelling() or state.is_cancelled()))
