"""A narrowing query, as it arrives from a command line or a form."""

from __future__ import annotations

import json
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.encoding import from_json_pairs

_SERVER_SIDE_CODE = {"$where", "$function", "$accumulator"}


def parse_query(text: str) -> dict[str, Any]:
    """A query as plain JSON values, which Prefect can store as a parameter."""
    try:
        query = json.loads(text)
    except (ValueError, RecursionError) as error:
        query = error
    if not isinstance(query, dict):
        why = f" ({query})" if isinstance(query, Exception) else ""
        raise ConfigurationError(
            f"""the query must be a JSON object like {{"type": "fruit"}}{why}."""
        )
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
