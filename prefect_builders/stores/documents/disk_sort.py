"""Sorting more rows than fit in memory."""

import heapq
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, TypeVar

from prefect_builders import limits
from prefect_builders.stores.documents.spill import read_block, write_block

T = TypeVar("T")


def sort_on_disk(
    rows: Iterable[T], key: Callable[[T], Any], size: Callable[[T], int] | None = None
) -> Iterator[T]:
    """Sort stably in bounded memory, by merging sorted runs from a temporary file.

    Give `size`, a function that returns a row's bytes, when rows can be large.
    """
    rows = iter(rows)
    run, full = _next_run(rows, size)
    if not full:
        run.sort(key=key)
        yield from run
        return
    with tempfile.TemporaryFile() as file:
        readers = []
        bounds = []  # The first and the last key of each run.
        while run:
            run.sort(key=key)
            bounds += [key(run[0]), key(run[-1])]
            offsets = _spill(run, file)
            readers.append(chain.from_iterable(_blocks(file, offsets)))
            run.clear()  # Otherwise two runs would be in memory at once.
            run, _ = _next_run(rows, size)
        if bounds == sorted(bounds):  # The runs do not overlap, as when the rows came in order.
            yield from chain(*readers)
        else:
            yield from heapq.merge(*readers, key=key)


def _next_run(rows: Iterator[T], size: Callable[[T], int] | None) -> tuple[list[T], bool]:
    """Return the next rows to sort in memory, and whether a limit cut them short."""
    if size is None:
        run = list(islice(rows, limits.SORT_RUN_ROWS))
        return run, len(run) == limits.SORT_RUN_ROWS
    run = []
    total = 0
    for row in rows:
        run.append(row)
        total += size(row)
        if total >= limits.SORT_RUN_BYTES or len(run) == limits.SORT_RUN_ROWS:
            return run, True
    return run, False


def _spill(run: list[T], file: IO[bytes]) -> list[int]:
    """Write a sorted run in blocks, and return where each block begins."""
    step = len(run) // limits.SORT_BLOCKS_PER_RUN + 1
    offsets = []
    for start in range(0, len(run), step):
        offsets.append(file.tell())
        write_block(run[start : start + step], file)
    return offsets


def _blocks(file: IO[bytes], offsets: list[int]) -> Iterator[Any]:
    for offset in offsets:
        file.seek(offset, os.SEEK_SET)
        yield read_block(file)
