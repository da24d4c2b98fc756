"""Setting Prefect up for a command: which server it uses, and what it prints."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import prefect
from httpx import HTTPError
from prefect import settings
from prefect.client.orchestration import get_client

from prefect_builders.cli.exit import reasons_not_to_wait
from prefect_builders.cli.temporary_server import start_temporary_server
from prefect_builders.cli.terminal import note, print_logs
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows import server
from prefect_builders.flows.flow_run import WorkOutcome, outcome_listener

_LEAST_STARTUP_SECONDS = 180
"""The temporary server's first start makes a database, which takes long on a busy machine."""


def has_server() -> bool:
    """Say whether the user has configured a Prefect API."""
    return bool(settings.get_current_settings().api.url)


@contextmanager
def prefect_session(verbosity: int) -> Iterator[None]:
    """Use the configured API, or else a temporary server."""
    current = settings.get_current_settings()
    changes: dict[Any, Any] = {}
    if not current.api.url:
        note(
            "No Prefect API is set, so a temporary server is starting, which takes a moment. "
            "To skip the wait, run `prefect server start` and set PREFECT_API_URL."
        )
        changes[settings.PREFECT_SERVER_ALLOW_EPHEMERAL_MODE] = True
        seconds = max(current.server.ephemeral.startup_timeout_seconds, _LEAST_STARTUP_SECONDS)
        changes[settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS] = seconds
        if "analytics_enabled" not in current.server.model_fields_set:
            changes[settings.PREFECT_SERVER_ANALYTICS_ENABLED] = False
    with settings.temporary_settings(changes):
        _print_logs(verbosity)
        if current.api.url:
            _check_api(current.api.url)
            reasons_not_to_wait.append(server.is_lost)  # for its last logs and events
        else:
            start_temporary_server()
        yield


class _ServerLost(Exception):
    """Breaks off one of Prefect's attempts to record how a run ended."""


def call_flow(flow: Any, answers: dict[str, Any]) -> Any:
    """Call a flow. If the server is lost, the work's own result stands for the flow's.

    After the work, Prefect makes several requests, and would retry each for a minute. Only a
    signal can interrupt them, as the flow has to run in the main thread.
    """
    outcome = WorkOutcome()
    outcome_listener.set(outcome)
    returned = threading.Event()

    def break_off(*_: object) -> None:
        if outcome.reached.is_set() and not returned.is_set():
            raise _ServerLost

    def interrupt_once_lost() -> None:
        outcome.reached.wait()
        while not server.wait_unless_lost(returned):
            signal.pthread_kill(main_thread, signal.SIGUSR2)

    main_thread = threading.get_ident()
    signal.signal(signal.SIGUSR2, break_off)
    server.in_background(interrupt_once_lost)
    try:
        try:
            return flow(**answers)
        finally:
            returned.set()
    except (_ServerLost, HTTPError):
        returned.set()
        if not outcome.reached.is_set():
            raise
    note("The Prefect server stopped answering, so it may not know how this run ended.")
    if outcome.error:
        raise outcome.error
    return outcome.result


def _check_api(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise ConfigurationError(
                f"cannot reach Prefect at {url}: {error}. Start it, or unset PREFECT_API_URL."
            )


def _is_not_prefects(record: logging.LogRecord) -> bool:
    return not Path(record.pathname).is_relative_to(Path(prefect.__file__).parent)


def _print_logs(verbosity: int) -> None:
    """Print logs on the terminal. Prefect's own take -v, since they repeat the summary."""
    print_logs(verbosity, lambda record: bool(verbosity) or _is_not_prefects(record))
    [console] = logging.getLogger().handlers
    for name, logger in logging.getLogger().manager.loggerDict.copy().items():
        if name.startswith("prefect.") and isinstance(logger, logging.Logger):
            # Some of Prefect's loggers print by themselves: a page for each event that is lost.
            printing = [each for each in logger.handlers if isinstance(each, logging.StreamHandler)]
            logger.handlers = [console if each in printing else each for each in logger.handlers]
    logging.raiseExceptions = verbosity > 0  # or each lost batch of logs would print an error
    if verbosity > 1:
        for name in ("prefect", "prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).setLevel(logging.DEBUG)
