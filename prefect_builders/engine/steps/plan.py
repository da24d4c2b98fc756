"""A planned run in the ledger, which is all that its steps have in common.

The run's values there have these names:

    plan                  the `StoredPlan`
    chunk/<n>             a list of the `ChunkSpec`s that make up chunk n
    state, spool/<i>/<j>  a template's `RunPlan`, for its `finalize`
    started/<n>           present once chunk n has been started
    outcome/<n>           the `Outcome` of its last attempt
    finalizing            present once a template's `finalize` has been started
    report                the stage's `Report`, once that has ended well
    result                the whole builder's `Report`, once the run has ended well
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from prefect_builders.engine import stored
from prefect_builders.engine.chunk import Outcome
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.stages import stages_of
from prefect_builders.engine.steps.basis import Basis, query_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint.parameters import attribute_for
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores.documents.values import Document

_LASTING = ("plan", "report", "result")
"""The values that stay in the ledger after the run has ended well."""


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    """One stage of a builder, planned and split into numbered chunks.

    Attributes
    ----------
    run : str
        Its id, which the other steps are given.
    run_id, retrying
        As in `Setting`.
    stage, stages : int
        Which of the builder's stages it is, from 1, and how many there are. A map-reduce has two.
    earlier : tuple of Report
        How the stages before it ended.
    jobs : int
        How many chunks are expected to run at once.
    whole : bool
        The builder cannot be split, so its one chunk is a whole run.
    query : dict, optional
        The builder's own. Every step uses this one, in case it depends on the clock.
    bases : tuple of Basis
        One for each stage up to this one. It is None for a builder that one `whole` chunk builds.
    failures_allowed : int, optional
        For the whole stage, if its number of items is known.
    """

    run: str
    run_id: str
    retrying: bool
    options: Options
    began: datetime
    stage: int
    stages: int
    earlier: tuple[Report, ...]
    jobs: int
    chunks: int = 0
    whole: bool = False
    query: Document | None = field(default=None, repr=False)
    bases: tuple[Basis | None, ...] = field(default=(), repr=False)
    failures_allowed: int | None = None

    def accepts(self, counts: Counts) -> bool:
        """Say whether the run can still end well, with a chunk that has these counts."""
        if isinstance(counts, Report):
            return counts.ok
        allowed = self.failures_allowed
        if allowed is None:
            allowed = self.options.failures_allowed(counts.built + counts.failed)
        return not counts.errors and counts.failed <= allowed


class StepLedger:
    """Saves and reads the values of one run, by the names that the module lists."""

    def __init__(self, entries: ledger.Ledger) -> None:
        self.entries = entries

    def save(self, name: str, value: Any) -> None:
        self.entries.save_value(name, stored.dumps(value), lasting=name in _LASTING)

    def read(self, name: str) -> Any:
        """Return the value of this name, or None if there is none."""
        data = self.entries.value(name)
        return stored.loads(data) if data else None

    def outcome(self, chunk: int) -> Outcome | None:
        found: Outcome | None = self.read(f"outcome/{chunk}")
        return found


@contextmanager
def step_ledger(definition: Definition, run: str) -> Iterator[StepLedger]:
    """Open a run's part of the ledger, which lies beside the builder's first target."""
    check_shareable(definition)
    target = definition.targets[0]
    with closing(target):
        target.connect_without_creating()
        with closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store:
            yield StepLedger(ledger.Ledger(store, f"steps:{definition.name}", run))


@contextmanager
def resumed(definition: Definition, run: str) -> Iterator[tuple[StoredPlan, StepLedger]]:
    """Yield a run that `prechunk` planned. Inside the block, the builder has the plan's query."""
    with step_ledger(definition, run) as values:
        plan = values.read("plan") if re.fullmatch(r"\w{1,64}", run) else None
        if not plan:
            raise ConfigurationError(
                f"{definition.name} has no run {run[:80]!r} beside "
                f"{definition.targets[0].name}. Give the id that `step prechunk` printed, "
                "on a machine that sees the same database."
            )
        with _with_query(definition.builder, plan.query):
            yield plan, values


@contextmanager
def _with_query(builder: UserBuilder, planned: Document | None) -> Iterator[None]:
    """Give the builder the query that was planned, and restore its own after the block."""
    own = query_of(builder)
    if not (own and planned) or stored.dumps(own) == stored.dumps(planned):
        yield
        return
    attribute = attribute_for(builder, "query") or "query"
    setattr(builder, attribute, planned)
    try:
        yield
    finally:
        setattr(builder, attribute, own)


def check_shareable(definition: Definition) -> None:
    """Refuse a builder whose steps could not see each other's work."""
    if not definition.targets:
        raise ConfigurationError(f"{definition.name} has no target to keep its plan beside.")
    for store in definition.stores:
        if store.in_memory and not getattr(store, "read_only", False):
            raise ConfigurationError(
                f"{store.name} lives in the memory of one process, so separate jobs "
                "cannot share it. Use MongoDB, or SQLite if all jobs run on one machine."
            )


def planned_stage(
    definition: Definition, plan: StoredPlan, has_run: bool = False
) -> tuple[Definition, Options]:
    """Return the plan's stage of the builder, with its options, if the plan still holds.

    The stages before it are checked too, since it builds on what they wrote. A stage that is
    `whole` is not in the manifest until it `has_run`.
    """
    stages = stages_of(definition, plan.options)
    for number, basis in enumerate(plan.bases, 1):
        if basis is None:
            continue
        stage, _ = stages[number - 1]
        basis.check_builder(stage, definition.name, plan.run)
        if number < plan.stage or has_run or not plan.whole:
            basis.check_manifest(stage, definition.name, plan.run)
    return stages[plan.stage - 1]
