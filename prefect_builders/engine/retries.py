"""What is tried again, and after how long. The flow's tasks and a local run both follow this."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from prefect_builders.engine.options import Options
from prefect_builders.errors import BuildersError, StoreUnavailable, TerminalError, WorkerLost
from prefect_builders.workers import explained

T = TypeVar("T")
JITTER = 0.5
LONGEST_DELAY = 60.0
POLL_SECONDS = 0.05


def delays(options: Options) -> list[float]:
    """Return the seconds to wait before each retry, without their jitter."""
    return [min(options.retry_delay * 2**n, LONGEST_DELAY) for n in range(options.retries)]


def plan_may_heal(error: BaseException) -> bool:
    """Say whether planning is worth another try after this error."""
    return isinstance(error, StoreUnavailable)


def write_may_heal(error: BaseException) -> bool:
    """Say whether a write is worth another try after this error."""
    return not isinstance(error, TerminalError | WorkerLost)  # a dead worker holds no results


def node_may_heal(error: BaseException) -> bool:
    """Say whether a dataflow's node is worth another try after this error."""
    return not isinstance(error, TerminalError)


def pauses(options: Options, stopped: Callable[[], bool]) -> Iterator[bool]:
    """Wait out the delay before each retry, and then yield True.

    So `next(waits, False)` sleeps, and says whether to try again. The generator ends when the
    retries are used up, or as soon as `stopped` returns True.
    """
    for delay in delays(options):
        until = time.monotonic() + delay * random.uniform(1 - JITTER, 1 + JITTER)
        while not stopped() and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
        if stopped():
            return
        yield True


def retried_write(write: Callable[[], T], options: Options) -> T:
    """Make one of the writes at the end of a run, and retry it as a chunk's write is retried."""
    if not options.retries:
        return write()
    return retried(write, options, write_may_heal, stopped=lambda: False)


def retried(
    action: Callable[[], T],
    options: Options,
    may_heal: Callable[[BaseException], bool],
    stopped: Callable[[], bool],
) -> T:
    """Call `action` until it returns, for as long as `may_heal` and the options allow a retry.

    The last error is raised, as `explain` words it.
    """
    waits = pauses(options, stopped)
    while True:
        try:
            with explained():
                return action()
        except BuildersError as error:
            if not (may_heal(error) and next(waits, False)):
                raise
