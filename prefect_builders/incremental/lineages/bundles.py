"""Reading items that have several documents each, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from prefect_builders import limits

Row = TypeVar("Row", bound=tuple[Any, ...])
Wanted = Sequence[tuple[Any, Any]]
"""The items to read, each as its key and its hint."""


def in_bundles(
    wanted: Wanted, weight: Callable[[Any], int], read: Callable[[Wanted], Iterator[Row]]
) -> Iterator[tuple[Wanted, list[Row]]]:
    """Yield bundles of whole items, each with the rows that `read` gives for the bundle.

    `weight` gives an item's number of documents from its hint. Each row ends with its size in
    bytes. A bundle that turns out too large is read again with half as many items, and a single
    item is taken at any size. So every turn of the loop either yields a bundle or halves one.
    """
    start = 0
    most_items = len(wanted)
    while start < len(wanted):
        bundle = _next_bundle(wanted, start, most_items, weight)
        rows = []
        size = 0
        for row in read(bundle):
            rows.append(row)
            size += row[-1]
            if size > limits.BUNDLE_BYTES and len(bundle) > 1:
                most_items = len(bundle) // 2
                break
        else:
            yield bundle, rows
            start += len(bundle)
            if size < limits.BUNDLE_BYTES // 4:  # A bundle twice as large is still safe.
                most_items = min(2 * most_items, len(wanted))


def _next_bundle(
    wanted: Wanted, start: int, most_items: int, weight: Callable[[Any], int]
) -> Wanted:
    """Take at least one item from `start` on, and stop once the bundle has enough documents."""
    last = min(start + most_items, len(wanted))
    end = start
    documents = 0
    while end < last and documents < limits.BUNDLE_DOCUMENTS:
        _, hint = wanted[end]
        documents += weight(hint)
        end += 1
    return wanted[start:end]
