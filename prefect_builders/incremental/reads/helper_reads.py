"""Which of the files that a builder has read in this process were read for a `@cached` helper.

A helper's cached results depend only on the files that its own functions read. So `file_events.py`
notes here which functions were running at each read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from types import FrameType

from prefect_builders.incremental.reads.active_guard import Permit, code_name, frames_from

_UNKNOWN_FUNCTION = ""
_paths_by_function = defaultdict[str, set[str]](set)


def note_path(permit: Permit, path: str, caller: FrameType | None) -> None:
    """Charge a file to each of the user's functions that is running.

    None is running if a library's function was sent to another thread. The file then counts for
    every helper.
    """
    running = {code_name(frame.f_code) for frame in frames_from(caller)}
    for function in running.intersection(permit.functions) or [_UNKNOWN_FUNCTION]:
        _paths_by_function[function].add(path)


def paths_read_by(functions: Iterable[str]) -> set[str]:
    """Return the paths that were charged to the functions with these `code_name`s."""
    paths: set[str] = set()
    for function in (*functions, _UNKNOWN_FUNCTION):
        paths |= _paths_by_function[function]
    return paths
