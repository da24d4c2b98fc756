"""MongoDB's projection and sort for the local stores."""

import re
from collections.abc import Callable
from dataclasses import dataclass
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
    """A function that applies a projection: fields kept or dropped, `$slice` and `$elemMatch`."""
    if not projection:
        return lambda doc: doc
    if len(outermost(projection)) < len(projection):
        raise StoreConfigurationError(f"bad properties: the paths {list(projection)} overlap")
    rules = {path: _rule(path, show) for path, show in projection.items()}
    modes = {rule for path, rule in rules.items() if isinstance(rule, bool) and path != "_id"}
    if len(modes) > 1:
        raise StoreConfigurationError("bad properties: they both keep and drop fields")
    picks = any(isinstance(show, dict) and "$elemMatch" in show for show in projection.values())
    keep_others = not (modes.pop() if modes else picks or rules.get("_id") is True)
    tree: Document = {"_id": True}
    for path, rule in rules.items():
        set_path(tree, path, rule)
    return lambda doc: _project(doc, tree, keep_others)


def _rule(path: str, show: Any) -> bool | Callable[[Any], Any]:
    match show:
        case bool() | int() | float() if not POSITIONAL.search(path):
            return bool(show)
        case {"$slice": int(count)}:
            part = slice(count) if count >= 0 else slice(count, None)
            return lambda value: value[part] if isinstance(value, list) else value
        case {"$slice": [int(start), int(count)]} if count > 0:
            return lambda value: value[start:][:count] if isinstance(value, list) else value
        case {"$elemMatch": condition}:
            accepts = item_matcher(condition)
            return lambda value: (
                (isinstance(value, list) and list(filter(accepts, value))[:1]) or MISSING
            )
    raise StoreConfigurationError(f"bad properties: {path!r}: {show!r} works only on MongoDB")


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
    key: Any

    def __lt__(self, other: "Reversed") -> bool:
        return bool(other.key < self.key)


def sort_key(doc: Document, order: list[tuple[str, int]]) -> list[Any]:
    """Where a document goes in a sort. A list counts as its least item, or its greatest."""
    key = []
    for field, direction in order:
        keys = []
        parts = field.split(".")
        by_position = any(map(is_position, parts[1:]))
        for value in [get_path(doc, field)] if by_position else reach(doc, parts, True) or [None]:
            if isinstance(value, list):
                keys += list(map(order_key, value)) or [EMPTY_LIST]
            else:
                keys.append(order_key(None if value is MISSING else value))
        key.append(min(keys) if direction == 1 else Reversed(max(keys)))
    return key
