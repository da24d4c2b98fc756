"""The supervisor's handle on one worker: call it, watch the clock, kill it."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Protocol, TypeVar

from prefect_builders import withholding
from prefect_builders.errors import Cancelled, WorkerLost
from prefect_builders.workers import current_item
from prefect_builders.workers.context import WorkerContext
from prefect_builders.workers.messages import MessageKind
from prefect_builders.workers.pickling import PickledPayload

T = TypeVar("T")
POLL_SECONDS = 0.05
GRACE_SECONDS = 2.0
"""How long a worker may take to exit by itself before it is killed."""

# Not `-m`, which would put the working folder, and any `random.py` in it, ahead of the library.
_START = (
    f"import runpy, sys; sys.path.append({str(Path(__file__).parents[2])!r});"
    "runpy.run_module('prefect_builders.workers', run_name='__main__')"
)


@dataclass(frozen=True)
class Supervision:
    """What the supervisor watches for during a call.

    Attributes
    ----------
    item_timeout, chunk_timeout : float, optional
        The seconds that one item, and the whole chunk, may take. 0 or None is no limit.
    since : float
        When the chunk began, by `time.monotonic`.
    on_note : callable
        It is given each note that the worker sends.
    """

    item_timeout: float | None = None
    chunk_timeout: float | None = None
    since: float = 0.0
    on_note: Callable[[Any], None] = lambda note: None


class Worker(Protocol):
    """Runs `function(context, *arguments)` and returns its result."""

    prepared: object
    """The caller's own record of what it has set up on this worker."""

    def call(self, function: Callable[..., T], *arguments: Any, supervision: Supervision) -> T: ...


class LocalWorker:
    """A worker that is just the calling thread. Nothing is pickled, and nothing can be killed."""

    def __init__(self, payload: Any) -> None:
        self.prepared: object = None
        self._context = WorkerContext(
            lambda: payload, lambda note: None, current_item.CurrentItem(), connected=True
        )

    def call(self, function: Callable[..., T], *arguments: Any, supervision: Supervision) -> T:
        self._context.notify = supervision.on_note
        return function(self._context, *arguments)


class WorkerProcess:
    """A new interpreter in a process group of its own, so that a kill takes its children too.

    `subprocess` starts it because `multiprocessing` would import the user's script again, and
    refuses to start anything from a daemonic process such as a Dask worker.
    """

    def __init__(self, pickled: PickledPayload, log_levels: dict[str, int]) -> None:
        self.prepared: object = None
        self._set_payload(pickled, log_levels)
        self._cancelled = False
        self._reaping = threading.Lock()
        self._pipe, far_end = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        with far_end, lifeline, tempfile.TemporaryFile() as shared:
            shared.truncate(current_item.SIZE)
            self._current_item = current_item.CurrentItem(shared.fileno())
            descriptors = [far_end.fileno(), lifeline.fileno(), shared.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=pickled.environment,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def _set_payload(self, pickled: PickledPayload, log_levels: dict[str, int]) -> None:
        """Prepare the message that goes ahead of the first call."""
        self._pickled = pickled
        setup = (sys.path, log_levels, withholding.state_for_worker(), pickled.data)
        self._setup: bytes | None = pickle.dumps(setup)

    @property
    def alive(self) -> bool:
        return not self._pipe.closed and self._process.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, supervision: Supervision) -> T:
        """Run `function(context, *arguments)` in the worker, and return its result or raise.

        Raises `WorkerLost` if the process dies or a timeout passes.
        """
        message = self._pickled.dumps((function, arguments))
        try:
            if self._setup:
                self._pipe.send_bytes(self._setup)
                self._setup = None
            self._pipe.send_bytes(message)
            kind, payload = self._await_answer(supervision)
        except (EOFError, OSError):
            raise self._lost() from None
        except BaseException:
            self.kill()  # Its answer would otherwise be taken for that of the next call.
            raise
        if kind is MessageKind.ERROR:
            raise payload
        result: T = payload
        return result

    def _await_answer(self, supervision: Supervision) -> tuple[MessageKind, Any]:
        """Handle the worker's messages until one of them is the call's result or error."""
        while True:
            if self._pipe.poll(POLL_SECONDS):
                kind, payload = pickle.loads(self._pipe.recv_bytes())
                if kind is MessageKind.NOTE:
                    supervision.on_note(payload)
                elif kind is MessageKind.LOG:
                    name, level, text = payload
                    logging.getLogger(name).log(level, "%s", text)
                elif kind is MessageKind.REQUEST:
                    self._pipe.send_bytes(self._pickled.store_server.serve(*payload))
                else:
                    return kind, payload
            elif not self.alive:  # A child that it forked can keep the pipe open.
                raise EOFError
            self._check_deadlines(supervision)

    def _check_deadlines(self, supervision: Supervision) -> None:
        """Raise `WorkerLost` if the current item, or the whole chunk, has run out of time."""
        now = time.monotonic()
        item = self._current_item.read()
        timeout = supervision.item_timeout
        is_late = item and timeout and now > item.started + timeout
        # The item is read twice, as the worker may have been writing it the first time.
        if item and is_late and item == self._current_item.read():
            raise WorkerLost(f"timed out after {timeout:g} s", item.position, item.label)
        if supervision.chunk_timeout and now > supervision.since + supervision.chunk_timeout:
            raise WorkerLost(f"the chunk timed out after {supervision.chunk_timeout:g} s")

    def _lost(self) -> Exception:
        """Make sure that the process has ended, and return the error that says how it did."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        self.kill()
        if self._cancelled:
            return Cancelled("the run was stopped")
        reason = f"the worker process {_how_it_ended(self._process.returncode)}"
        if item := self._current_item.read():
            return WorkerLost(reason, item.position, item.label)
        return WorkerLost(reason)

    def cancel(self) -> None:
        """Kill the process from another thread. The call in progress raises `Cancelled`."""
        self._cancelled = True
        self._end_group()

    def dismiss(self) -> None:
        """Let an idle worker start to exit by itself, so that the user's files are flushed."""
        self._pipe.close()

    def kill(self, grace: float = 0) -> None:
        """Kill the process and its children, after giving it `grace` seconds to exit by itself."""
        was_never_used = self._setup is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if was_never_used else grace)
        self._end_group()
        self._pipe.close()

    def _end_group(self) -> None:
        """Kill the worker's process group, and wait for the worker to be gone."""
        with self._reaping:
            if not self._lifeline.closed:  # Only once, as the id is free for reuse afterwards.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                self._lifeline.close()


def _how_it_ended(status: int) -> str:
    """Put a process's return code into words. A negative code is the number of a signal."""
    if status >= 0:
        return f"exited with status {status}"
    number = -status
    how = f"was killed by signal {number} ({signal.strsignal(number)})"
    if number == signal.SIGKILL:
        how += ", perhaps for lack of memory"
    return how
