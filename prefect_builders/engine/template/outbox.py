"""Results on their way to the target. A batch is written when it is full, large or old.

`TemplateJob` adds each result to an `Outbox`. The outbox holds two batches: one that is being
filled, and one that is being written, usually by a thread while the worker goes on.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context

from prefect_builders import limits
from prefect_builders.engine.template.messages import ItemResult

CHECKS_PER_WAIT = 4
"""How often the thread looks at a batch's age, during the time that the batch may wait."""


class Outbox:
    """Collects results into batches, and writes them while it is entered as a context.

    A batch whose write fails is kept, and the outbox is `blocked` until `flush` gets it through.

    Parameters
    ----------
    size, seconds
        The most results in a batch, and the longest that one of them waits.
    threaded : bool
        Whether a thread writes the batches. Otherwise `add` and `send_if_due` do.
    in_turn : bool
        Whether `add` waits until that thread has written a full batch.
    """

    def __init__(
        self,
        write: Callable[[Sequence[ItemResult]], None],
        size: int,
        seconds: float,
        *,
        threaded: bool,
        in_turn: bool,
    ) -> None:
        self.blocked = False
        self._write = write
        self._size = size
        self._seconds = seconds
        self._threaded = threaded
        self._in_turn = in_turn
        self._filling: list[ItemResult] = []
        self._filling_bytes = 0
        self._due = 0.0
        self._sending: list[ItemResult] = []
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._is_open = False
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        self._is_open = True
        if self._threaded:
            self._thread = threading.Thread(target=copy_context().run, args=[self._keep_sending])
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        if self._thread:
            self._thread.join()

    def add(self, result: ItemResult, urgent: bool = False) -> None:
        """Add a result to the batch. If it is `urgent`, wait until the batch has been written."""
        with self._lock:
            if not self._filling:
                self._due = time.monotonic() + self._seconds
            self._filling.append(result)
            for row in result.output.rows:
                self._filling_bytes += len(row.data)
            is_full = len(self._filling) >= self._size or self._filling_bytes >= limits.BATCH_BYTES
            if is_full or urgent:
                self._due = 0
                if self._threaded:
                    self._hand_to_thread(until_written=urgent or self._in_turn)
        if not self._threaded:
            self.send_if_due()

    def _hand_to_thread(self, until_written: bool) -> None:
        """Wait until the thread has taken the batch. The caller holds the lock."""
        self._changed.notify_all()
        self._changed.wait_for(lambda: self.blocked or not self._filling)
        if until_written:
            self._changed.wait_for(lambda: self.blocked or not self._sending)

    def send_if_due(self) -> None:
        """Write a batch that is full or old, if there is no thread to do that."""
        if not self._threaded and not self.blocked and self._is_due():
            self._take()
            self._send()

    def flush(self) -> None:
        """Write all that is waiting. A write that failed meanwhile counts as the first try."""
        if error := self._error:
            self._error = None
            raise error
        while self._sending or self._filling:
            if not self._sending:
                self._take()
            self._write(self._sending)
            self._sending = []
        self.blocked = False

    def _is_due(self) -> bool:
        return bool(self._filling) and time.monotonic() >= self._due

    def _take(self) -> None:
        """Make the batch that was being filled the one to write, and begin an empty one."""
        self._sending = self._filling
        self._filling = []
        self._filling_bytes = 0

    def _send(self) -> None:
        """Write the taken batch. If that fails, keep the batch and the error for `flush`."""
        try:
            self._write(self._sending)
            self._sending = []
        except Exception as error:  # noqa: BLE001 - `flush` raises it
            self._error = error
            self.blocked = True

    def _keep_sending(self) -> None:
        """Write each batch when it is due, until the outbox is left or a write fails."""
        while True:
            with self._changed:
                self._changed.notify_all()  # `add` may be waiting for the last write.
                while self._is_open and not self._is_due():
                    self._changed.wait(self._seconds / CHECKS_PER_WAIT)
                if self.blocked or not self._is_open:
                    return
                self._take()
                self._changed.notify_all()
            self._send()
