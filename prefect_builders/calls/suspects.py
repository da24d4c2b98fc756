"""Finding the item that took a worker down, when several were in flight."""

from __future__ import annotations

import random
from collections.abc import Sequence

from prefect_builders.calls.in_flight import CallBegan, CallEnded

OUTAGE_AFTER = 8
"""So many items killing a worker, with no call ending between, are taken for an outage."""


class Suspects:
    """The supervisor's side. It halves what was in flight until one item is alone with the fault.

    The oldest call need not be the guilty one, since one call can hold up all the others.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._in_flight: dict[int, Sequence[int]] = {}
        self._groups: list[tuple[list[int], str]] = []
        self._cleared: set[int] = set()
        self._guilty_in_a_row = 0

    def note(self, note: CallBegan | CallEnded) -> None:
        if isinstance(note, CallBegan):
            self._calls += 1
            self._in_flight[note.positions[0]] = note.positions
        else:
            self._guilty_in_a_row = 0
            self._cleared.update(self._in_flight.pop(note.first_position))

    def take_calls(self) -> int:
        """How many calls have begun since this was last asked."""
        calls, self._calls = self._calls, 0
        return calls

    def groups(self) -> list[list[int]]:
        """The items to try first: each group by itself, with nothing else in flight."""
        return [group for group, _ in self._groups]

    def blame(self, position: int, reason: str) -> dict[int, str]:
        """The worker was lost at `position`. Gives the items that have failed, with the reasons."""
        flying = [at for positions in self._in_flight.values() for at in positions] or [position]
        dealt_with = self._cleared.union(flying)
        rest = (([at for at in group if at not in dealt_with], why) for group, why in self._groups)
        self._groups = [(group, why) for group, why in rest if group]
        self._in_flight, self._cleared = {}, set()
        if len(flying) == 1:
            self._guilty_in_a_row += 1
            return {flying[0]: reason}
        # Bad items are often neighbours, and one after another they would look like an outage.
        random.shuffle(flying)
        middle = len(flying) // 2
        self._groups[:0] = [(flying[:middle], reason), (flying[middle:], reason)]
        if self._guilty_in_a_row < OUTAGE_AFTER:
            return {}
        groups, self._groups = self._groups, []
        unsure = f"with other items in flight, after {OUTAGE_AFTER} in a row had failed alone"
        return {at: f"{why}, {unsure}" for group, why in groups for at in group}
