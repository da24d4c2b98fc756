"""Prefect's temporary server, for a command that was given no API."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.settings import get_current_settings

from prefect_builders.cli.terminal import STDERR, STDOUT
from prefect_builders.errors import ConfigurationError

LOG_NAME = "temporary-server.log"


def start_temporary_server() -> None:
    """Start the server, with its output in a file. Prefect stops it when this process ends.

    The server would otherwise share our terminal. When it is stopped with an event still to save,
    it prints pages of traceback there, which look like a failure of the run.
    """
    log = get_current_settings().home / LOG_NAME
    try:
        with _output_to(log), get_client(sync_client=True):
            pass  # Making the first client starts the server.
    except (RuntimeError, OSError) as error:
        raise ConfigurationError(
            f"Prefect's temporary server did not start: {error} Its output is in {log}. "
            "To build without a server, give --local."
        ) from None


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Send standard output and error to a file. A process that is started meanwhile keeps that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with path.open("w") as file, ExitStack() as undo:
        for descriptor in (STDOUT, STDERR):
            original = os.dup(descriptor)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        yield
