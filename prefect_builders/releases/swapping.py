"""Carrying out a swap, in steps that can each be repeated after a kill.

1. Each target's record gets the `Swap`.
2. Runs are held back, on the live generation and on the incoming one.
3. The targets are swapped, upstream first, and then their side stores.
4. Runs are let go, and the record gives the generations their new roles.

A target whose incoming generation still exists has not been swapped, so its swap can be called off.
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
    """Record that the staged generation is to go live. The old one will get the reserved number."""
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
    """Record that the previous generation is to be live again."""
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
    """Give a swap that was cut short the hand-made documents as they are by now."""
    swap = target.record.swap
    if swap is None or target.store.reads_a_copy:  # The state of a sink has only results.
        return
    mirror = mirror_unmarked_back if swap.is_rollback else mirror_unmarked
    # Another process may finish the swap, and a write must not make the generation anew then.
    with closing(target.open(swap.incoming)) as incoming, pinned(incoming.pin()):
        if target.has(swap.incoming):
            mirror(target.store, incoming)


def resume(targets: Sequence[ReleasedTarget]) -> None:
    """Finish the swaps that an earlier process has left."""
    for target in targets:
        mirror_again(target)
    finish(targets)


def finish(targets: Sequence[ReleasedTarget]) -> None:
    """Do what is left of the swaps that have been decided for these targets."""
    swaps = [(target, target.record.swap) for target in targets if target.record.swap]
    for target, swap in swaps:
        if target.has(swap.incoming):
            notes.set_swapping(target, LIVE, True)
            standing = Standing.ROLLED_BACK if swap.is_rollback else Standing.REPLACED
            notes.hand_over(target, swap.incoming, standing)
    for target, swap in swaps:
        target.swap_documents(swap)
    for target, swap in swaps:
        target.swap_side_stores(swap)
    for target, swap in swaps:
        notes.set_swapping(target, LIVE, False)
        with suppress(OtherRelease):  # Another process has finished it too.
            _record_the_end(target, swap)


def _record_the_end(target: ReleasedTarget, swap: Swap) -> None:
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
    """End any `publish` that readers have yet to see. The release stays staged."""
    record = target.record
    if not record.is_publishing or not target.has(record.staged):
        return
    notes.set_swapping(target, record.staged, False)
    notes.set_swapping(target, LIVE, False)
    target.save(replace(record, swap=None, reserved=0))
