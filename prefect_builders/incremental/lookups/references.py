"""The values by which an item refers to other documents, and by which a document is found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from prefect_builders.incremental.streams import PLAIN
from prefect_builders.stores.documents.paths import MISSING, child, is_position, opened
from prefect_builders.stores.documents.values import order_key

Reference = tuple[Any, ...]
"""The `order_key` of one value for each path."""
References = dict[Reference, tuple[Any, ...]]
"""Distinct references, each with its values."""

_Paths = dict[int, list[str]]
"""The parts that remain of some paths, by the number of each path."""
_Values = dict[int, Any]
"""One value for each of some paths, by the number of the path."""


def references_at(paths: Sequence[str], whole_lists: bool = False) -> Callable[[Any], References]:
    """Return a function that gives the references at `paths` in a document, or in a list of them.

    A list stands for each of its members and, with `whole_lists`, for itself too. Paths through
    one list stay together, so "lines.sku" and "lines.depot" give one pair for each line.
    A reference with a missing or null part is left out.
    """
    numbered = {number: path.split(".") for number, path in enumerate(paths)}

    def any_references(item: Any) -> References:
        references = {}
        for by_number in _combinations(item, numbered, whole_lists):
            values = tuple(by_number[number] for number in numbered)
            references[tuple(map(order_key, values))] = values
        return references

    def top_level_references(item: Any) -> References:
        # This runs for every item, and the usual reference is one plain value in one field.
        if type(item) is dict:
            values = tuple(map(item.get, paths))
            if PLAIN.issuperset(map(type, values)):
                return {tuple(map(order_key, values)): values}
        return any_references(item)

    if any("." in path for path in paths):
        return any_references
    return top_level_references


def _combinations(value: Any, paths: _Paths, whole_lists: bool) -> Iterator[_Values]:
    """Yield each way in which all of the paths have a value below `value`."""
    value = opened(value)
    is_list = isinstance(value, list | tuple)
    choices: list[Iterable[_Values]] = []
    through_the_list: _Paths = {}
    by_first_part: dict[str, _Paths] = {}
    for number, parts in paths.items():
        if not parts:
            choices.append([{number: end} for end in _ends(value, whole_lists)])
        elif is_list and not is_position(parts[0]):
            through_the_list[number] = parts
        else:
            by_first_part.setdefault(parts[0], {})[number] = parts[1:]

    if through_the_list:
        in_members: list[_Values] = []
        for member in value:
            if not isinstance(member, list | tuple):  # MongoDB does not look into nested lists.
                in_members += _combinations(member, through_the_list, whole_lists)
        choices.append(in_members)
    for part, remaining in by_first_part.items():
        choices.append(_combinations(child(value, part), remaining, whole_lists))

    for chosen in product(*choices):
        yield {number: end for values in chosen for number, end in values.items()}


def _ends(value: Any, whole_lists: bool) -> list[Any]:
    """Return the references that the value at the end of a path stands for."""
    if not isinstance(value, list | tuple):
        ends = [value]
    elif whole_lists:
        ends = [*value, value]
    else:
        ends = list(value)
    return [end for end in ends if end is not None and end is not MISSING]
