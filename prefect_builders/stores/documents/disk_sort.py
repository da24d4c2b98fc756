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
    """Sort stably in flat memory. Give `size`, a row's bytes, when rows can be large."""
    rows = iter(rows)
    run, full = _next_run(rows, size)
    if not full:
        run.sort(key=key)
        yield from run
        return
    with tempfile.TemporaryFile() as file:
        runs, ends = [], []
        while run:
            run.sort(key=key)
            ends += [key(run[0]), key(run[-1])]
            runs.append(_spill(run, file))
            run.clear()
            run, _ = _next_run(rows, size)
        readers = [chain.from_iterable(_blocks(file, offsets)) for offsets in runs]
        yield from chain(*readers) if ends == sorted(ends) else heapq.merge(*readers, key=key)


def _next_run(rows: Iterator[T], size: Callable[[T], int] | None) -> tuple[list[T], bool]:
    """The next rows to sort in memory, and whether a limit cut them short."""
    if size is None:
        run = list(islice(rows, limits.SORT_RUN_ROWS))
        return run, len(run) == limits.SORT_RUN_ROWS
    run, total = [], 0
    for row in rows:
        run.append(row)
        total += size(row)
        if total >= limits.SORT_RUN_BYTES or len(run) == limits.SORT_RUN_ROWS:
            return run, True
    return run, False


def _spill(run: list[T], file: IO[bytes]) -> list[int]:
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
