"""Removing from a builder's side stores all that a build from nothing would not put there.

A *side store* lies beside a target, and holds records such as the cache or the failure log.
`side_stores.py` lists them. They may keep the data of a source document after it is deleted, until
the `prune` command removes it.
"""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime

from prefect_builders.engine.options import Options
from prefect_builders.engine.stages import templates_of
from prefect_builders.engine.template.planning import RunPlan, planned
from prefect_builders.errors import ConfigurationError
from prefect_builders.housekeeping import ledgers, side_stores
from prefect_builders.housekeeping.retire import removals_of_map_reduce
from prefect_builders.housekeeping.side_stores import SIDE_STORES
from prefect_builders.housekeeping.trimming import Trimming, dated_before, remove
from prefect_builders.incremental import ledger, marks
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.target.leftovers import too_many_removals
from prefect_builders.releases.record import read_record
from prefect_builders.releases.staging import discard
from prefect_builders.stores import Store


@dataclass
class Pruned:
    """What `prune` did for one builder.

    Attributes
    ----------
    removed : Counter
        The number of documents that were removed, by the title of their store.
    releases : list of str
        The staged and previous releases that were dropped.
    left : list of str
        What may still hold a deleted document's data, each with its remedy.
    """

    removed: Counter[str] = field(default_factory=Counter)
    releases: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


def prune(definition: Definition, before: datetime | None = None) -> Pruned:
    """Trim the side stores of a builder whose stores are connected.

    History from the time `before` on is kept: orphans, cached results, runs and releases.
    """
    pruned = Pruned()
    if definition.is_incremental:
        for stage, options in templates_of(definition, Options(retry_failed=False)):
            with planned(stage, options) as plan:
                _refuse_if_a_source_has_shrunk(plan)
                _trim_stage(Trimming(stage, plan, before), pruned)
                pruned.left += _left_in_target(plan)
        _drop_releases(definition.targets[0], before, pruned)
    for target in definition.targets[:1]:
        _trim_ledger(definition.name, target, before, pruned)
    return pruned


def _refuse_if_a_source_has_shrunk(plan: RunPlan) -> None:
    """Raise `ConfigurationError` if the builder has lost most of its input.

    A source that is only half loaded must not cost the results that were paid for.
    """
    if too_many_removals(plan.records, plan.findings) or plan.shrinkage():
        raise ConfigurationError(
            f"{plan.records.manifest.given_name} has lost most of its input since its last run, so "
            "it is not pruned. Check that its sources are whole, and run it first."
        )


def _trim_stage(trimming: Trimming, pruned: Pruned) -> None:
    """Trim each side store of one template, and remove the records of builders it replaced."""
    records = trimming.plan.records
    target = records.target.store
    for kind in SIDE_STORES:
        with closing(kind.beside(target)) as store:
            if not (kind.trim and store.exists()):
                continue
            pruned.removed[kind.title] += kind.trim(trimming, store)
            for owner in _former_owners(trimming, store):
                criteria = side_stores.owned_by(owner) | dated_before(trimming.before)
                pruned.removed[kind.title] += remove(store, criteria)
    if records.manifest.pairs:
        _trim_map_reduce(target, records.manifest.pairs, pruned)
    if not records.target.shared:  # Otherwise they may be another builder's, in its first run.
        in_use = {record.pairs for record in [records.manifest, *records.ownership.manifests]}
        for suffix in set(side_stores.pairs_suffixes(target)) - in_use:
            for removal in list(removals_of_map_reduce(target, suffix)):
                removal.carry_out()
                pruned.removed["the pairs of a replaced builder"] += removal.documents


def _former_owners(trimming: Trimming, store: Store) -> list[str]:
    """Return the builders with entries in a side store whose place another builder has taken."""
    records = trimming.plan.records
    known = {record.owner for record in records.ownership.manifests} | {trimming.owner}
    return [
        owner
        for owner in side_stores.owners_in(store) - known
        if not records.target.store.query_one(marks.owned_by(owner), [marks.TAG])
    ]


def _trim_map_reduce(target: Store, pairs_suffix: str, pruned: Pruned) -> None:
    """Drop all the partial results. They have no dates, and a run makes those that it needs."""
    pairs, partials = side_stores.stores_of_map_reduce(target, pairs_suffix)
    with closing(pairs), closing(partials):
        pruned.removed["the partial results"] += remove(partials, {})


def _left_in_target(plan: RunPlan) -> list[str]:
    """Describe each reason why the target itself may still hold a deleted document's data."""
    findings = plan.findings
    target = plan.records.target
    left = []
    if stale := len(findings.work) + findings.removals:
        left.append(f"{stale:,} items are not up to date. Run it, and prune again.")
    elif plan.records.before.name and plan.records.has_new_fingerprint:
        left.append("this is not the version that ran last. Run it, and prune again.")
    if failed := findings.failed_earlier:
        left.append(f"{failed:,} items have failed, and keep their old documents. See `failures`.")
    if plan.records.definition.orphan_policy.removes:
        return left
    if kept := target.store.count(marks.owned_by(target.owner, "(orphan|archived)")):
        why = "archive=True" if plan.records.definition.archive else "delete_orphans=False"
        left.append(f"{kept:,} documents without a source stay in {target.name}, by {why}.")
    return left


def _drop_releases(target: Store, before: datetime | None, pruned: Pruned) -> None:
    """Discard the staged and the previous release, unless `before` spares them.

    A release is a whole copy of the target, which no run brings up to date.
    """
    record = read_record(target)
    is_old = before is None or (record.published or datetime.min) < before
    pruned.releases += discard(target, staged=before is None, previous=is_old)
    if before is not None and record.staged:
        pruned.left.append("a release is staged. Publish it, or prune without --older-than.")


def _trim_ledger(name: str, target: Store, before: datetime | None, pruned: Pruned) -> None:
    """Remove the old runs that hold keys of items, except any that can still be resumed."""
    with closing(target.sibling(manifest.SUFFIX, manifest.KEY)) as store:
        manifests = [each for each in manifest.read_manifests(store) if each.given_name == name]
    with closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store:
        runs = ledgers.runs_of(store, name)
        resumable = list(ledgers.resumable(runs, manifests))
        ended = [run for run in runs if ledgers.names_items(run) and run not in resumable]
        old = [run for run in ended if before is None or run["at"] < before]
        ledgers.remove_runs(store, old)
    pruned.removed["the ledger's runs"] += len(old)
    if resumable:
        pruned.left.append("an unfinished run keeps its plan. Run it to its end, and prune again.")
