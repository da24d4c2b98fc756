"""The `query` option of a run: parsing it, and explaining why it matches nothing.

The query comes as JSON text from the command line or the form. `parse_query` turns it into plain
values, and `read_query` restores ObjectIds and dates. If nothing matches, `why_no_match` looks for
the usual mistakes, such as a misspelt field or a number in quotes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from difflib import get_close_matches
from itertools import islice
from typing import Any

from bson import ObjectId

from prefect_builders.engine.door import define
from prefect_builders.engine.report import Report
from prefect_builders.errors import BuildersError, ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import from_json_pairs
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document

MAX_HINTED_FIELDS = 10
_COMPARISONS = ("$eq", "$in", "$gt", "$gte", "$lt", "$lte", "$all")
_SERVER_SIDE_CODE = {"$where", "$function", "$accumulator"}


def parse_query(text: str) -> dict[str, Any]:
    """Return a query as plain JSON values, which Prefect can store as a parameter."""
    expected = 'the query must be a JSON object like {"type": "fruit"}'
    try:
        query = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{expected} ({error}).") from None
    if not isinstance(query, dict):
        raise ConfigurationError(f"{expected}.")
    return query


def read_query(value: Any) -> Any:
    """Turn Extended JSON such as `{"$date": ...}` into its values, and refuse JavaScript."""
    if isinstance(value, list):
        return list(map(read_query, value))
    if not isinstance(value, dict):
        return value
    if code := _SERVER_SIDE_CODE & set(value):
        raise ConfigurationError(f"query: {min(code)} runs code on the server, and is refused.")
    try:
        return from_json_pairs([(name, read_query(member)) for name, member in value.items()])
    except ValueError as error:
        raise ConfigurationError(f"query: {str(error).removeprefix('query: ')}") from None


def notes_on_query(builder: object, query: Document | None, report: Report) -> list[str]:
    """After a run that built nothing, say why if its query matches nothing."""
    if not query or report.built or report.failed or not report.ok:
        return []
    definition = define(builder)
    with ExitStack() as stack:
        for source in definition.sources:
            stack.callback(source.close)
            source.connect()
        note = why_no_match(query, definition)
    return [note] if note else []


def why_no_match(query: Document, definition: Definition) -> str:
    """If none of a builder's source documents match, say so, with the likely causes."""
    sources = definition.item_sources
    own = getattr(definition.builder, "query", None)
    # A hand-written builder may mean something by a query that its stores do not understand.
    with suppress(BuildersError):
        if not _matches(query, sources):
            return _no_match_message(query, sources)
        if isinstance(own, dict) and own and not _matches({"$and": [query, own]}, sources):
            return "The query matches only documents that the builder's own query leaves out."
    return ""


def _matches(query: Document, sources: Sequence[Store]) -> bool:
    """Say whether any source has a matching document. With no sources, assume that one has."""
    return not sources or any(each.query_one(query, [each.key]) is not None for each in sources)


def _no_match_message(query: Document, sources: Sequence[Store]) -> str:
    """Return the message for a query that matches nothing, with a hint for each suspect field."""
    names = " or ".join(source.name for source in sources)
    conditions = islice(_conditions(query), MAX_HINTED_FIELDS)
    hints = dict.fromkeys(_hint(path, wanted, sources) for path, wanted in conditions)
    return " ".join([f"The query matches no document of {names}.", *filter(None, hints)])


def _conditions(query: Document) -> Iterator[tuple[str, Any]]:
    """Yield each field that the query names, with a value that it is compared to."""
    for name, condition in query.items():
        if name in ("$and", "$or"):
            yield from (each for part in condition for each in _conditions(part))
        elif not name.startswith("$"):
            operands = condition if isinstance(condition, dict) else {"$eq": condition}
            compared = [operands[each] for each in _COMPARISONS if each in operands]
            yield name, _first(compared[0]) if compared else None


def _first(value: Any) -> Any:
    """Return the first member of a list. An empty list, or any other value, stays as it is."""
    return value[0] if isinstance(value, list) and value else value


def _hint(path: str, wanted: Any, sources: Sequence[Store]) -> str:
    """Say why a condition on this field may match nothing, or return ""."""
    examples = (source.query_one({path: {"$exists": True}}, [path]) for source in sources)
    example = next((each for each in examples if each is not None), None)
    if example is None:
        return _unknown_field(path, sources)
    stored = _first(get_path(example, path))
    if isinstance(wanted, str) and isinstance(stored, ObjectId):
        return f'{path!r} holds ObjectIds, not text. Write {{"$oid": {json.dumps(wanted)}}}.'
    if isinstance(wanted, str) and isinstance(stored, datetime):
        return f'{path!r} holds dates, not text. Write {{"$date": "2026-01-31T00:00:00Z"}}.'
    if isinstance(wanted, str) and type(stored) in (int, float):
        return f"{path!r} holds numbers, not text. Leave out the quotes."
    if type(wanted) in (int, float) and isinstance(stored, str):
        return f"{path!r} holds text, not numbers. Put the value in quotes."
    return ""


def _unknown_field(path: str, sources: Sequence[Store]) -> str:
    hint = f"No document has the field {path!r}."
    known = [each for source in sources for each in _paths(source.query_one() or {})]
    if near := get_close_matches(path, known, n=1):
        hint += f" Did you mean {near[0]!r}?"
    return hint


def _paths(document: Document, prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each field. Of a list, only the first member is looked into."""
    for name, value in document.items():
        yield prefix + name
        inner = _first(value)
        if isinstance(inner, dict):
            yield from _paths(inner, f"{prefix}{name}.")
