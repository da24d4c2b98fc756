"""Dotted paths, such as "lines.0.sku": reading and setting the values that they name.

A path can pass through a list, and MongoDB then reads it in two ways. `get_path` gives the one
value that a projection would show. `reach` gives each value that a query would test. Both walk
with `child`, and `getter` and `column` are `get_path` for loops over many documents.
"""

from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from typing import Any

import bson

MISSING: Any = object()
"""Stands for a field that is absent, where that differs from null."""


def is_position(part: str) -> bool:
    """Return whether this part of a dotted path can index a list."""
    return part.isascii() and part.isdigit()


def opened(value: Any) -> Any:
    """Return a DBRef as the document that it is to MongoDB, and any other value unchanged."""
    if type(value) is bson.DBRef:
        return dict(value.as_doc())
    return value


def child(value: Any, part: str) -> Any:
    """Take one step along a path: to a document's field, or to a position in a list.

    The result is `MISSING` if the value has no such field or position.
    """
    if type(value) is dict:  # The usual case comes first, because `isinstance` is slow.
        return value.get(part, MISSING)
    value = opened(value)
    if isinstance(value, Mapping):
        return value.get(part, MISSING)
    if isinstance(value, list | tuple) and is_position(part) and int(part) < len(value):
        return value[int(part)]
    return MISSING


def get_path(doc: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """Return the value at a path. Through a list of documents, that is the list of their values."""
    if "." not in path:
        return doc.get(path, default)
    value = _whole_value(doc, path.split("."))
    return default if value is MISSING else value


def _whole_value(value: Any, parts: list[str]) -> Any:
    for depth, part in enumerate(parts):
        if type(value) is dict:  # The usual step is worth saving a call.
            value = value.get(part, MISSING)
        elif isinstance(value, list | tuple) and not is_position(part):
            documents = (item for item in value if isinstance(item, Mapping | bson.DBRef))
            found = (_whole_value(document, parts[depth:]) for document in documents)
            return [item for item in found if item is not MISSING]
        else:
            value = child(value, part)
    return value


def getter(path: str) -> Callable[[dict[str, Any]], Any]:
    """Return `get_path` for one path. Without a dot, it is as fast as `dict.get`."""
    if "." in path:
        return lambda document: get_path(document, path)
    return methodcaller("get", path)


def column(docs: list[dict[str, Any]], path: str) -> list[Any]:
    """Return each document's value at a path."""
    # Planning asks this for millions of documents, so the usual cases make no call of `get_path`.
    outer, _, inner = path.partition(".")
    if not inner:
        return [doc.get(path) for doc in docs]
    if "." not in inner:
        parents: list[Any] = [doc.get(outer) for doc in docs]
        if set(map(type, parents)) == {dict}:
            return [parent.get(inner) for parent in parents]
    return [get_path(doc, path) for doc in docs]


def set_path(doc: dict[str, Any], path: str, value: Any) -> None:
    """Set the value at a path of `doc`. Anything on the way that is no document becomes one.

    The documents on the way are replaced by copies, since other documents may share them.
    """
    *parents, last = path.split(".")
    for part in parents:
        inner = doc.get(part)
        doc[part] = dict(inner) if isinstance(inner, dict) else {}
        doc = doc[part]
    doc[last] = value


def remove_path(doc: dict[str, Any], path: str) -> None:
    """Remove the field at a path of `doc`, if it is there and only documents lead to it."""
    *parents, last = path.split(".")
    inner: Any = doc
    for part in parents:
        inner = inner.get(part) if isinstance(inner, dict) else None
    if isinstance(inner, dict):
        inner.pop(last, None)


def with_paths(doc: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `doc` in which each path of `values` is set. Neither argument is altered."""
    if "." not in "".join(values):
        return {**values, **doc, **values}  # The given fields come first, and also win.
    result = dict(doc)
    for path, value in values.items():
        set_path(result, path, value)
    return result


class ListAtPosition(list[Any]):
    """A list that a path ends on by position. MongoDB does not try conditions on its items."""


def reach(value: Any, parts: list[str], dead_ends: bool = False) -> list[Any]:
    """Return the values that a query finds at a path, with `MISSING` where the path ends early.

    Items of a list that are not documents count as missing only with `dead_ends`, as in a sort.
    """
    for depth, part in enumerate(parts):
        if isinstance(value, list):
            return _reach_in_list(value, parts[depth:], dead_ends)
        value = child(value, part)
    return [value]


def _reach_in_list(items: list[Any], parts: list[str], dead_ends: bool) -> list[Any]:
    documents = [item for item in map(opened, items) if type(item) is dict]
    found = [value for document in documents for value in reach(document, parts, dead_ends)]
    first, *rest = parts
    if not is_position(first):
        if dead_ends:
            found += [MISSING] * (len(items) - len(documents))
        return found

    # A number names both a position in the list and a field of each of its documents.
    item = child(items, first)
    if item is MISSING:
        return found
    if not rest:
        found.append(ListAtPosition(item) if type(item) is list else item)
    elif isinstance(opened(item), dict | list):
        found += reach(item, rest, dead_ends)
    return found


def unwound(found: list[Any]) -> Iterator[Any]:
    """Yield the values that a condition is tried on: each one found, and the items of each list."""
    for value in found:
        yield None if value is MISSING else value
        if type(value) is list:
            yield from value
