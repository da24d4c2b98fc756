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
_BUILDERS_AT_USUAL_LOG_RATE = 10

display: ContextVar[Display | None] = ContextVar("display", default=None)
"""Set it to be told the builder's name, the work done and the work in all, as a run goes on."""

_monitored: set[Run] = set()


@contextmanager
def monitoring(run: Run) -> Iterator[None]:
    """Keep the terminal's bar, the UI's bar and the logs up with a run that has been planned."""
    bar = _ProgressBar(run)
    show = display.get()
    logger = get_run_logger()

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
            "%s: %s, %s built.", run.name, _in_words(*run.progress()), f"{run.built_so_far():,}"
        )

    logger.info("The plan for %s: %s.", run.name, run.outline())
    _monitored.add(run)
    try:
        with (
            server.repeating(draw, lambda: DISPLAY_SECONDS),
            server.repeating(poll, _seconds_between_polls),
            server.repeating(log, _seconds_between_logs),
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


def _seconds_between_polls() -> float:
    """Return a pause that keeps the rate of requests the same for any number of builders."""
    return server.POLL_SECONDS * max(len(_monitored), 1)


def _seconds_between_logs() -> float:
    return LOG_SECONDS * max(len(_monitored) / _BUILDERS_AT_USUAL_LOG_RATE, 1)


def _in_words(done: int, total: int | None) -> str:
    return f"{done:,} of {total:,} done" if total else f"{done:,} done"


class _ProgressBar:
    """The artifact that shows a run's progress in the UI."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._artifact_id: UUID | None = None
        self._shown_done = 0
        self._shown_total: int | None = 0

    def update(self, client: SyncPrefectClient, finished: bool = False) -> None:
        """Save the progress, if there is any and it has changed."""
        with self._lock:
            done, total = self._run.progress()
            total = total or self._shown_total or None
            if finished and not total:
                total = done
            unchanged = done == self._shown_done and total == self._shown_total
            if unchanged or not (total or done):
                return
            percent = min(100 * done / total, 100.0) if total else 0.0
            self._save(client, percent, _in_words(done, total))
            self._shown_done = done
            self._shown_total = total

    def _save(self, client: SyncPrefectClient, percent: float, words: str) -> None:
        if self._artifact_id:
            update = ArtifactUpdate(data=percent, description=words)
            client.update_artifact(self._artifact_id, update)
        else:
            run_id = server.this_run().id
            bar = ArtifactCreate(
                type="progress", data=percent, description=words, flow_run_id=run_id
            )
            self._artifact_id = client.create_artifact(bar).id
