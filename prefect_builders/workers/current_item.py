"""A few shared bytes that say which item a worker is on. They stay readable after its death."""

from __future__ import annotations

import mmap
import struct
import time
from typing import NamedTuple

SIZE = 256
_HEADER = struct.Struct("=dqB")
"""When the item began, or 0 for no item; its position; and the length of the label that follows."""
_MAX_LABEL_BYTES = 199
_STARTED = struct.Struct("=d")


class StartedItem(NamedTuple):
    """The item that a worker is on. `started` is a reading of `time.monotonic`."""

    started: float
    position: int
    label: str


class CurrentItem:
    """A worker writes this around each item, and its supervisor reads it.

    `descriptor` is that of the file that the two share. Without one, the memory is private.
    """

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)

    def begin(self, position: int, label: str = "", since: float = 0) -> float:
        """Announce an item, and return the time at which its `timeout` starts to count."""
        length = self._write_label(label) if label else 0
        started = since or time.monotonic()
        _HEADER.pack_into(self._memory, 0, started, position, length)
        return started

    def _write_label(self, label: str) -> int:
        encoded = label.encode(errors="replace")[:_MAX_LABEL_BYTES]
        self._memory[_HEADER.size : _HEADER.size + len(encoded)] = encoded
        return len(encoded)

    def end(self) -> None:
        """Announce that the worker is on no item, so that no item's `timeout` is counting."""
        _STARTED.pack_into(self._memory, 0, 0.0)

    def read(self) -> StartedItem | None:
        started, position, length = _HEADER.unpack_from(self._memory)
        if not started:
            return None
        label = self._memory[_HEADER.size : _HEADER.size + length]
        return StartedItem(started, position, label.decode(errors="ignore"))
