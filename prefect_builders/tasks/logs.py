"""Getting a builder's log records into Prefect's logs, and keeping passwords out of them.

`forwarding` sends a logger's records to the run in progress. `rate_limited` keeps a flow run's
records within the server's rate limit.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from prefect_builders import withholding
from prefect_builders.errors import BuildersError
from prefect_builders.stores.secrets import redact

_MINUTE = 60
_HOUR = 3_600
MAX_RECORDS = 1_000
"""The most records of one level that a builder's logger passes on in an hour."""
PER_MINUTE = {"task states": 100, "information": 150, "warnings and errors": 150}
"""With a run's own few lines, this is under the 500 of Prefect Cloud's smallest plan."""
_lock = threading.Lock()
_open_blocks = Counter[str]()
"""The number of `forwarding` blocks that are open for each logger's name."""


class _RateLimit:
    """Decides which log records of one run go to the server. The others reach the console."""

    def __init__(self) -> None:
        self._sent = {kind: deque[float](maxlen=most) for kind, most in PER_MINUTE.items()}
        self._warned: dict[str, float] = {}

    def allows(self, level: int, kind: str) -> bool:
        """Count a record, and return whether to send it. Say once a minute that some are not."""
        if level >= logging.WARNING:
            kind = "warnings and errors"
        now = time.monotonic()
        sent = self._sent[kind]
        with _lock:
            if len(sent) < PER_MINUTE[kind] or now - sent[0] > _MINUTE:
                sent.append(now)
                return True
            if kind in self._warned and now - self._warned[kind] <= _MINUTE:
                return False
            self._warned[kind] = now
        message = "Over %d log records of %s in a minute. The rest go only to the console."
        with suppress(MissingContextError):
            get_run_logger().info(message, PER_MINUTE[kind], kind, extra={"send_to_api": True})
        return False


_rate_limit: ContextVar[_RateLimit | None] = ContextVar("rate_limit", default=None)
_REMOTE_RATE_LIMIT = _RateLimit()
"""The limit for the tasks on one Dask worker, which have no flow in their process."""


@contextmanager
def rate_limited() -> Iterator[None]:
    """Limit the logs of a flow run, with its tasks and subflows."""
    token = _rate_limit.set(_rate_limit.get() or _RateLimit())
    try:
        yield
    finally:
        _rate_limit.reset(token)


def _limit_task_states(record: logging.LogRecord) -> bool:
    """Mark whether one of Prefect's own lines about a task may go to the server."""
    limit = _rate_limit.get()
    if limit and not hasattr(record, "send_to_api"):
        record.send_to_api = limit.allows(record.levelno, "task states")
    return True


class _Forwarder(logging.Handler):
    """Passes a logger's records to the task or flow run in progress.

    It passes on only `MAX_RECORDS` an hour, because a record for each document would flood Prefect.
    Each level is counted alone, so that information cannot crowd out errors.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger
        self._original_level = logger.level
        self._original_propagate = logger.propagate
        self._count_by_level = Counter[int]()
        self._counting_since = time.monotonic()

    def attach(self) -> None:
        """Take over the logger's output. A logger without a level gets Prefect's."""
        self._logger.addHandler(self)
        self._logger.propagate = False
        if self._logger.level == logging.NOTSET:
            self._logger.setLevel(logging.getLogger("prefect").getEffectiveLevel())

    def detach(self) -> None:
        """Put the logger back as it was."""
        self._logger.removeHandler(self)
        self._logger.propagate = self._original_propagate
        self._logger.setLevel(self._original_level)

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._counting_since > _HOUR:  # a watch may go on for months
            self._count_by_level.clear()
            self._counting_since = time.monotonic()
        self._count_by_level[record.levelno] += 1
        count = self._count_by_level[record.levelno]
        with suppress(MissingContextError):
            if count <= MAX_RECORDS:
                limit = _rate_limit.get() or _REMOTE_RATE_LIMIT
                send = limit.allows(record.levelno, "information")
                line = redact(self.format(record))
                get_run_logger().log(record.levelno, "%s", line, extra={"send_to_api": send})
            elif count == MAX_RECORDS + 1:
                message = "%s logged over %d %s records. The rest are left out, for an hour."
                get_run_logger().warning(message, record.name, MAX_RECORDS, record.levelname)


@contextmanager
def forwarding(name: str) -> Iterator[None]:
    """Send the named logger's records to Prefect, and not to the root logger as well."""
    logger = logging.getLogger(name)
    with _lock:
        if not _open_blocks[name]:
            _Forwarder(logger).attach()
        _open_blocks[name] += 1
    try:
        with withholding.reporting_to_prefect():  # A Dask worker has no flow that says so.
            yield
    finally:
        with _lock:
            _open_blocks[name] -= 1
            for handler in list(logger.handlers):
                if isinstance(handler, _Forwarder) and not _open_blocks[name]:
                    handler.detach()


def _without_our_traceback(record: logging.LogRecord) -> bool:
    """Replace the `repr` and the traceback of one of our errors by its message, which says all."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, BuildersError):
        message = record.getMessage().replace(repr(error), str(error))
        record.msg = message if str(error) in message else f"{message}: {error}"
        record.args = None
        record.exc_info = None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_without_our_traceback)
logging.getLogger("prefect.task_runs").addFilter(_limit_task_states)
