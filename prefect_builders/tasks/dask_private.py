"""All that we use of Dask beyond its public interface, which a new version may change.

A chunk on a Dask worker must stop once its run was cancelled or killed. Dask gives a task no
way to ask, so we read `worker.state.tasks`, the worker's own record.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.2


@contextmanager
def when_abandoned(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` if Dask cancels the current task. Outside a Dask task, do nothing.

    Dask records that no one waits for a task any more, but it cannot interrupt the task's thread.
    """
    is_abandoned = _dask_check()
    finished = threading.Event()

    def watch(check: Callable[[], bool]) -> None:
        while not check():
            if finished.wait(POLL_SECONDS):
                return
        stop()

    if is_abandoned:
        threading.Thread(target=watch, args=[is_abandoned], daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _dask_check() -> Callable[[], bool] | None:
    """Return a function that says if the current Dask task was cancelled, or None outside one."""
    distributed = sys.modules.get("distributed")
    if not distributed:
        return None
    try:
        worker = distributed.get_worker()
    except ValueError:  # this thread is not one of Dask's
        return None
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: bool(task.state == "cancelled")
