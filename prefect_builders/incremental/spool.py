"""A list that may be far too long for memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Generic, TypeVar

from prefect_builders import limits
from prefect_builders.stores.documents.spill import read_block, write_block

T = TypeVar("T")


class Spool(Generic[T]):
    """Entries are added, and then read in order. Each has a weight, for an even split."""

    def __init__(self) -> None:
        self.weight = 0
        self._file = tempfile.SpooledTemporaryFile(limits.SPOOL_MEMORY_BYTES)  # noqa: SIM115
        self._offsets: list[int] = []
        self._entries: list[T] = []
        self._weights: list[int] = []
        self._saved_entries, self._full_at = 0, limits.SPOOL_PAGE_WEIGHT

    def add(self, entry: T, weight: int = 1) -> None:
        self._entries.append(entry)
        self._weights.append(weight)
        self.weight += weight
        if self.weight >= self._full_at:
            self._save_page()

    def extend(self, entries: list[T], weights: list[int]) -> None:
        self._entries += entries
        self._weights += weights
        self.weight += sum(weights)
        if self.weight >= self._full_at:
            self._save_page()

    def _save_page(self) -> None:
        self._offsets.append(self._file.seek(0, 2))
        write_block((self._entries, self._weights), self._file)
        self._saved_entries, self._full_at = len(self), self.weight + limits.SPOOL_PAGE_WEIGHT
        self._entries, self._weights = [], []

    def __len__(self) -> int:
        return self._saved_entries + len(self._entries)

    def _pages(self) -> Iterator[tuple[list[T], list[int]]]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield read_block(self._file)
        yield self._entries, self._weights

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(entries for entries, _ in self._pages())

    def split(self, count: int) -> Iterator[list[T]]:
        """Exactly `count` runs of about equal weight, or one for each entry if they are fewer."""
        entries, weight, count = len(self), self.weight, min(count, len(self))
        run: list[T] = []
        taken = 0
        for entry, its_weight in chain.from_iterable(starmap(zip, self._pages())):
            run.append(entry)
            taken, entries = taken + its_weight, entries - 1
            if taken * count >= weight or entries < count:
                yield run
                run, weight, taken, count = [], weight - taken, 0, count - 1

    def close(self) -> None:
        self._file.close()
