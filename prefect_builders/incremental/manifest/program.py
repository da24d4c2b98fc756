"""The file, script or notebook cell that makes a builder. What it no longer has may be renamed."""

from __future__ import annotations

import linecache
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from prefect_builders.incremental.fingerprint.origins import Origins, place_of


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
    path = Path(main.file or "")
    if path.suffix != ".py" or not Origins([]).is_users(main):
        return Program()
    name = main.name if path.stem == "__main__" else path.name
    return Program(name, "".join(linecache.getlines(str(path))))
