"""Showing a run's progress, and stopping the run if it is cancelled."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.logging import get_run_logger

from prefect_builders.engine.local import DISPLAY_SECONDS, Display
from prefect_builders.engine.run import Run
from prefect_builders.errors import Cancelled
from prefect_builders.flows import server

LOG_SECONDS = 30.0

display: ContextVar[Display | None] = ContextVar("display", default=None)
"""Set it to be told the builder's name, the work done and the work in all, as a run goes on."""

_monitored: set[Run] = set()


@contextmanager
def monitoring(run: Run) -> Iterator[None]:
    """Keep the terminal's bar, the UI's bar and the logs up with a run that has been planned."""
    bar, show, logger = _ProgressBar(run), display.get(), get_run_logger()

    def draw() -> None:
        done, total = run.progress()
        if show and total != 0:
            show(run.name, done, total)

    def poll() -> None:
        if server.is_cancelled():
            run.cancel()
        bar.update(server.run_client())

    def log() -> None:
        logger.info(
            "%s: %s, %s built.", run.name, in_words(*run.progress()), f"{run.built_so_far():,}"
        )

    logger.info("The plan for %s: %s.", run.name, run.outline())
    _monitored.add(run)
    try:
        # Builders that run side by side take turns, so that the rate of requests stays the same.
        with (
            server.repeating(draw, lambda: DISPLAY_SECONDS),
            server.repeating(poll, lambda: server.POLL_SECONDS * max(len(_monitored), 1)),
            server.repeating(log, lambda: LOG_SECONDS * max(len(_monitored) / 10, 1)),
        ):
            yield
    except BaseException as error:
        words = f"{run.built_so_far():,} built"
        logger.info("%s stopped with %s. What was written stays.", run.name, words)
        if isinstance(error, Cancelled):
            raise Cancelled(f"{error}, with {words}") from None
        raise
    finally:
        _monitored.discard(run)
    draw()
    server.save("the progress bar", lambda client: bar.update(client, finished=True))


def in_words(done: int, total: int | None) -> str:
    return f"{done:,} of {total:,} done" if total else f"{done:,} done"


class _ProgressBar:
    """The progress artifact."""

    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, threading.Lock()
        self._id: UUID | None = None
        self._shown: tuple[int, int | None] = (0, 0)

    def update(self, client: SyncPrefectClient, finished: bool = False) -> None:
        with self._lock:
            done, total = self._run.progress()
            total = total or self._shown[1] or (done if finished else None)
            if not (total or done) or (done, total) == self._shown:
                return
            percent, words = min(100 * done / total, 100.0) if total else 0.0, in_words(done, total)
            if self._id:
                client.update_artifact(self._id, ArtifactUpdate(data=percent, description=words))
            else:
                run = server.this_run().id
                bar = ArtifactCreate(
                    type="progress", data=percent, description=words, flow_run_id=run
                )
                self._id = client.create_artifact(bar).id
            self._shown = done, total
