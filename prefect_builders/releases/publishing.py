"""Publishing a staged release: catching up, checking again, and swapping."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import joined
from prefect_builders.engine.report import Report
from prefect_builders.errors import ConfigurationError, StoreUnavailable
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE, IF_MEANT
from prefect_builders.releases import notes, swapping
from prefect_builders.releases.carried import mirror_unmarked, results_in_the_way
from prefect_builders.releases.departures import Departures
from prefect_builders.releases.orphans import carry_unknown_items, save_removed_orphans
from prefect_builders.releases.record import read_record
from prefect_builders.releases.survey import Member, Selection, Survey, SurveyedTemplate, surveyed
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.releases.twins import Twins
from prefect_builders.stores import Store
from prefect_builders.stores.documents.paths import get_path

NOT_PUBLISHED = "Nothing was published."


def publish(selection: Selection, options: Options) -> Report:
    """Bring the staged targets up to date, run their checks, and make them live if all is well.

    The selection's other builders are run in place. A `publish` that was cut short is finished.
    """
    if options.full or options.query or options.limit:
        raise ConfigurationError("publish builds what is stale, and takes no full, query or limit.")
    started = time.monotonic()
    with surveyed(selection, options) as survey:
        resumed = _finish_earlier_swaps(survey)
        staged = list(survey.staged().values())
        if not (staged or resumed):
            raise ConfigurationError(f"{selection.name} has no staged release. Use `run --stage`.")
        report = Report(builder=selection.name)
        if staged:
            report = _catch_up_and_swap(selection, survey, options)
        if not report.ok:
            return replace(report, release=NOT_PUBLISHED)
        published = resumed + staged
        for target in published:
            target.drop_unused()
        if _needs_a_run_in_place(selection, survey, published, options, bool(resumed)):
            report = joined(report, selection.run(selection.builders, options))
    names = ", ".join(target.store.name for target in published)
    return replace(report, seconds=time.monotonic() - started, release=f"Published {names}.")


def _finish_earlier_swaps(survey: Survey) -> list[ReleasedTarget]:
    unfinished = [target for target in survey.targets.values() if target.record.swap]
    for target in unfinished:
        if target.record.swap and target.record.swap.is_rollback:
            swapping.refuse_unfinished_swap(target)
    swapping.resume(unfinished)
    return unfinished


def _catch_up_and_swap(selection: Selection, survey: Survey, options: Options) -> Report:
    targets = list(survey.staged().values())
    twins = _staged_twins(survey, options)
    builders = dict(selection.builders) | {name: twin.builder for name, twin in twins.items()}
    departures = Departures(survey.members)
    with ExitStack() as unless_published:
        for target in targets:
            survey.refuse_other_writers(target)
            # They may have been staged at different times, and must be rolled back as one.
            target.record = replace(target.record, staged_release=targets[0].record.staged_release)
            target.reserve()
            unless_published.callback(_give_up, target)
        for target in targets:
            _match_live(target)
            target.drop_unused()
            if not target.store.reads_a_copy:  # The old code goes on serving during the copy.
                target.keep_live(target.record.reserved)
            _carry_over(target, survey.writers_of(target), twins, departures)
        report = selection.run(builders, options)
        if not report.ok:
            return report
        for target in targets:
            _last_look(target, survey.writers_of(target), options)
        for target in targets:
            for live, twin in _phases(survey.writers_of(target), twins):
                save_removed_orphans(live, twin)
        for target in targets:
            if target.store.reads_a_copy:  # A sink and its state must be kept as of one moment.
                notes.hold_sink(target, options.take_over)
                target.keep_live(target.record.reserved)
        for target in targets:
            swapping.decide_to_publish(target)
        unless_published.pop_all()
    swapping.finish(targets)
    return report


def _last_look(target: ReleasedTarget, writers: list[Member], options: Options) -> None:
    """Carry over what the live target has gained during the run, and refuse any loss not meant."""
    with closing(target.open(target.record.staged)) as staged:
        mirror_unmarked(target.store, staged)
        if not options.take_over:
            _refuse_to_replace_hand_made(target.store, staged)
        if not options.allow_deletes:
            _refuse_large_loss(target, staged.count(), writers)
    _match_live(target)


def _give_up(target: ReleasedTarget) -> None:
    """Leave a target as it was before `publish`. If its store is lost, the next command does so."""
    with suppress(StoreUnavailable):
        if read_record(target.store).save == target.record.save:  # or another has taken over
            swapping.call_off(target)
            target.drop_unused()


def _staged_twins(survey: Survey, options: Options) -> dict[str, Member]:
    """Return the staged builders' twins by name. Refuse any code that has not been staged."""
    staged = survey.staged()
    numbers = {identity: target.record.staged for identity, target in staged.items()}
    for target in staged.values():
        if not target.has(target.record.staged):
            raise ConfigurationError(
                f"{target.name_of(target.record.staged)} has been dropped. Use `run --stage` again."
            )
    maker = Twins(numbers, survey.cleanup)
    twins = {}
    for member in survey.members:
        if member.target.identity in staged:
            twins[member.name] = Member(member.name, maker.of(member.definition), options)
        if any(phase.has_new_code for phase in twins.get(member.name, member).phases):
            raise ConfigurationError(
                f"this version of {member.name} has not been staged. Use `run --stage` first, or "
                f"publish with the code that was staged. {NOT_PUBLISHED}"
            )
    return twins


