"""Opening and closing a template's own clients, in each process that uses it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect_builders.calls.event_loop import awaited, wait_for


@contextmanager
def connected(builder: Any) -> Iterator[None]:
    """Call `connect` and, at the end, `disconnect` if there is one. Either may be async."""
    before = set(vars(builder))
    _call(builder, "connect")
    opened = set(vars(builder)) - before
    try:
        yield
    finally:
        if callable(getattr(builder, "disconnect", None)):
            _call(builder, "disconnect")
            for name in opened:  # a closed client would keep the next run out of worker processes
                vars(builder).pop(name, None)


def _call(builder: Any, method: str) -> None:
    async def on_the_loop() -> None:  # some clients can be made only there, even by plain code
        await awaited(getattr(builder, method)())

    wait_for(on_the_loop() if builder.build_function().is_async else getattr(builder, method)())
