"""`run_chunk`, the one way in which work is done.

The serial run, the local run, the steps and the flow's tasks all call it. It picks the kind of
`Attempt` that belongs to the chunk's spec, and runs that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from prefect_builders.engine.chunk import Attempt, ChunkSpec, LoadedBuilder, Outcome, Writer
from prefect_builders.engine.definition import TemplateDefinition, require_template
from prefect_builders.engine.door import define, describe
from prefect_builders.engine.handwritten.chunks import (
    BatchAttempt,
    BatchSpec,
    LoadedWithLedger,
    PrechunkAttempt,
    PrechunkSpec,
)
from prefect_builders.engine.handwritten.prechunk import adjusted
from prefect_builders.engine.modes import decide
from prefect_builders.engine.run import pool_for
from prefect_builders.engine.template.attempt import TemplateAttempt
from prefect_builders.engine.template.connection import connected
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.errors import ConfigurationError, Superseded
from prefect_builders.incremental import ledger
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint import fingerprint
from prefect_builders.incremental.fingerprint.parameters import clone
from prefect_builders.stores import MemoryStore
from prefect_builders.workers import Budget

_ATTEMPTS: dict[type[ChunkSpec], Callable[..., Attempt[Any]]] = {
    TemplateSpec: TemplateAttempt,
    PrechunkSpec: PrechunkAttempt,
    BatchSpec: BatchAttempt,
}


def _directly(write: Callable[[], None]) -> None:
    """Make a write once, with no retry. This is the default `Writer`."""
    write()


def run_chunk(
    builder: object, spec: ChunkSpec, writer: Writer = _directly, *, raising: bool = False
) -> Outcome:
    """Make one attempt at a chunk. An error that ends it is in the outcome, unless `raising`.

    `builder` is a run's `LoadedBuilder`, or a plain builder, which gets a worker for this call.
    """
    if not isinstance(builder, LoadedBuilder):
        definition = define(builder)
        if isinstance(spec, TemplateSpec):
            _check_fingerprint(require_template(definition), spec)
        with loaded_for(definition, spec, Budget(1)) as loaded:
            return run_chunk(loaded, spec, writer, raising=raising)
    attempt = _ATTEMPTS[type(spec)](builder, spec, writer)
    try:
        return attempt.run()
    except Exception as error:
        if raising and not isinstance(error, Superseded):
            raise
        return attempt.failed(error)


def lost_chunk(builder: LoadedBuilder, spec: ChunkSpec, error: Exception) -> Outcome:
    """Return the outcome of a chunk whose supervisor was lost before it could give one."""
    return _ATTEMPTS[type(spec)](builder, spec, _directly).failed(error)


def _check_fingerprint(template: TemplateDefinition, spec: TemplateSpec) -> None:
    """Refuse a chunk that was planned for another version of the builder."""
    if fingerprint(template.builder, template.result_settings()).digest != spec.code:
        raise ConfigurationError(
            f"chunk {spec.label} was planned for other code or parameters than "
            f"{template.name} has here. Plan again."
        )


@contextmanager
def loaded_for(
    definition: Definition, spec: ChunkSpec, budget: Budget, retrying: bool = False
) -> Iterator[LoadedBuilder]:
    """Yield the builder on workers of its own, ready for this chunk and the others of its run."""
    builder = clone(definition.builder)  # a chunk may set its attributes
    with ExitStack() as stack:
        if isinstance(spec, PrechunkSpec):
            stack.enter_context(adjusted(builder, spec.options, retrying))
        copy = describe(builder)
        pool = pool_for(copy, decide(copy, spec.options), budget)
        stack.callback(pool.close)
        if isinstance(spec, TemplateSpec):
            stack.enter_context(connected(require_template(copy)))
        else:
            builder.connect()
        if not isinstance(spec, PrechunkSpec):
            yield LoadedBuilder(pool)
            return
        first_target = copy.targets[0] if copy.targets else MemoryStore()
        store = stack.enter_context(closing(first_target.sibling(ledger.SUFFIX, ledger.KEY)))
        yield LoadedWithLedger(pool, ledger.Ledger.of_run(store, spec.run))
