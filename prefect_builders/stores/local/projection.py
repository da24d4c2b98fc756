"""MongoDB's projection and sort for the local stores."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bson import DBRef

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.arguments import outermost
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.paths import (
    MISSING,
    get_path,
    is_position,
    opened,
    reach,
    set_path,
)
from prefect_builders.stores.documents.values import NULL, Document, order_key
from prefect_builders.stores.local.matcher import item_matcher

POSITIONAL = re.compile(r"(^|\.)\$(?!(id|ref|db)(\.|$))")
EMPTY_LIST = (NULL - 1,)  # In a sort, an empty list comes before null.


def projector(projection: Document | None) -> Callable[[Document], Document]:
    """Return a function that applies a projection, which may use `$slice` and `$elemMatch`."""
    if not projection:
        return lambda doc: doc
    if len(outermost(projection)) < len(projection):
        raise StoreConfigurationError(f"bad properties: the paths {list(projection)} overlap")
    rules = {path: _rule(path, show) for path, show in projection.items()}
    modes = {rule for path, rule in rules.items() if isinstance(rule, bool) and path != "_id"}
    if len(modes) > 1:
        raise StoreConfigurationError("bad properties: they both keep and drop fields")
    if modes:
        keep_others = False in modes
    else:  # `$elemMatch` and `_id` alone drop the other fields, and `$slice` alone keeps them.
        picks = any(isinstance(show, dict) and "$elemMatch" in show for show in projection.values())
        keep_others = not picks and rules.get("_id") is not True
    tree: Document = {"_id": True}
    for path, rule in rules.items():
        set_path(tree, path, rule)
    return lambda doc: _project(doc, tree, keep_others)


def _rule(path: str, show: Any) -> bool | Callable[[Any], Any]:
    """Return True to keep a path, False to drop it, or a function that changes its value."""
    match show:
        case bool() | int() | float() if not POSITIONAL.search(path):
            return bool(show)
        case {"$slice": int(count)}:
            part = slice(count) if count >= 0 else slice(count, None)
            return lambda value: value[part] if isinstance(value, list) else value
        case {"$slice": [int(start), int(count)]} if count > 0:
            return lambda value: value[start:][:count] if isinstance(value, list) else value
        case {"$elemMatch": condition}:
            return partial(_first_match, item_matcher(condition))
    raise StoreConfigurationError(f"bad properties: {path!r}: {show!r} works only on MongoDB")


def _first_match(accepts: Callable[[Any], bool], value: Any) -> Any:
    """Return a list of only the first item that is accepted, or `MISSING` if none is."""
    if isinstance(value, list):
        for item in value:
            if accepts(item):
                return [item]
    return MISSING


def _project(doc: Document, tree: Document, keep_others: bool) -> Document:
    kept = {}
    for name, value in doc.items():
        rule = tree.get(name, keep_others)
        if rule is True:
            kept[name] = value
        elif rule is not False:
            value = rule(value) if callable(rule) else _inside(value, rule, keep_others)
            if value is not MISSING:
                kept[name] = value
    return kept


def _inside(value: Any, tree: Document, keep_others: bool) -> Any:
    """Apply the rules for nested paths to a sub-document, or to each one in a list."""
    if isinstance(value, dict):
        return _project(value, tree, keep_others)
    if isinstance(value, DBRef):  # It is one again only if it keeps both of its fields.
        return from_bson(to_bson({"": _project(opened(value), tree, keep_others)}))[""]
    if isinstance(value, list):
        items = (_inside(item, tree, keep_others) for item in value)
        return [item for item in items if item is not MISSING]
    return value if keep_others else MISSING


@dataclass(frozen=True, slots=True)
class Reversed:
    """A sort key that sorts in descending order."""

    key: Any

    def __lt__(self, other: "Reversed") -> bool:
        return bool(other.key < self.key)


def sort_key(doc: Document, order: list[tuple[str, int]]) -> list[Any]:
    """Return where a document goes in a sort. A list counts as its least item, or its greatest."""
    key = []
    for field, direction in order:
        keys = []
        parts = field.split(".")
        if any(map(is_position, parts[1:])):
            values = [get_path(doc, field)]
        else:
            values = reach(doc, parts, True) or [None]
        for value in values:
            if isinstance(value, list):
                keys += list(map(order_key, value)) or [EMPTY_LIST]
            else:
                keys.append(order_key(None if value is MISSING else value))
        key.append(min(keys) if direction == 1 else Reversed(max(keys)))
    return key
