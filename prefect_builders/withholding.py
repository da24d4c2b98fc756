"""Whether error messages and keys are to be kept from Prefect, for `error_details=False`.

Nobody can follow a value through a pipeline, its threads and its errors. So once a flow meets a
builder with that setting, details are withheld in the whole process until the flow ends. Outside
a flow nothing is withheld, and the failure log always has the whole error.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

WITHHELD = "(withheld)"
_PLACE = re.compile(r'^ *File ".+", line \d+.*\n?', re.MULTILINE)
_TYPE_NAME = re.compile(r"\w+(?=:|$)")


@dataclass
class Withholding:
    """The state of one process. A worker starts with a copy of its supervisor's."""

    open_flows: int = 0
    is_on: bool = False


_state = Withholding()
_lock = threading.Lock()


@contextmanager
def reporting_to_prefect() -> Iterator[None]:
    """Mark a block whose errors and reports reach Prefect."""
    with _lock:
        _state.open_flows += 1
    try:
        yield
    finally:
        with _lock:
            _state.open_flows -= 1
            if not _state.open_flows:
                _state.is_on = False


def note_builder(builder: object) -> None:
    """Start withholding, if a flow is running and this builder asks for it."""
    whole = getattr(builder, "whole", builder)  # A phase of a map-reduce has the whole's settings.
    if not (getattr(builder, "error_details", True) and getattr(whole, "error_details", True)):
        with _lock:
            _state.is_on = _state.open_flows > 0


def is_withholding() -> bool:
    return _state.is_on


def state_for_worker() -> Withholding:
    return replace(_state)


def adopt(state: Withholding) -> None:
    """Take on the state of this worker's supervisor."""
    _state.open_flows = state.open_flows
    _state.is_on = state.is_on


def without_details(error: str, traceback: str) -> tuple[str, str]:
    """Cut an error's headline down to its type, and its traceback to the files and lines."""
    # Only the headline of an error that was raised is known to start with a type.
    kind = _TYPE_NAME.match(error) if traceback else None
    headline = f"{kind.group()}: {WITHHELD}" if kind else WITHHELD
    return headline, "".join(_PLACE.findall(traceback))
