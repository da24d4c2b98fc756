"""The values that a dotted path reaches in a query, which looks inside lists."""

from collections.abc import Iterator
from typing import Any

from prefect_builders.stores.documents.values import MISSING, is_position, opened


class ListAtPosition(list[Any]):
    """A list that a path ends on by position. MongoDB does not try conditions on its items."""


def reach(value: Any, parts: list[str], dead_ends: bool = False) -> list[Any]:
    """The values that a path reaches, with `MISSING` where it ends early.

    Items of a list that are not documents count as missing only with `dead_ends`, as in a sort.
    """
    for depth, part in enumerate(parts):
        if isinstance(value, list):
            rest, items = parts[depth:], list(map(opened, value))
            found = [
                v for item in items if type(item) is dict for v in reach(item, rest, dead_ends)
            ]
            if not is_position(part):
                return found + [MISSING for item in items if dead_ends and type(item) is not dict]
            for item in value[int(part) :][:1]:
                if len(rest) == 1:
                    found.append(ListAtPosition(item) if type(item) is list else item)
                elif isinstance(opened(item), dict | list):
                    found += reach(item, rest[1:], dead_ends)
            return found
        is_document = type(value) is dict or isinstance(value := opened(value), dict)
        value = value.get(part, MISSING) if is_document else MISSING
    return [value]


def unwound(found: list[Any]) -> Iterator[Any]:
    """What a condition is tried on: each value, and each item of those that are lists."""
    for value in found:
        yield None if value is MISSING else value
        if type(value) is list:
            yield from value
