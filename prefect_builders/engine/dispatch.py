"""`run_chunk`, the one way in which work is done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect_builders.engine.chunk import Attempt, ChunkSpec, LoadedBuilder, Outcome, Writer
from prefect_builders.engine.handwritten.chunks import (
    BatchAttempt,
    BatchSpec,
    PrechunkAttempt,
    PrechunkSpec,
)
from prefect_builders.engine.template.attempt import TemplateAttempt
from prefect_builders.engine.template.messages import TemplateSpec

_ATTEMPTS: dict[type[ChunkSpec], Callable[..., Attempt[Any]]] = {
    TemplateSpec: TemplateAttempt,
    PrechunkSpec: PrechunkAttempt,
    BatchSpec: BatchAttempt,
}


def _directly(write: Callable[[], None]) -> None:
    write()


def run_chunk(
    builder: LoadedBuilder, spec: ChunkSpec, writer: Writer = _directly, *, raising: bool = False
) -> Outcome:
    """Make one attempt at a chunk. An error that ends it is in the outcome, unless `raising`."""
    attempt = _ATTEMPTS[type(spec)](builder, spec, writer)
    try:
        return attempt.run()
    except Exception as error:
        if raising:
            raise
        return attempt.failed(error)


def lost_chunk(builder: LoadedBuilder, spec: ChunkSpec, error: Exception) -> Outcome:
    """The outcome of a chunk whose supervisor was lost before it could give one."""
    return _ATTEMPTS[type(spec)](builder, spec, _directly).failed(error)
