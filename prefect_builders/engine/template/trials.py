"""Stopping early when a builder is broken altogether.

Until an item has been built, each chunk begins with a trial: a few items from all over it. If all
of them fail, the chunk stops and is set aside. It goes on as soon as any other chunk has built
something. If none does, the run gives up, and has spent only the trials.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from prefect_builders.engine.chunk import Outcome
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.incremental.planner.findings import Findings, WorkFlag

TRIAL_FROM = 100
"""A run with fewer items than this tries them all."""
TRIAL_ITEMS = 24
"""The items on trial in all the chunks together, unless that leaves a chunk too few."""
LEAST_TRIAL_ITEMS = 3
STOPPED_TO_GIVE_UP = 8
"""No further chunk is started while this many have failed their trials and none has built."""


def trial_size(chunks: int) -> int:
    """Return how many items each of so many chunks tries first."""
    return max(LEAST_TRIAL_ITEMS, TRIAL_ITEMS // max(chunks, 1))


def needs_trials(findings: Findings, failures_allowed: int) -> bool:
    """Say whether a plan builds so much that a broken builder should be found out early."""
    return findings.fresh >= max(TRIAL_FROM, findings.unchanged, failures_allowed + 1)


class ChunkQueue:
    """Hands out a template's chunks, each with a trial of `trial_size` items, which may be 0."""

    def __init__(self, specs: Iterable[TemplateSpec], trial_size: int) -> None:
        self._unstarted = iter(specs)
        self._trial_size = trial_size
        self._stopped: list[Outcome] = []

    def next(self, has_built: bool) -> TemplateSpec | None:
        """Return a chunk to attempt, if any. `has_built` says whether an item has succeeded."""
        if self._stopped and has_built:  # The builder works, so that chunk had bad luck.
            rest = self._stopped.pop().remaining
            assert isinstance(rest, TemplateSpec)
            return replace(rest, trial=0, attempt=1)
        if len(self._stopped) >= STOPPED_TO_GIVE_UP:
            return None
        spec = next(self._unstarted, None)
        if spec is None or has_built or not self._trial_size:
            return spec
        return _with_trial(spec, self._trial_size)

    def set_aside(self, stopped: Outcome) -> None:
        """Keep the outcome of a chunk that has failed its trial."""
        self._stopped.append(stopped)

    def give_up(self, items: int) -> Counts:
        """Count the chunks that were set aside or never started, with an error if there are any.

        `items` is the `max_failures` with which there would have been no trial.
        """
        if not self._stopped:
            return Counts()
        counts = sum((outcome.counts for outcome in self._stopped), Counts())
        error = (
            f"stopped early: the {counts.failed:,} items tried all failed. Good documents are as "
            f"they were. To try every item, set max_failures to {items}."
        )
        unstarted = sum(len(spec.work) for spec in self._unstarted)
        return counts + Counts(errors=(error,), unfinished=unstarted)


def _with_trial(spec: TemplateSpec, size: int) -> TemplateSpec:
    """Move evenly spaced items that have not failed before to the front of the chunk."""
    failed_before = WorkFlag.FAILED_BEFORE.value
    fresh = [at for at, (_, flags, _) in enumerate(spec.work) if not flags & failed_before]
    size = min(size, len(fresh))
    chosen = {fresh[len(fresh) * number // size] for number in range(size)}
    on_trial = [spec.work[at] for at in sorted(chosen)]
    others = [item for at, item in enumerate(spec.work) if at not in chosen]
    return replace(spec, work=on_trial + others, trial=len(on_trial))
