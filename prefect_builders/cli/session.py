"""Setting Prefect up for a command: which server it uses, and what it prints."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import prefect
from prefect import settings
from prefect.client.orchestration import get_client

from prefect_builders.cli.terminal import note
from prefect_builders.errors import ConfigurationError


def has_server() -> bool:
    return bool(settings.get_current_settings().api.url)


@contextmanager
def prefect_session(verbosity: int) -> Iterator[None]:
    """Use the configured API, or else a temporary server."""
    current, changes = settings.get_current_settings(), dict[Any, Any]()
    if not current.api.url:
        note(
            "No Prefect API is set, so a temporary server is starting, which takes a moment. "
            "To skip the wait, run `prefect server start` and set PREFECT_API_URL."
        )
        changes[settings.PREFECT_SERVER_ALLOW_EPHEMERAL_MODE] = True
        # Its first start makes a database, which takes long on a busy machine.
        waits = max(current.server.ephemeral.startup_timeout_seconds, 180)
        changes[settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS] = waits
        if "analytics_enabled" not in current.server.model_fields_set:
            changes[settings.PREFECT_SERVER_ANALYTICS_ENABLED] = False
    with settings.temporary_settings(changes):
        _print_logs(verbosity)
        if current.api.url:
            _check_api(current.api.url)
        yield


def _check_api(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise ConfigurationError(
                f"cannot reach Prefect at {url}: {error}. Start it, or unset PREFECT_API_URL."
            )


class _Console(logging.Handler):
    """Shows what a builder warns of. Prefect's own account of a failure repeats the summary."""

    def emit(self, record: logging.LogRecord) -> None:
        from_prefect = Path(record.pathname).is_relative_to(Path(prefect.__file__).parent)
        if self.level < logging.WARNING or not from_prefect:
            note(self.format(record))


def _print_logs(verbosity: int) -> None:
    """As in mrun: warnings by default, -v for information and -vv for debugging."""
    console = _Console([logging.WARNING, logging.INFO, logging.DEBUG][min(verbosity, 2)])
    console.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    logging.getLogger().handlers[:] = [console]
    if verbosity > 1:
        for name in ("prefect", "prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).setLevel(logging.DEBUG)
