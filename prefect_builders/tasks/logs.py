"""Getting a builder's log records into Prefect's logs, and keeping passwords out of them."""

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

from prefect_builders.errors import BuildersError
from prefect_builders.stores.secrets import redact

MAX_RECORDS = 1_000
PER_MINUTE = {"task states": 100, "information": 150, "warnings and errors": 150}
"""With a run's own few lines, this is under the 500 of Prefect Cloud's smallest plan."""
_lock = threading.Lock()
_users = Counter[str]()


class _RateLimit:
    """Which records of one run go to the server. The others still reach the console."""

    def __init__(self) -> None:
        self._sent = {kind: deque[float](maxlen=most) for kind, most in PER_MINUTE.items()}
        self._warned: dict[str, float] = {}

    def allows(self, level: int, kind: str) -> bool:
        kind = "warnings and errors" if level >= logging.WARNING else kind
        now, sent = time.monotonic(), self._sent[kind]
        with _lock:
            if len(sent) < PER_MINUTE[kind] or now - sent[0] > 60:
                sent.append(now)
                return True
            if now - self._warned.get(kind, now - 61) <= 60:
                return False
            self._warned[kind] = now
        message = "Over %d log records of %s in a minute. The rest go only to the console."
        with suppress(MissingContextError):
            get_run_logger().info(message, PER_MINUTE[kind], kind, extra={"send_to_api": True})
        return False


_rate_limit: ContextVar[_RateLimit | None] = ContextVar("rate_limit", default=None)
_ELSEWHERE = _RateLimit()
"""For the tasks on one Dask worker, which have no flow in their process."""


@contextmanager
def rate_limited() -> Iterator[None]:
    """Limit the logs of a flow run, with its tasks and subflows."""
    token = _rate_limit.set(_rate_limit.get() or _RateLimit())
    try:
        yield
    finally:
        _rate_limit.reset(token)


def _limit_task_states(record: logging.LogRecord) -> bool:
    if (limit := _rate_limit.get()) and not hasattr(record, "send_to_api"):
        record.send_to_api = limit.allows(record.levelno, "task states")
    return True


class _Forwarder(logging.Handler):
    """Logs to the task or flow run in progress. A record for each document would flood Prefect."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.restore = (logger.level, logger.propagate)
        self._sent, self._since = Counter[int](), time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._since > 3_600:  # a watch may go on for months
            self._sent, self._since = Counter(), time.monotonic()
        self._sent[record.levelno] += 1  # by level, so that chatter cannot crowd out errors
        with suppress(MissingContextError):
            if self._sent[record.levelno] <= MAX_RECORDS:
                sent = (_rate_limit.get() or _ELSEWHERE).allows(record.levelno, "information")
                line = redact(self.format(record))
                get_run_logger().log(record.levelno, "%s", line, extra={"send_to_api": sent})
            elif self._sent[record.levelno] == MAX_RECORDS + 1:
                message = "%s logged over %d %s records. The rest are left out, for an hour."
                get_run_logger().warning(message, record.name, MAX_RECORDS, record.levelname)


@contextmanager
def forwarding(name: str) -> Iterator[None]:
    """Send the named logger's records to Prefect, and not to the root logger as well."""
    logger = logging.getLogger(name)
    with _lock:
        if not _users[name]:
            logger.addHandler(_Forwarder(logger))
            logger.propagate = False
            logger.setLevel(logger.level or logging.getLogger("prefect").getEffectiveLevel())
        _users[name] += 1
    try:
        yield
    finally:
        with _lock:
            _users[name] -= 1
            for handler in list(logger.handlers):
                if isinstance(handler, _Forwarder) and not _users[name]:
                    logger.removeHandler(handler)
                    level, logger.propagate = handler.restore
                    logger.setLevel(level)


def _without_our_traceback(record: logging.LogRecord) -> bool:
    """Our errors say all there is to say, and Prefect would print their `repr` and traceback."""
    if record.exc_info and isinstance(error := record.exc_info[1], BuildersError):
        message = record.getMessage().replace(repr(error), str(error))
        record.msg = message if str(error) in message else f"{message}: {error}"
        record.args = record.exc_info = None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_without_our_traceback)
logging.getLogger("prefect.task_runs").addFilter(_limit_task_states)
