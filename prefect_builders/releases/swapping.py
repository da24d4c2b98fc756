"""Swapping the live generation of a target for another one, to publish or to roll back.

A *generation* is a numbered copy of a target. A swap makes the *incoming* generation live, and the
one that was live is the *outgoing* generation. The target's `record` says which generation is
staged and which is the previous one. Each step can be repeated if the process is killed:

1. `decide_to_publish` or `decide_to_roll_back` saves a `Swap` in each target's record.
2. `finish` holds back runs, on the live generation and on the incoming one.
3. `finish` swaps the targets, upstream first, and then their side stores, such as the manifests.
4. `finish` lets runs go on, and saves the generations' new roles in each record.

The incoming generation loses its number when it becomes live. So if `target.has(swap.incoming)` is
still true, the target has not been swapped, and readers still see the old documents.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest.release_note import Standing
from prefect_builders.releases import notes
from prefect_builders.releases.carried import mirror_unmarked, mirror_unmarked_back
from prefect_builders.releases.record import OtherRelease, Swap
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.stores.generations import LIVE
from prefect_builders.stores.pins import pinned


def refuse_unfinished_swap(target: ReleasedTarget) -> None:
    """Raise `ConfigurationError` if a swap of the target is under way, or was cut short."""
    swap = target.record.swap
    if swap is None:
        return
    remedy = "Finish it with `publish`, or undo it with `rollback`."
    if swap.is_rollback:
        remedy = "Finish it with `rollback`."
    raise ConfigurationError(f"a swap of {target.store.name} has not ended. {remedy}")


def decide_to_publish(target: ReleasedTarget) -> None:
    """Save the decision to make the staged generation live. `finish` does the swap.

    The outgoing generation gets the number that `publish` has reserved for it in the record.
    """
    record = target.record
    swap = Swap(
        is_rollback=False,
        release=record.staged_release,
        incoming=record.staged,
        outgoing=record.reserved,
        suffixes=target.add_missing_side_stores(record.staged),
    )
    target.save(replace(record, swap=swap, reserved=0))


def decide_to_roll_back(target: ReleasedTarget) -> None:
    """Save the decision to make the previous generation live again. `finish` does the swap."""
    record = target.record
    swap = Swap(
        is_rollback=True,
        release=record.live_release,
        incoming=record.previous,
        outgoing=record.last_number + 1,
        suffixes=target.add_missing_side_stores(record.previous),
    )
    target.save(replace(record, swap=swap, last_number=swap.outgoing))


def mirror_again(target: ReleasedTarget) -> None:
    """Update the hand-made documents in the incoming generation of an unfinished swap.

    A hand-made document is one that no builder wrote. Someone may have added, edited or deleted
    such documents in the live target since the swap was interrupted. Finishing the swap would lose
    those changes, so they are repeated in the incoming generation first.
    """
    swap = target.record.swap
    # `reads_a_copy` is true of a sink. Its state holds only results, so there is nothing to mirror.
    if swap is None or target.store.reads_a_copy:
        return
    mirror = mirror_unmarked_back if swap.is_rollback else mirror_unmarked
    # Another process may finish the swap meanwhile, so that the incoming generation is gone. The
    # pin makes a write fail in that case, instead of creating the generation again.
    with closing(target.open(swap.incoming)) as incoming, pinned(incoming.pin()):
        if target.has(swap.incoming):
            mirror(target.store, incoming)


def resume(targets: Sequence[ReleasedTarget]) -> None:
    """Finish any interrupted swaps of these targets, after updating the hand-made documents."""
    for target in targets:
        mirror_again(target)
    finish(targets)


def finish(targets: Sequence[ReleasedTarget]) -> None:
    """Carry out the swap that is saved in each target's record. Skip targets that have none.

    Each step is done for all the targets before the next step begins.
    """
    swaps = [(target, target.record.swap) for target in targets if target.record.swap]
    for target, swap in swaps:
        if target.has(swap.incoming):
            notes.set_swapping(target, LIVE, True)
            # `hand_over` holds back runs on the incoming generation, and bars the outgoing version
            # of each changed builder from running on it. `standing` is the reason for the bar.
            standing = Standing.ROLLED_BACK if swap.is_rollback else Standing.REPLACED
            notes.hand_over(target, swap.incoming, standing)
    for target, swap in swaps:
        target.swap_documents(swap)
    for target, swap in swaps:
        target.swap_side_stores(swap)
    for target, swap in swaps:
        notes.set_swapping(target, LIVE, False)
        with suppress(OtherRelease):  # Another process has finished the same swap.
            _record_the_end(target, swap)


def _record_the_end(target: ReleasedTarget, swap: Swap) -> None:
    """Remove the finished swap from the target's record, and save the generations' new roles.

    After a publish, the outgoing generation is the previous one, if the store has kept it. After a
    rollback there is no previous generation.
    """
    record = replace(target.record, swap=None, previous=0)
    if not swap.is_rollback:
        record = replace(
            record,
            staged=0,
            staged_release="",
            previous=swap.outgoing if target.has(swap.outgoing) else 0,
            live_release=swap.release,
            published=utc_now(),
        )
    target.save(record)


def call_off(target: ReleasedTarget) -> None:
    """Cancel an unfinished `publish`, and let runs go on. The release stays staged.

    Do nothing if the target is not being published, or has been swapped already.
    """
    record = target.record
    if not record.is_publishing or not target.has(record.staged):
        return
    notes.set_swapping(target, record.staged, False)
    notes.set_swapping(target, LIVE, False)
    target.save(replace(record, swap=None, reserved=0))
