"""Results on their way to the target, flushed by count, by size and by age."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context

from prefect_builders import limits
from prefect_builders.engine.template.messages import ItemResult


class Outbox:
    """While it is entered, full or old batches are written, by a thread if `threaded`.

    A batch whose write fails is kept, and the outbox is `blocked` until `flush` gets it through.
    With `in_turn`, the thread has a full batch to itself: no result is added until it is written.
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
        self._write, self._size, self._threaded, self._in_turn = write, size, threaded, in_turn
        self._seconds = seconds
        self._filling: list[ItemResult] = []
        self._sending: list[ItemResult] = []
        self._bytes = 0
        self._due = 0.0
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._open = False

    def __enter__(self) -> None:
        self._open = True
        if self._threaded:
            self._thread = threading.Thread(target=copy_context().run, args=[self._keep_sending])
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()
        if self._threaded:
            self._thread.join()

    def add(self, result: ItemResult, urgent: bool = False) -> None:
        with self._lock:
            if not self._filling:
                self._due = time.monotonic() + self._seconds
            self._filling.append(result)
            for row in result.output.rows:
                self._bytes += len(row.data)
            full = urgent or len(self._filling) >= self._size or self._bytes >= limits.BATCH_BYTES
            if full and self._threaded:
                self._due = 0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.blocked or not self._filling)
                if urgent or self._in_turn:
                    self._changed.wait_for(lambda: self.blocked or not self._sending)
        if not self._threaded:
            self.send_if_due(full)

    def send_if_due(self, full: bool = False) -> None:
        """Write an old batch, if there is no thread to do that."""
        is_due = self._filling and (full or time.monotonic() >= self._due)
        if is_due and not (self._threaded or self.blocked):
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

    def _take(self) -> None:
        self._sending, self._filling, self._bytes = self._filling, [], 0

    def _send(self) -> None:
        try:
            self._write(self._sending)
            self._sending = []
        except Exception as error:  # noqa: BLE001 - `flush` raises it
            self._error, self.blocked = error, True

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                while self._open and not (self._filling and time.monotonic() >= self._due):
                    self._changed.wait(self._seconds / 4)
                if self.blocked or not self._open:
                    return
                self._take()
                self._changed.notify_all()
            self._send()
