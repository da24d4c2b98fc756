"""A few shared bytes that say which item a worker is on. They stay readable after its death."""

from __future__ import annotations

import mmap
import struct
import time
from typing import NamedTuple

SIZE = 256
_ITEM = struct.Struct("=dq200p")
_NO_ITEM = bytes(8)


class StartedItem(NamedTuple):
    started: float
    position: int
    label: str


class CurrentItem:
    """Written by the worker around each item, and read by its supervisor."""

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)

    def begin(self, position: int, label: str = "", since: float = 0) -> float:
        """Announce an item, and return the time at which its `timeout` starts to count."""
        now = since or time.monotonic()
        _ITEM.pack_into(
            self._memory, 0, now, position, label.encode(errors="replace") if label else b""
        )
        return now

    def end(self) -> None:
        self._memory[:8] = _NO_ITEM

    def read(self) -> StartedItem | None:
        started, position, label = _ITEM.unpack_from(self._memory)
        return StartedItem(started, position, label.decode(errors="ignore")) if started else None