def _match_live(target: ReleasedTarget) -> None:
    if problems := target.generations.match_live(target.record.staged):
        raise ConfigurationError(
            f"the staged release does not fit {target.store.name}: {problems[0]} Change the code "
            "or the collection, or start again with `rollback --staged` and `run --stage`. "
            + NOT_PUBLISHED
        )


def _carry_over(
    target: ReleasedTarget, writers: list[Member], twins: dict[str, Member], departures: Departures
) -> None:
    with closing(target.open(target.record.staged)) as staged:
        mirror_unmarked(target.store, staged)
    for live, twin in _phases(writers, twins):
        carry_unknown_items(live, twin, departures)


def _phases(
    writers: list[Member], twins: dict[str, Member]
) -> Iterator[tuple[SurveyedTemplate, SurveyedTemplate]]:
    """Yield each phase of these builders, together with that of its staged twin."""
    for writer in writers:
        yield from zip(writer.phases, twins[writer.name].phases, strict=True)


def _refuse_to_replace_hand_made(live: Store, staged: Store) -> None:
    if result := next(results_in_the_way(live, staged), None):
        raise ConfigurationError(
            f"{live.name} has a document that no builder wrote, with {live.key} "
            f"{show_key(get_path(result, live.key))}, and the release has a result for that key. "
            f"Delete the document, or replace it with --take-over (take_over=True). {NOT_PUBLISHED}"
        )


def _refuse_large_loss(target: ReleasedTarget, remaining: int, writers: list[Member]) -> None:
    """Raise if the swap would take more of the live documents away than a run may."""
    share = min(writer.phases[-1].definition.max_delete for writer in writers)
    present = target.store.count()
    if present - remaining > max(ALWAYS_REMOVABLE, share * present):
        raise ConfigurationError(
            f"{target.store.name} would go from {present:,} documents to {remaining:,}, which is a "
            f"greater loss than max_delete={share:g} allows. {IF_MEANT} {NOT_PUBLISHED}"
        )


def _needs_a_run_in_place(
    selection: Selection,
    survey: Survey,
    published: list[ReleasedTarget],
    options: Options,
    is_resumed: bool,
) -> bool:
    """Return whether a run must follow the swap: to call `finalize`, or to build what is stale."""
    if is_resumed:  # Time has passed since the catching up, and the code may have been edited.
        members = [Member(name, builder, options) for name, builder in selection.builders.items()]
        return not any(phase.has_new_code for member in members for phase in member.phases)
    identities = {target.store.identity for target in published}
    for member in survey.members:
        if member.target.identity not in identities:
            if member.reads_any(identities):
                return True
        elif "finalize" in member.definition.overrides:
            return True
    return False
