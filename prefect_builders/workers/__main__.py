"""The worker process: runs the calls that its supervisor sends, in its main thread.

`WorkerProcess`, in `process.py`, starts it with three file descriptors: the pipe for messages, the
*lifeline*, which is a pipe that closes when the supervisor dies, and the shared memory that says
which item the worker is on.
"""

from __future__ import annotations

import fcntl
import logging
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from prefect_builders import withholding
from prefect_builders.stores.secrets import redact
from prefect_builders.workers.context import WorkerContext
from prefect_builders.workers.current_item import CurrentItem
from prefect_builders.workers.faults import explain
from prefect_builders.workers.messages import MessageKind
from prefect_builders.workers.pickling import dumps_for_supervisor
from prefect_builders.workers.store_proxies import Proxy
from prefect_builders.workers.tuning import tune_process


class SupervisorPipe(logging.Handler):
    """The pipe to the supervisor. Any thread may use it, and log records travel on it too."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.pipe = Connection(descriptor)
        self._in_use = threading.RLock()

    def send(self, kind: MessageKind, payload: Any) -> None:
        data = dumps_for_supervisor((kind, payload))
        with self._in_use:
            self.pipe.send_bytes(data)

    def request(self, *question: Any) -> bytes:
        """Ask the supervisor's `StoreServer`, and wait for its answer."""
        with self._in_use:
            self.send(MessageKind.REQUEST, question)
            return self.pipe.recv_bytes()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.send(MessageKind.LOG, (record.name, record.levelno, redact(self.format(record))))
        except Exception:  # noqa: BLE001 - as in every logging handler
            self.handleError(record)


def die_with_supervisor(lifeline: int) -> None:
    """End this process group when the supervisor's end of the pipe closes, however it died."""
    if hasattr(fcntl, "F_SETSIG"):
        # On Linux the kernel does it, so it works even while a C call holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)  # Nothing is ever written, so this returns only when it closes.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def main(pipe: int, lifeline: int, current_item: int) -> None:
    """Serve calls until the supervisor closes the pipe. The arguments are file descriptors."""
    for descriptor in (pipe, lifeline, current_item):
        os.set_inheritable(descriptor, False)
    die_with_supervisor(lifeline)
    tune_process()
    supervisor = SupervisorPipe(pipe)
    import_path, levels, withholding_state, payload = supervisor.pipe.recv()
    withholding.adopt(withholding_state)
    sys.path[:] = import_path
    logging.getLogger().addHandler(supervisor)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    Proxy.request = supervisor.request
    context = WorkerContext(
        lambda: pickle.loads(payload),
        lambda note: supervisor.send(MessageKind.NOTE, note),
        CurrentItem(current_item),
    )
    with context.at_exit:
        while True:
            message = supervisor.pipe.recv_bytes()
            try:
                function, arguments = pickle.loads(message)
                supervisor.send(MessageKind.RESULT, function(context, *arguments))
            except (Exception, SystemExit) as error:  # noqa: BLE001
                supervisor.send(MessageKind.ERROR, explain(error))
            context.current_item.end()


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except (EOFError, ConnectionError):
        sys.exit()  # The supervisor has no more work.
