"""The debugger, which stops in pdb where the user's code raises or calls `breakpoint()`.

`run --pdb` builds inside `debugging()`.
"""

from __future__ import annotations

import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect_builders.throttling import pause_asked_by
from prefect_builders.workers import faults


class _Debugger(pdb.Pdb):
    """A pdb whose `quit` ends the run. The usual `quit` would only fail the current item."""

    has_quit = False

    def do_quit(self, arg: str) -> bool:
        self.has_quit = True
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit

    def interaction(self, *arguments: Any) -> None:
        super().interaction(*arguments)
        if self.has_quit:
            raise KeyboardInterrupt


def _at_breakpoint(*_: Any, **__: Any) -> None:
    _Debugger(nosigint=True).set_trace(sys._getframe(1))


@contextmanager
def debugging() -> Iterator[None]:
    """Stop in the debugger while the block lasts, in this process only.

    The debugger's `continue` lets a failure take its usual course.
    """
    last_error: BaseException | None = None

    def at_error(error: BaseException) -> None:
        nonlocal last_error
        # One error may fail a whole batch, and a request to wait is no failure.
        if error is last_error or pause_asked_by(error):
            return
        last_error = error
        debugger = _Debugger(nosigint=True)
        debugger.message(faults.whole_headline(error))
        debugger.reset()
        debugger.interaction(None, error.__traceback__)

    usual_hook = sys.breakpointhook
    sys.breakpointhook = _at_breakpoint
    faults.observers.append(at_error)
    try:
        yield
    finally:
        faults.observers.remove(at_error)
        sys.breakpointhook = usual_hook
