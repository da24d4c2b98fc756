"""Calling a template's `connect` and `disconnect`, in each process that uses the template.

A builder opens its own clients there, such as an HTTP session, since they cannot be pickled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect_builders.calls.event_loop import awaited, wait_for
from prefect_builders.engine.definition import TemplateDefinition


@contextmanager
def connected(definition: TemplateDefinition) -> Iterator[None]:
    """Call the builder's `connect` and, at the end, any `disconnect`. Either may be async."""
    builder = definition.builder
    attributes = vars(builder)
    before = set(attributes)
    _call(builder.connect, on_the_loop=definition.function.is_async)
    opened = set(attributes) - before
    try:
        yield
    finally:
        disconnect = getattr(builder, "disconnect", None)
        if callable(disconnect):
            _call(disconnect, on_the_loop=definition.function.is_async)
            # A closed client cannot be pickled, and so would keep the next run off the workers.
            for name in opened:
                attributes.pop(name, None)


def _call(method: Callable[[], object], on_the_loop: bool) -> None:
    """Call a method of the builder and wait for it, on the event loop if asked.

    Some async clients can be made only on the event loop, even by code that is not async.
    """

    async def call_on_the_loop() -> None:
        await awaited(method())

    wait_for(call_on_the_loop() if on_the_loop else method())
