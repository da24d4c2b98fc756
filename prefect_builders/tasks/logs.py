"""Getting a builder's log records into Prefect's logs, and keeping passwords out of them."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from prefect_builders.errors import BuildersError
from prefect_builders.stores.secrets import redact

MAX_RECORDS = 1_000
_lock = threading.Lock()
_users = Counter[str]()


class _Forwarder(logging.Handler):
    """Logs to the task or flow run in progress. A record for each document would flood Prefect."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.restore = (logger.level, logger.propagate)
        self._sent = Counter[int]()

    def emit(self, record: logging.LogRecord) -> None:
        self._sent[record.levelno] += 1  # by level, so that chatter cannot crowd out errors
        with suppress(MissingContextError):
            if self._sent[record.levelno] <= MAX_RECORDS:
                get_run_logger().log(record.levelno, "%s", redact(self.format(record)))
            elif self._sent[record.levelno] == MAX_RECORDS + 1:
                message = "%s logged over %d %s records. The rest are left out."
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
