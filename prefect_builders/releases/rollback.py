"""Rolling back: making the previous generations live again, without computing anything."""

from __future__ import annotations

import time
from contextlib import closing
from datetime import datetime

from prefect_builders.engine.definition import MapReduceDefinition, TemplateDefinition
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.stages import templates_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.releases import notes, swapping
from prefect_builders.releases.carried import mirror_unmarked_back
from prefect_builders.releases.departures import Departures
from prefect_builders.releases.orphans import carry_orphans_back
from prefect_builders.releases.staging import discard
from prefect_builders.releases.survey import Member, Selection, Survey, surveyed
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.stores.generations import LIVE


def roll_back(selection: Selection) -> Report:
    """Undo the latest `publish` among the selection's targets, even one that was cut short."""
    started = time.monotonic()
    with surveyed(selection, Options()) as survey:
        targets = list(survey.targets.values())
        _refuse_while_staged(targets)
        release = _latest_release(targets)
        publishing = [target for target in targets if target.record.is_publishing]
        called_off = [target for target in publishing if target.has(target.record.staged)]
        swapping.finish([target for target in publishing if target not in called_off])

        others = [target for target in targets if target not in called_off]
        chosen = [target for target in others if _can_roll_back(target, release)]
        if not (chosen or publishing):
            _let_runs_go_on(targets)
            raise ConfigurationError(f"{selection.name} has no previous release to go back to.")
        undecided = [target for target in chosen if not target.record.swap]
        departures = Departures(survey.members)
        lines = [line for target in undecided for line in _prepare(target, survey, departures)]
        for target in chosen:
            swapping.mirror_again(target)
        _hold_sinks(undecided)
        for target in undecided:
            swapping.decide_to_roll_back(target)
        swapping.finish(chosen)
        for target in called_off:  # Last, or its runs would read the release that is undone.
            swapping.call_off(target)
    if called_off:
        lines.insert(0, f"Called off the publishing of {_names(called_off)}.")
    if chosen:
        lines.insert(0, f"Rolled back {_names(chosen)}.")
    if first := [each for each in publishing if each not in chosen + called_off]:
        lines.append(f"The first release of {_names(first)} stays, as there is no earlier one.")
    seconds = time.monotonic() - started
    return Report(builder=selection.name, seconds=seconds, release=" ".join(lines))


def discard_staged(selection: Selection) -> Report:
    """Drop the staged generations of the selection's targets. The live ones stay as they are."""
    with surveyed(selection, Options()) as survey:
        staged = list(survey.staged().values())
        if not staged:
            raise ConfigurationError(f"{selection.name} has no staged release to discard.")
        for target in staged:
            discard(target.store)
    return Report(builder=selection.name, release=f"Discarded the staged {_names(staged)}.")


def _names(targets: list[ReleasedTarget]) -> str:
    return ", ".join(target.store.name for target in targets)


def _refuse_while_staged(targets: list[ReleasedTarget]) -> None:
    """Raise if a release is only staged. A `publish` of it may have been killed without a trace."""
    staged = [target for target in targets if target.record.staged]
    if staged and not any(each.record.swap or each.record.is_publishing for each in targets):
        raise ConfigurationError(
            f"the staged release of {_names(staged)} is not published, so there is nothing of it "
            "to undo. Discard it with `rollback --staged`. After that, `rollback` undoes the "
            "release that is live. Nothing was changed."
        )


def _latest_release(targets: list[ReleasedTarget]) -> str:
    """Return the id of the release that is being swapped, or else of the last one published."""
    for target in targets:
        if target.record.swap:
            return target.record.swap.release
        if target.record.is_publishing:
            return target.record.staged_release
    latest = max(targets, key=lambda target: target.record.published or datetime.min)
    return latest.record.live_release


def _can_roll_back(target: ReleasedTarget, release: str) -> bool:
    record = target.record
    return bool(record.swap or (record.previous and record.live_release == release))


def _let_runs_go_on(targets: list[ReleasedTarget]) -> None:
    for target in targets:
        notes.set_swapping(target, LIVE, False)


def _hold_sinks(targets: list[ReleasedTarget]) -> None:
    try:
        for target in targets:
            notes.hold_sink(target)
    except ConfigurationError:
        _let_runs_go_on(targets)
        raise


def _prepare(target: ReleasedTarget, survey: Survey, departures: Departures) -> list[str]:
    """Give the previous generation what only the live one has. Return what it could not take."""
    number = target.record.previous
    if not target.has(number):
        raise ConfigurationError(f"{target.name_of(number)} has been dropped, so it cannot return.")
    with closing(target.open(number)) as previous:
        mirror_unmarked_back(target.store, previous)
    for writer in survey.writers_of(target):
        for template in _templates_that_keep_orphans(writer):
            carry_orphans_back(template, number, departures)
    problems = target.generations.match_live(number)
    return [f"Not carried over to {target.store.name}: {problem}" for problem in problems]


def _templates_that_keep_orphans(member: Member) -> list[TemplateDefinition]:
    definition = member.definition
    if isinstance(definition, MapReduceDefinition) and not definition.archive:
        return []  # Finding its phases would take a fingerprint of code that may be broken.
    templates = [template for template, _ in templates_of(definition, Options())]
    return [template for template in templates if not template.orphan_policy.removes]
