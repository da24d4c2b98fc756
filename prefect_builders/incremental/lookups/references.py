"""The values by which an item refers to other documents, and those by which one is found."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from typing import Any

from prefect_builders.incremental.streams import PLAIN
from prefect_builders.stores.documents.values import is_position, opened, order_key

Reference = tuple[Any, ...]
"""The `order_key` of one value for each path."""
References = dict[Reference, tuple[Any, ...]]
"""Distinct references, each with its values."""

_Paths = list[tuple[int, list[str]]]
_Values = list[tuple[int, Any]]


def references_at(paths: Sequence[str], whole_lists: bool = False) -> Callable[[Any], References]:
    """A function from a document, or a list of them, to what it holds at `paths`.

    A list stands for each of its members and, with `whole_lists`, for itself too. Paths through
    one list stay together, so "lines.sku" and "lines.depot" give one pair for each line.
    A reference with a missing or null part is left out.
    """
    numbered = [(number, path.split(".")) for number, path in enumerate(paths)]

    def references(item: Any) -> References:
        found = (tuple(v for _, v in sorted(row)) for row in _reach(item, numbered, whole_lists))
        return {tuple(map(order_key, values)): values for values in found}

    def usually_plain(item: Any) -> References:
        if type(item) is dict:
            values = tuple(map(item.get, paths))
            if PLAIN.issuperset(map(type, values)):
                return {tuple(map(order_key, values)): values}
        return references(item)

    return references if any("." in path for path in paths) else usually_plain


def _reach(value: Any, paths: _Paths, whole_lists: bool) -> Iterator[_Values]:
    """Each way to give all of the numbered paths a value."""
    value, is_list = opened(value), isinstance(value, list | tuple)
    choices: list[Any] = []
    through: _Paths = []
    by_head: dict[str, _Paths] = {}
    for number, parts in paths:
        if not parts:
            ends = [*value, *[value] * whole_lists] if is_list else [value]
            choices.append([[(number, end)] for end in ends if end is not None])
        elif is_list and not is_position(parts[0]):
            through.append((number, parts))
        else:
            by_head.setdefault(parts[0], []).append((number, parts[1:]))
    if through:
        inner = (each for each in value if not isinstance(each, list | tuple))  # as in MongoDB
        choices.append([row for each in inner for row in _reach(each, through, whole_lists)])
    for head, rest in by_head.items():
        choices.append(_reach(_child(value, head), rest, whole_lists))
    return (list(chain.from_iterable(rows)) for rows in product(*choices))


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return value[int(name)] if int(name) < len(value) else None
    return value.get(name) if isinstance(value, dict) else None
