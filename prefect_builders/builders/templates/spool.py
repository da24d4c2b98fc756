"""A list that may be far too long for memory."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
PAGE_WEIGHT = 5_000


class Spool(Generic[T]):
    """Entries are added, and then read in order. Each has a weight, for an even split."""

    def __init__(self) -> None:
        self.weight = 0
        self._file = tempfile.SpooledTemporaryFile(max_size=2**20)  # noqa: SIM115
        self._offsets: list[int] = []
        self._page: list[tuple[T, int]] = []
        self._saved_entries = self._saved_weight = 0

    def add(self, entry: T, weight: int = 1) -> None:
        self._page.append((entry, weight))
        self.weight += weight
        if self.weight - self._saved_weight >= PAGE_WEIGHT:
            self._offsets.append(self._file.seek(0, 2))
            pickle.dump(self._page, self._file)
            self._saved_entries, self._saved_weight, self._page = len(self), self.weight, []

    def keeping(self, entries: Iterator[T]) -> Iterator[T]:
        """Pass the entries on, and add each."""
        for entry in entries:
            self.add(entry)
            yield entry

    def __len__(self) -> int:
        return self._saved_entries + len(self._page)

    def _weighed(self) -> Iterator[tuple[T, int]]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield from pickle.load(self._file)
        yield from self._page

    def __iter__(self) -> Iterator[T]:
        return (entry for entry, _ in self._weighed())

    def split(self, count: int) -> Iterator[list[T]]:
        """Exactly `count` runs of about equal weight, or one for each entry if they are fewer."""
        entries, weight, count = len(self), self.weight, min(count, len(self))
        run: list[T] = []
        taken = 0
        for entry, its_weight in self._weighed():
            run.append(entry)
            taken, entries = taken + its_weight, entries - 1
            if taken * count >= weight or entries < count:
                yield run
                run, weight, taken, count = [], weight - taken, 0, count - 1

    def close(self) -> None:
        self._file.close()
