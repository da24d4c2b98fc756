"""The search for the item that took a worker down, when several were in flight.

`TemplateAttempt` calls `blame` when it loses a worker, and has the next worker run each of the
`groups` by itself.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

from prefect_builders.calls.in_flight import CallBegan, CallEnded

OUTAGE_AFTER = 8
"""After this many items in a row have each killed a worker, assume that every item would."""


class _Group(NamedTuple):
    """Items that were in flight when a worker was lost, and how that worker was lost."""

    positions: list[int]
    reason: str


class Suspects:
    """Halves the items that were in flight at a crash, until one item is alone with the fault.

    The supervisor keeps this. The oldest call need not be the guilty one, since one call can hold
    up all the others.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._in_flight: dict[int, Sequence[int]] = {}
        self._groups: list[_Group] = []
        self._cleared: set[int] = set()
        self._guilty_in_a_row = 0

    def note(self, note: CallBegan | CallEnded) -> None:
        """Take in a worker's note. The items of a call that has ended are no longer suspect."""
        if isinstance(note, CallBegan):
            self._calls += 1
            self._in_flight[note.positions[0]] = note.positions
        else:
            self._guilty_in_a_row = 0
            self._cleared.update(self._in_flight.pop(note.first_position))

    def take_calls(self) -> int:
        """Return how many calls have begun since this was last asked."""
        calls = self._calls
        self._calls = 0
        return calls

    def groups(self) -> list[list[int]]:
        """Return the items to try first. Each group is to run with nothing else in flight."""
        return [group.positions for group in self._groups]

    def blame(self, position: int, reason: str) -> dict[int, str]:
        """Note the loss of a worker whose current item was at `position`.

        Return the items that now count as failed, as a dict from position to reason. If several
        items were in flight, they are split into two groups to try again, and normally none has
        failed yet.
        """
        suspects = [each for positions in self._in_flight.values() for each in positions]
        if not suspects:  # Direct calls are not announced, as only one is ever in flight.
            suspects = [position]
        self._remove_from_groups(self._cleared.union(suspects))
        self._in_flight = {}
        self._cleared = set()
        if len(suspects) == 1:
            self._guilty_in_a_row += 1
            return dict.fromkeys(suspects, reason)
        # Bad items are often neighbours, and one after another they would look like an outage.
        random.shuffle(suspects)
        middle = len(suspects) // 2
        halves = [_Group(suspects[:middle], reason), _Group(suspects[middle:], reason)]
        self._groups = halves + self._groups
        if self._guilty_in_a_row >= OUTAGE_AFTER:
            return self._blame_all_groups()
        return {}

    def _remove_from_groups(self, positions: set[int]) -> None:
        groups = []
        for group in self._groups:
            if rest := [each for each in group.positions if each not in positions]:
                groups.append(_Group(rest, group.reason))
        self._groups = groups

    def _blame_all_groups(self) -> dict[int, str]:
        """Give up the search, and fail every item that is still a suspect."""
        doubt = f"with other items in flight, after {OUTAGE_AFTER} in a row had failed alone"
        reasons: dict[int, str] = {}
        for group in self._groups:
            reasons |= dict.fromkeys(group.positions, f"{group.reason}, {doubt}")
        self._groups = []
        return reasons
