"""The file, script or notebook cell that makes a builder. What it no longer has may be renamed."""

from __future__ import annotations

import linecache
import re
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from prefect_builders.incremental.fingerprint.origins import Origins, Place, place_of


@dataclass(frozen=True)
class Program:
    """All is empty if there is none, as at Python's prompt.

    Attributes
    ----------
    loaded : bool
        Whether it was loaded before any run, so that all its builders are known.
    execution : str
        Tells apart the executions of a notebook's cells, which share one process.
    """

    name: str = ""
    text: str = ""
    loaded: bool = False
    execution: str = ""

    def has_written(self, name: str) -> bool:
        """Whether the name is in its text, and so does not come from an argument or a setting."""
        return bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", self.text))


def running_program() -> Program:
    """The cell that Jupyter is running, or the user's own script or `python -m` module."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if request := getattr(shell, "parent_header", None):
        cell, code = request["metadata"].get("cellId"), request["content"].get("code", "")
        return Program(f"cell {cell}" if cell else "", code, execution=request["header"]["msg_id"])
    main = place_of(sys.modules["__main__"])
    name = _users_file(main)
    return Program(name, "".join(linecache.getlines(main.file or ""))) if name else Program()


def running_file() -> str:
    """The user's file whose top-level code is running: the program, or a module that it imports."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    top = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    return _users_file(place_of(top.f_globals)) if top else ""


def _users_file(module: Place) -> str:
    path = Path(module.file or "")
    if path.suffix != ".py" or not Origins([]).is_users(module):
        return ""
    return module.name if path.stem == "__main__" else path.name
