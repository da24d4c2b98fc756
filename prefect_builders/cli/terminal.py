"""Writing to the terminal. Users' text stays text, and `--json` has standard output to itself."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TextIO

from prefect_builders.stores.documents.encoding import to_json
from prefect_builders.stores.secrets import redact

STDOUT = 1
STDERR = 2
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LEVEL_BY_VERBOSITY = {0: logging.WARNING, 1: logging.INFO}


def harmless(text: str) -> str:
    """Return the text with no password, and with escape sequences shown instead of obeyed."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", redact(text))


def write(text: str, stream: TextIO | None = None) -> None:
    """Print a line as it is. Once its reader has left, as `head` does, the rest is dropped."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Send what is left nowhere, so that Python's last flush does not fail either."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def say(text: str) -> None:
    """Print a result on standard output."""
    write(harmless(text))


def note(text: str) -> None:
    """Print a remark on standard error."""
    write(harmless(text), sys.stderr)


def complain(error: Exception | str, status: int) -> int:
    """Print an error, and return the exit status that goes with it."""
    note(f"error: {error}")
    return status


class _Console(logging.Handler):
    """Prints log records on standard error, without passwords or escape sequences."""

    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def print_logs(
    verbosity: int, wanted: Callable[[logging.LogRecord], bool] = lambda record: True
) -> int:
    """Print logs as mrun does, and return the level: warnings, or more with -v and -vv."""
    console = _Console(_LEVEL_BY_VERBOSITY.get(verbosity, logging.DEBUG))
    console.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    console.addFilter(wanted)
    logging.getLogger().handlers[:] = [console]
    return console.level


def say_json(value: Any) -> None:
    """Print a dict, a dataclass or a list of dataclasses, with keys in Extended JSON."""
    if isinstance(value, list):
        value = [asdict(each) for each in value]
    plain = value if isinstance(value, list | dict) else asdict(value)
    # `to_json` takes a document, so a list has to be wrapped in one.
    wrapped = json.loads(to_json({"value": plain}))
    write(json.dumps(wrapped["value"], indent=2))


@contextmanager
def output_to_stderr(enabled: bool) -> Iterator[None]:
    """Divert what the user's code prints, in this process and in those that it starts."""
    if not enabled:
        yield
        return
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, STDOUT)
        os.close(saved)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int | None], None] | None]:
    """Yield a function that draws one bar for each name, or None if this is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    console = Console(stderr=True)
    rows: dict[str, progress.TaskID] = {}
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as bars:

        def show(name: str, done: int, total: int | None) -> None:
            if name not in rows:
                rows[name] = bars.add_task(harmless(name), total=total)
            bars.update(rows[name], completed=done, total=total)

        yield show
