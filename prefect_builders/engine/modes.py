"""The one place that decides how a builder runs, and says why."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.handwritten import attribute_use, method_calls
from prefect_builders.engine.module_state import with_module_state
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import is_staged, is_template, name_of, stores_of
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.incremental.plan import Plan
from prefect_builders.stores import as_store
from prefect_builders.workers import PickledPayload

DECLARED = "its build_mode says so"


class Mode(StrEnum):
    """Where a builder's methods run. Its `build_mode` attribute may declare one."""

    CHUNKS = "chunks"
    """Each worker reads, processes and writes whole chunks."""
    BATCHES = "batches"
    """The run's process reads and writes one batch at a time, and all workers process it."""
    ONE_WORKER = "one worker"
    """As `BATCHES`, but one worker takes the items in order."""
    ONE_PROCESS = "one process"
    """Everything happens in the run's process."""


@dataclass(frozen=True)
class Decision:
    """A builder's mode, and the reason in words that follow "because".

    Attributes
    ----------
    unexpected : bool
        Whether the mode is slower than its author would think, so that a run should warn.
    pickled : PickledPayload, optional
        The builder, packed for the workers if the mode has any.
    """

    mode: Mode
    reason: str
    unexpected: bool = False
    pickled: PickledPayload | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.mode}, because {self.reason}"


def is_incremental(builder: Any) -> bool:
    """Whether it leaves the choice of items to the planner. Any other builder is hand-written."""
    if is_staged(builder):
        return True
    return (
        is_template(builder)
        and method_calls.reaches_inherited(builder, "get_items")
        and not attribute_use.changed(builder, "get_items") & {"query", "projection"}
    )


def decide(builder: Any, options: Options, serial: bool = False, remote: bool = False) -> Decision:
    """The most parallel mode that gives the result of a serial run, or the one that is declared.

    `serial` and `remote` are as in `Setting`.
    """
    name, declared = name_of(builder), declared_mode(builder)
    needs_workers = adapt(builder).timeout or options.chunk_timeout or remote
    if serial and not needs_workers:
        return Decision(Mode.ONE_PROCESS, "the run is serial")
    reason = DECLARED if declared is Mode.ONE_PROCESS else ""
    if not (reason := reason if declared else _why_in_one_process(builder)):
        try:
            pack = partial(with_module_state, is_template=is_incremental(builder), remote=remote)
            pickled = PickledPayload(builder, pack)
        except NotPortable as error:
            reason = f"it {error}"
    if reason and needs_workers:
        raise ConfigurationError(
            f"{name} needs worker processes for a timeout or Dask, but {reason}."
        )
    if reason:
        return Decision(Mode.ONE_PROCESS, reason, unexpected=reason != DECLARED)
    if remote and pickled.store_server.has_proxies:
        raise ConfigurationError(f"{name} uses a store that lives in one process.")
    if is_incremental(builder):
        decision = Decision(Mode.CHUNKS, DECLARED if declared else "its items are independent")
    else:
        decision = _for_hand_written(builder, options, serial, pickled.store_server.has_proxies)
    return replace(decision, pickled=pickled)


def declared_mode(builder: Any) -> Mode | None:
    if (declared := getattr(builder, "build_mode", None)) is None:
        return None
    possible = [Mode.CHUNKS, Mode.ONE_PROCESS] if is_incremental(builder) else list(Mode)
    if declared not in possible:
        listed = ", ".join(repr(mode.value) for mode in possible)
        raise ConfigurationError(
            f"{name_of(builder)}.build_mode must be one of {listed}, not {declared!r}."
        )
    if declared == Mode.CHUNKS and not (is_incremental(builder) or _has_prechunk(builder)):
        raise ConfigurationError(f"{name_of(builder)} needs a prechunk for build_mode 'chunks'.")
    return Mode(declared)


def without_chunks(builder: Any, reason: str, unexpected: bool = False) -> Decision:
    """The mode of a hand-written builder that cannot be split, for this reason."""
    if changed := attribute_use.changed(builder, *attribute_use.PROCESSING):
        reason = f"{reason}, and process_item changes self.{min(changed)}"
        return Decision(Mode.ONE_WORKER, reason, unexpected=True)
    return Decision(Mode.BATCHES, reason, unexpected)


def with_mode(plan: Plan, builder: Any, options: Options) -> Plan:
    decision = decide(builder, options)
    return replace(plan, mode=decision.mode.value, mode_reason=decision.reason)


def plan_of(builder: Any, **options: Any) -> Plan:
    """What a run of any builder would do. A hand-written builder's plan has only its mode."""
    if is_incremental(builder):
        plan: Plan = builder.plan(**options)
        return plan
    unknown = Plan(name_of(builder), None, None, None, {}, {}, kind="hand-written")
    return with_mode(unknown, builder, Options(**options))


def _why_in_one_process(builder: Any) -> str:
    if is_incremental(builder):
        return attribute_use.state_for_finalize(builder)
    return attribute_use.state_outside(builder) or method_calls.removal_in(builder, "connect")


def _has_prechunk(builder: Any) -> bool:
    return attribute_use.overrides(builder, "prechunk") and (
        adapt(builder).inherits_a_sound_prechunk
        or not method_calls.reaches_inherited(builder, "prechunk")
    )


def _for_hand_written(builder: Any, options: Options, serial: bool, has_proxies: bool) -> Decision:
    declared = declared_mode(builder)
    if declared and declared is not Mode.CHUNKS:
        return Decision(declared, DECLARED)
    obstacles = {
        "it has no prechunk of its own": not _has_prechunk(builder),
        "the run is serial": serial,
        "the run has a limit": options.limit,
        "one of its stores lives in one process": has_proxies,
        "chunks are saved, and these might hold the values of encrypted fields": any(
            as_store(store).decrypts for store in stores_of(builder)
        ),
    }
    if reason := next(filter(obstacles.get, obstacles), ""):
        return without_chunks(builder, reason)
    if declared:
        return Decision(declared, DECLARED)
    if reason := attribute_use.state_for_finalize(builder) or method_calls.clears_targets(builder):
        return without_chunks(builder, reason, unexpected=True)
    return Decision(Mode.CHUNKS, "it has a prechunk")
