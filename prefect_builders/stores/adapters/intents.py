"""The record of the writes to a sink that are under way, or that may not have ended as meant.

A sink and its state cannot be written in one step. So a writer first records its intent, which
names the keys. Outside the recorded keys, the sink holds exactly what the state says.

An intent is *open* while its writer is at work, and is deleted when the write has gone well. It is
left as *ended* if the write failed, or if another writer of one of its keys was at work meanwhile,
because nobody knows which of the two came last. Age never ends an intent, since a write may
stall for any time.

An ended intent is deleted once its keys have been mended, unless its write never landed. The
service may then still hold the request, and apply it after the mending. So that intent *lingers*
for a while, and runs go on sending its keys. Each intent is a document of this form:

    intent    a random token
    format    1
    keys      the keys of the rows
    ended     whether the writer will write no more
    landed    whether the sink and the state both took the write
    lingers   only on an intent that lingers: until when
    at        when the write began
    host      the name of the writer's machine, for messages
    machine   with `pid`, the writer's process
"""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from prefect_builders.errors import StoreError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.timestamps import to_datetime, utc_now
from prefect_builders.stores.documents.values import Document, equality_keys
from prefect_builders.stores.write_checks import repeat_check

FORMAT = 1
SUFFIX = "_intents"
KEY = "intent"
LONGEST_WRITE = timedelta(minutes=5)
"""After this time, an open intent is *overdue*, and the user is asked about its writer."""
LATEST_ARRIVAL = timedelta(minutes=15)
"""How long a service may still apply a request after its sender has given up, or has died."""
WAIT_SECONDS = 30.0
"""How long a release waits for the writes that are under way."""
_POLL_SECONDS = 0.05

_open_here: set[str] = set()
"""The tokens of the intents whose writers are at work in this process."""


class Intents:
    """The intents of one sink."""

    def __init__(self, state: Store) -> None:
        self._state = state
        self.store = state.sibling(SUFFIX, KEY)

    @contextmanager
    def writing(self, keys: Sequence[Any]) -> Iterator[str]:
        """Hold an intent open while the block writes these keys, and give the intent's token."""
        token = secrets.token_hex(8)
        intent = {
            KEY: token,
            "format": FORMAT,
            "keys": list(keys),
            "ended": False,
            "landed": False,
            "at": utc_now(),
            "host": socket.gethostname(),
            "machine": _this_machine(),
            "pid": os.getpid(),
        }
        _open_here.add(token)
        try:
            self._save(intent)
            # A release holds runs back and then looks for intents, so one sees the other.
            repeat_check(self._state)
            yield token
            if self._was_alone(intent):
                self.store.delete([token])
            else:
                self._end(intent | {"landed": True})
        except BaseException:
            with suppress(StoreError):  # It then stays open, as after a kill.
                self._end(intent)
            raise
        finally:
            _open_here.discard(token)

    def _was_alone(self, intent: Document) -> bool:
        """Return whether this intent is still open, and no other open one has any of its keys.

        Of two writers that overlap, the one that finishes first sees the other. So one intent of
        the two always stays.
        """
        is_open = False
        keys = set(equality_keys(intent["keys"]))
        for other in self._open():
            if other[KEY] == intent[KEY]:
                is_open = True
            elif _is_own(other) and _is_abandoned(other):  # No other process can know that.
                self._end(other)
            elif not keys.isdisjoint(equality_keys(other["keys"])):
                return False
        return is_open

    def unmended(self) -> list[Document]:
        """Return the intents that do not linger. This writes nothing."""
        return list(self.store.query({"lingers": {"$exists": False}}))

    def lingering(self) -> list[Document]:
        """Return the intents whose keys were mended, but whose request may have arrived since."""
        return list(self.store.query({"lingers": {"$exists": True}}))

    def _open(self) -> list[Document]:
        return list(self.store.query({"ended": False}))

    def keys_in_doubt(self) -> set[Any]:
        """Return the `equality_keys` of the rows that are yet to be mended. This writes nothing.

        An overdue intent may stay for good, so its keys do not count once they have been mended.
        """
        found = self.unmended()
        overdue = _keys_in(intent for intent in found if _is_overdue(intent))
        mended = _keys_in(intent for intent in found if intent["landed"])
        return _keys_in(found) - (overdue & mended)

    def overdue_writers(self) -> list[str]:
        """Return a description of the writer of each overdue intent."""
        return [_writer_of(intent) for intent in self._open() if _is_overdue(intent)]

    def end_abandoned(self) -> None:
        """End the open intents whose writers are seen to have gone."""
        for intent in filter(_is_abandoned, self._open()):
            self._end(intent)

    def end_overdue(self) -> None:
        """End the overdue intents, because the user has declared that their writers have gone."""
        for intent in filter(_is_overdue, self._open()):
            self._end(intent)

    def wait_for_writers(self) -> list[str]:
        """Wait a while for the open intents to end, and describe the writers of any that remain."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            self.end_abandoned()
            waiting = self._open()
            if not waiting or any(map(_is_overdue, waiting)) or time.monotonic() > deadline:
                return list(map(_writer_of, waiting))
            time.sleep(_POLL_SECONDS)

    def note_mended(self, ended: Sequence[Document]) -> None:
        """Delete the ended intents whose writes landed, and let the others linger."""
        until = utc_now() + LATEST_ARRIVAL
        for intent in ended:
            if not intent["landed"]:
                self._save(intent | {"lingers": until})
        self.forget([intent for intent in ended if intent["landed"]])

    def forget(self, intents: Sequence[Document]) -> None:
        """Delete ended intents, whose keys have since been written again."""
        self.store.delete([intent[KEY] for intent in intents])

    def _end(self, intent: Document) -> None:
        self._save(intent | {"ended": True})

    def _save(self, intent: Document) -> None:
        self.store.put([self.store.encode(intent)])


def has_lingered_enough(intent: Document) -> bool:
    """Return whether the request of a lingering intent can no longer arrive."""
    return to_datetime(intent["lingers"]) <= utc_now()


def _keys_in(intents: Iterable[Document]) -> set[Any]:
    return {key for intent in intents for key in equality_keys(intent["keys"])}


def _writer_of(intent: Document) -> str:
    began = to_datetime(intent["at"])
    return f"process {intent['pid']} on {intent['host']}, since {began:%Y-%m-%d %H:%M:%S} UTC"


def _is_overdue(intent: Document) -> bool:
    return not intent["ended"] and utc_now() - to_datetime(intent["at"]) > LONGEST_WRITE


def _is_own(intent: Document) -> bool:
    return bool(intent["machine"] == _this_machine() and intent["pid"] == os.getpid())


def _is_abandoned(intent: Document) -> bool:
    if _is_own(intent):
        return intent[KEY] not in _open_here
    return intent["machine"] == _this_machine() and not _is_running(intent["pid"])


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return not _is_zombie(pid)


def _is_zombie(pid: int) -> bool:
    """Return whether a process has ended unnoticed by its parent, as happens in containers."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "\nState:\tZ" in status and "\nThreads:\t1\n" in status


@cache
def _this_machine() -> str:
    """Return text that is equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        container = Path("/proc/self/ns/pid").readlink()
    except OSError:  # This is not Linux.
        return socket.gethostname()
    return f"{boot}/{container}"
