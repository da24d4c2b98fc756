"""The arguments that several commands share."""

from __future__ import annotations

import json
from typing import Annotated, Any

from cyclopts import Parameter

from prefect_builders.errors import ConfigurationError

File = Annotated[
    str, Parameter(help="FILE[:NAME]: a Python file, a notebook, a module, or a JSON or YAML spec.")
]
Full = Annotated[bool, Parameter(help="Rebuild documents that are not stale too.")]
RetryFailed = Annotated[bool, Parameter(help="Redo what failed in earlier runs.")]
Query = Annotated[str | None, Parameter(help="Narrow the run to source documents matching JSON.")]
Limit = Annotated[int | None, Parameter(help="Build at most this many items, as a trial.")]
Select = Annotated[
    list[str] | None, Parameter(help="Only the builder or node of this name. It may be repeated.")
]
Upstream = Annotated[bool, Parameter(help="Add what the selected ones depend on.")]
Downstream = Annotated[bool, Parameter(help="Add what depends on the selected ones.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON, and nothing else.")]


def parse_query(text: str | None) -> dict[str, Any] | None:
    """`--query` as plain JSON, which Prefect can store as a parameter."""
    if text is None:
        return None
    try:
        query = json.loads(text)
    except (ValueError, RecursionError) as error:
        query = error
    if not isinstance(query, dict):
        why = f" ({query})" if isinstance(query, Exception) else ""
        raise ConfigurationError(
            f"""--query must be a JSON object like '{{"type": "fruit"}}'{why}."""
        )
    return query
