"""Staging: building beside the live targets, with ordinary runs on new generations of them."""

from __future__ import annotations

import secrets
from contextlib import closing
from dataclasses import replace
from typing import Any

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.releases import notes
from prefect_builders.releases.carried import carry_unmarked
from prefect_builders.releases.survey import Member, Selection, Survey, SurveyedTemplate, surveyed
from prefect_builders.releases.swapping import refuse_unfinished_swap
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.releases.twins import Twins
from prefect_builders.stores import Store
from prefect_builders.stores.generations import LIVE


def stage(selection: Selection, options: Options) -> Report:
    """Build the changed builders, and those downstream of them, beside their live targets.

    If none has changed, all are staged. Staging again goes on with what is there.
    """
    with surveyed(selection, options) as survey:
        targets = _targets_to_stage(survey, options)
        members = [each for each in survey.members if each.target.identity in targets]
        _refuse_what_cannot_work(survey, targets, members)
        release = secrets.token_hex(8)
        for target in targets.values():
            _open_for_staging(target, survey.writers_of(target), options, release)
        numbers = {identity: target.record.staged for identity, target in targets.items()}
        maker = Twins(numbers, survey.cleanup)
        twins = {each.name: _checked_twin(each, maker, options) for each in members}
        report = selection.run(twins, options)
        places = ", ".join(each.name_of(each.record.staged) for each in targets.values())
    return replace(report, release=f"Staged in {places}. Nothing is published yet.")


def _checked_twin(member: Member, maker: Twins, options: Options) -> Any:
    """Return a builder's twin. The builder must take the twin's results for its own later."""
    twin = Member(member.name, maker.of(member.definition), options)
    for own, staged in zip(member.phases, twin.phases, strict=True):
        if not notes.has_same_code(own.now, staged.now):
            raise ConfigurationError(
                f"{member.name} has another fingerprint on its staged stores than on the live "
                "ones. Keep each store in a plain attribute or a Lookup, or run without staging."
            )
    return twin.builder


def _targets_to_stage(survey: Survey, options: Options) -> dict[str, ReleasedTarget]:
    chosen = set(survey.staged())
    for member in survey.members:
        if any(phase.has_changed for phase in member.phases):
            chosen.add(member.target.identity)
    if options.full or not chosen:
        return survey.targets
    while readers := _other_readers(survey, chosen):
        chosen |= readers
    return {identity: each for identity, each in survey.targets.items() if identity in chosen}


def _other_readers(survey: Survey, chosen: set[str]) -> set[str]:
    """Return the other targets whose builders read one of the chosen ones."""
    others = [member for member in survey.members if member.target.identity not in chosen]
    return {member.target.identity for member in others if member.reads_any(chosen)}


def _refuse_what_cannot_work(
    survey: Survey, targets: dict[str, ReleasedTarget], members: list[Member]
) -> None:
    for target in targets.values():
        refuse_unfinished_swap(target)
        target.generations.check()
        survey.refuse_other_writers(target)
    trial = Twins(dict.fromkeys(targets, 1), survey.cleanup)
    for member in members:
        if "update_targets" in member.definition.overrides and len(member.phases) == 1:
            raise ConfigurationError(
                f"{member.name} has its own update_targets, which might write to live collections. "
                "Move that work into the function or into finalize, or run without staging."
            )
        trial.of(member.definition)


def _open_for_staging(
    target: ReleasedTarget, writers: list[Member], options: Options, release: str
) -> None:
    """See that the target has a staged generation, and that its new code is not run in place."""
    phases = [phase for writer in writers for phase in writer.phases]
    number = target.record.staged
    if not (number and target.has(number)):
        target.record = replace(target.record, staged=0)
        empty = all(_rebuilds_all(each, options) for each in phases)
        number = _new_generation(target, empty, options.take_over)
    target.save(replace(target.record, staged=number, staged_release=release, reserved=0))
    notes.set_swapping(target, LIVE, False)  # A killed `publish` may have left runs held back.
    notes.admit_any_version(target, number)
    for phase in phases:
        with closing(_manifests_of(phase)) as manifests:
            notes.bar_staged_version(manifests, phase.now)


def _manifests_of(phase: SurveyedTemplate) -> Store:
    return phase.definition.target.sibling(manifest.SUFFIX, manifest.KEY)


def _rebuilds_all(phase: SurveyedTemplate, options: Options) -> bool:
    """Return whether a run has no use for the live documents, so that copying them is a waste."""
    definition = phase.definition
    is_paid = definition.function.cache_on or definition.function.rate_limit
    if is_paid or options.keep_results or options.take_over or not definition.orphan_policy.removes:
        return False
    is_known = bool(phase.before.name)
    return is_known and (phase.has_new_fingerprint or options.full)


def _new_generation(target: ReleasedTarget, empty: bool, take_over: bool) -> int:
    number = target.reserve()
    target.drop_unused()
    try:
        if not empty:  # A sink and its state are copied apart, so no run may write in between.
            notes.hold_sink(target, take_over)
        target.create(number, empty=empty)
    finally:
        notes.set_swapping(target, LIVE, False)
    notes.start_afresh(target, number)
    if empty:
        with closing(target.open(number)) as staged:
            carry_unmarked(target.store, staged)
    return number


def discard(target: Store, *, staged: bool = True, previous: bool = False) -> list[str]:
    """Drop a target's staged release, its previous one, or both. Return the names of those dropped.

    Generations that a rollback or a kill has left behind go in any case.
    """
    released = ReleasedTarget(target)
    record = released.record
    if not record.save:
        return []
    refuse_unfinished_swap(released)
    before = released.generations.numbers()
    if staged:
        record = replace(record, staged=0, staged_release="", reserved=0)
    if previous:
        record = replace(record, previous=0)
    released.save(record)
    if staged:
        notes.forget_staged_version(released)
        notes.set_swapping(released, LIVE, False)
    released.drop_unused()
    return [released.name_of(number) for number in before if number not in record.in_use]
