"""The one place that decides how a builder runs, and says why.

A builder's methods may pass state to one another, which is lost if they run in different processes.
`decide` looks for such state in the builder's code, and picks the most parallel `Mode` that is
safe. A run calls it before it starts workers, and `plan` shows its reason.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.handwritten import attribute_use, method_calls, shared_state
from prefect_builders.engine.module_state import with_module_state
from prefect_builders.engine.options import Options
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.incremental.definition import Definition
from prefect_builders.workers import PickledPayload

IF_HARMLESS = "If no result depends on that, declare a faster build_mode"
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


def decide(
    definition: Definition, options: Options, serial: bool = False, remote: bool = False
) -> Decision:
    """Choose the declared mode, or else the most parallel one that gives a serial run's result.

    `serial` and `remote` are as in `Setting`.
    """
    declared = declared_mode(definition)
    needs_workers = bool(definition.timeout or options.chunk_timeout or remote)
    if serial and not needs_workers:
        return Decision(Mode.ONE_PROCESS, "the run is serial")
    if declared is Mode.ONE_PROCESS:
        return _in_one_process(definition, DECLARED, needs_workers)
    if not declared and (reason := _why_in_one_process(definition)):
        return _in_one_process(definition, f"{reason}. {IF_HARMLESS}", needs_workers)

    pack = partial(with_module_state, is_template=definition.is_incremental, remote=remote)
    try:
        pickled = PickledPayload(definition.builder, pack)
    except NotPortable as error:
        return _in_one_process(definition, f"it {error}", needs_workers)
    has_proxies = pickled.store_server.has_proxies
    if remote and has_proxies:
        raise ConfigurationError(f"{definition.name} uses a store that lives in one process.")

    if definition.is_incremental:
        decision = Decision(Mode.CHUNKS, DECLARED if declared else "its items are independent")
    else:
        decision = _for_hand_written(definition, options, serial, has_proxies)
    return replace(decision, pickled=pickled)


def declared_mode(definition: Definition) -> Mode | None:
    """Return the builder's declared mode. Raises `ConfigurationError` if it is impossible."""
    declared = definition.declared_mode
    if declared is None:
        return None
    possible = [Mode.CHUNKS, Mode.ONE_PROCESS] if definition.is_incremental else list(Mode)
    if declared not in possible:
        listed = ", ".join(repr(mode.value) for mode in possible)
        raise ConfigurationError(
            f"{definition.name}.build_mode must be one of {listed}, not {declared!r}."
        )
    if declared == Mode.CHUNKS and not (definition.is_incremental or _has_prechunk(definition)):
        raise ConfigurationError(f"{definition.name} needs a prechunk for build_mode 'chunks'.")
    return Mode(declared)


def without_chunks(definition: Definition, reason: str, unexpected: bool = False) -> Decision:
    """Choose the mode of a hand-written builder that cannot be split, for the given reason."""
    changed = attribute_use.changed(definition.builder, *attribute_use.PROCESSING)
    if changed:
        reason = f"{reason}, and process_item changes self.{min(changed)}"
        return Decision(Mode.ONE_WORKER, reason, unexpected=True)
    return Decision(Mode.BATCHES, reason, unexpected)


def _in_one_process(definition: Definition, reason: str, needs_workers: bool) -> Decision:
    """Return the mode "one process". Raise if a timeout or Dask needs worker processes."""
    if needs_workers:
        raise ConfigurationError(
            f"{definition.name} needs worker processes for a timeout or Dask, but {reason}."
        )
    return Decision(Mode.ONE_PROCESS, reason, unexpected=reason != DECLARED)


def _why_in_one_process(definition: Definition) -> str:
    """Name the state that ties the builder's methods to one process, if there is any."""
    builder = definition.builder
    if definition.is_incremental:
        return shared_state.for_finalize(builder)
    return shared_state.outside_the_builder(builder) or method_calls.removal_in(builder, "connect")


def _has_prechunk(definition: Definition) -> bool:
    """Say whether the builder has a `prechunk` whose chunks add up to all of its work."""
    if "prechunk" not in definition.overrides:
        return False
    if adapt(definition.builder).inherits_a_sound_prechunk:
        return True
    return not method_calls.reaches_inherited(definition.builder, "prechunk")


def _for_hand_written(
    definition: Definition, options: Options, serial: bool, has_proxies: bool
) -> Decision:
    """Choose the mode of a hand-written builder that can be sent to workers."""
    declared = declared_mode(definition)
    if declared and declared is not Mode.CHUNKS:
        return Decision(declared, DECLARED)
    if obstacle := _obstacle_to_chunks(definition, options, serial, has_proxies):
        return without_chunks(definition, obstacle)
    if declared:
        return Decision(declared, DECLARED)
    builder = definition.builder
    if reason := method_calls.clears_targets(builder) or shared_state.between_chunks(builder):
        return without_chunks(definition, reason, unexpected=True)
    return Decision(Mode.CHUNKS, "it has a prechunk")


def _obstacle_to_chunks(
    definition: Definition, options: Options, serial: bool, has_proxies: bool
) -> str:
    """Say why a hand-written builder cannot run in chunks, whatever it declares."""
    if not _has_prechunk(definition):
        return "it has no prechunk of its own"
    if serial:
        return "the run is serial"
    if options.limit:
        return "the run has a limit"
    if has_proxies:
        return "one of its stores lives in one process"
    if any(store.decrypts for store in definition.stores):
        return "chunks are saved, and these might hold the values of encrypted fields"
    return ""
