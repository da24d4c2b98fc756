"""The command's exit statuses, and an exit that does not wait for a server that is gone."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

FAILED = 1
REFUSED = 2
"""The usage or the configuration is wrong, so trying again would not help."""
SIGNALLED = 128
"""As in a shell, the number of the signal is added to this."""

POLL_SECONDS = 1.0
reasons_not_to_wait: list[Callable[[], bool]] = []
"""Once one of these is true, the exit handlers that are still running are cut short."""


def leave(status: int) -> NoReturn:
    """Exit with this status. Libraries' exit handlers run, unless there is a reason not to wait."""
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
