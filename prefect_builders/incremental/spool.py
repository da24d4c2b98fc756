"""A list that may be far too long for memory.

The planner keeps its lists of keys in spools, so that a plan for millions of items needs little
memory.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Generic, TypeVar

from prefect_builders import limits
from prefect_builders.stores.documents.spill import read_block, write_block

T = TypeVar("T")


class Spool(Generic[T]):
    """A list that moves to a temporary file as it grows. Add all entries, and then read them.

    Each entry has a weight, such as its number of documents, by which `split` shares them out.
    """

    def __init__(self) -> None:
        self.weight = 0
        self._file = tempfile.SpooledTemporaryFile(limits.SPOOL_MEMORY_BYTES)  # noqa: SIM115
        self._offsets: list[int] = []
        self._entries: list[T] = []
        self._weights: list[int] = []
        self._saved_entries = 0
        self._full_at = limits.SPOOL_PAGE_WEIGHT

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
        """Move the entries that are in memory to the end of the file."""
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        write_block((self._entries, self._weights), self._file)
        self._saved_entries += len(self._entries)
        self._full_at = self.weight + limits.SPOOL_PAGE_WEIGHT
        self._entries = []
        self._weights = []

    def __len__(self) -> int:
        return self._saved_entries + len(self._entries)

    def _pages(self) -> Iterator[tuple[list[T], list[int]]]:
        """Yield the entries and weights of each saved page, and then those still in memory."""
        for offset in self._offsets:
            self._file.seek(offset)
            yield read_block(self._file)
        yield self._entries, self._weights

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(entries for entries, _ in self._pages())

    def split(self, count: int) -> Iterator[list[T]]:
        """Yield exactly `count` lists of about equal weight, or one for each entry if fewer."""
        entries_left = len(self)
        weight_left = self.weight
        lists_left = min(count, entries_left)
        current: list[T] = []
        current_weight = 0
        for entry, weight in chain.from_iterable(starmap(zip, self._pages())):
            current.append(entry)
            current_weight += weight
            entries_left -= 1
            has_its_share = current_weight * lists_left >= weight_left
            if has_its_share or entries_left < lists_left:  # Each later list needs an entry.
                yield current
                weight_left -= current_weight
                lists_left -= 1
                current = []
                current_weight = 0

    def close(self) -> None:
        self._file.close()
