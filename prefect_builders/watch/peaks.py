"""How large a watched builder and its inputs have been lately, so that slow losses add up."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from prefect_builders.engine.template.policy import PEAK_MINUTES, RecentPeaks
from prefect_builders.incremental.planner.input_sizes import InputSize


class _ItemPeak(NamedTuple):
    at: float
    items: int


class _InputPeak(NamedTuple):
    at: float
    size: InputSize


class Peaks:
    """Keeps the largest sizes that rounds have found in the last `PEAK_MINUTES`."""

    def __init__(self) -> None:
        self._items = deque[_ItemPeak]()  # from the largest, and oldest, down to the latest
        self._inputs: dict[str, _InputPeak] = {}
        self._has_refused = False

    def recent(self) -> RecentPeaks:
        items = self._items[0].items if self._items else 0
        inputs = {role: peak.size for role, peak in self._inputs.items() if _is_recent(peak.at)}
        return RecentPeaks(items, inputs)

    def note_refusal(self) -> None:
        """Note that a round has refused a loss. If a later one ends well, the loss was meant."""
        self._has_refused = True

    def note(self, items: int, inputs: Mapping[str, InputSize]) -> None:
        """Note the sizes that a round has found."""
        if self._has_refused:
            self._items.clear()
            self._inputs.clear()
            self._has_refused = False
        now = time.monotonic()

        while self._items and self._items[-1].items <= items:
            self._items.pop()
        while self._items and not _is_recent(self._items[0].at):
            self._items.popleft()
        self._items.append(_ItemPeak(now, items))

        largest = self.recent().inputs
        for role, size in inputs.items():
            if role not in largest or size.documents >= largest[role].documents:
                self._inputs[role] = _InputPeak(now, size)


def _is_recent(at: float) -> bool:
    return time.monotonic() - at <= 60 * PEAK_MINUTES
