"""The record of the writes to a sink that are under way, or that may not have ended as meant.

A sink and its state cannot be written in one step. So a writer first records its intent, which
names the keys. Outside the recorded keys, the sink holds exactly what the state says.

An intent is *open* while its writer is at work, and is deleted when the write has gone well. It is
left as *ended* if the write failed, or if another writer of one of its keys was at work meanwhile,
because nobody knows which of the two came last. Each is a document of this form:

    intent    a random token
    format    1
    keys      the keys of the rows
    ended     whether the writer will write no more
    at        when the write began
    machine   with `pid`, the writer's process
"""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from prefect_builders.errors import StoreError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.timestamps import to_datetime, utc_now
from prefect_builders.stores.documents.values import Document, equality_keys

FORMAT = 1
SUFFIX = "_intents"
KEY = "intent"
LONGEST_WRITE = timedelta(minutes=5)
"""After this time, a writer that cannot be seen to be dead is assumed to be."""


class Intents:
    """The intents of one sink."""

    def __init__(self, state: Store) -> None:
        self.store = state.sibling(SUFFIX, KEY)

    @contextmanager
    def writing(self, keys: Sequence[Any]) -> Iterator[str]:
        """Hold an intent open while the block writes these keys, and give the intent's token."""
        intent = {
            KEY: secrets.token_hex(8),
            "format": FORMAT,
            "keys": list(keys),
            "ended": False,
            "at": utc_now(),
            "machine": _this_machine(),
            "pid": os.getpid(),
        }
        try:
            self._save(intent)
            yield str(intent[KEY])
        except BaseException:
            with suppress(StoreError):  # It then stays open, as after a kill.
                self._end(intent)
            raise
        if self._was_alone(intent):
            self.store.delete([intent[KEY]])
        else:
            self._end(intent)

    def _was_alone(self, intent: Document) -> bool:
        """Return whether this intent is still open, and no other open one has any of its keys.

        Of two writers that overlap, the one that finishes first sees the other. So one intent of
        the two always stays.
        """
        is_open = False
        keys = set(equality_keys(intent["keys"]))
        for other in self.store.query({"ended": False}):
            if other[KEY] == intent[KEY]:
                is_open = True
            elif not keys.isdisjoint(equality_keys(other["keys"])):
                return False
        return is_open

    def all(self) -> list[Document]:
        """Return every intent. This writes nothing."""
        return list(self.store.query())

    def end_abandoned(self) -> None:
        """End the open intents whose writers have been killed."""
        for intent in list(self.store.query({"ended": False})):
            if _is_abandoned(intent):
                self._end(intent)

    def forget(self, intents: Sequence[Document]) -> None:
        """Delete ended intents, whose keys have since been written again."""
        self.store.delete([intent[KEY] for intent in intents])

    def _end(self, intent: Document) -> None:
        self._save(intent | {"ended": True})

    def _save(self, intent: Document) -> None:
        self.store.put([self.store.encode(intent)])


def _is_abandoned(intent: Document) -> bool:
    if utc_now() - to_datetime(intent["at"]) > LONGEST_WRITE:
        return True
    return intent["machine"] == _this_machine() and not _is_running(intent["pid"])


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True


@cache
def _this_machine() -> str:
    """Return text that is equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        container = Path("/proc/self/ns/pid").readlink()
    except OSError:  # This is not Linux.
        return socket.gethostname()
    return f"{boot}/{container}"
