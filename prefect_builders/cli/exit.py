"""Ending the process, even if a library's exit handler waits for a server that is gone."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

POLL_SECONDS = 1.0
reasons_not_to_wait: list[Callable[[], bool]] = []
"""Once one of these is true, the exit handlers that are still running are cut short."""


def leave(status: int) -> NoReturn:
    if reasons_not_to_wait:
        threading.Thread(target=_cut_short, args=[status], daemon=True).start()
    sys.exit(status)


def _cut_short(status: int) -> None:
    time.sleep(POLL_SECONDS)
    while not any(reason() for reason in reasons_not_to_wait):
        time.sleep(POLL_SECONDS)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
