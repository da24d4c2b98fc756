"""Checks on the names of a DataFrame's columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.large_integers import has_large_integers
from prefect_builders.errors import ConfigurationError

MAX_LISTED = 40


def require_columns(present: Iterable[Any], wanted: Iterable[Any]) -> None:
    """Raise `ConfigurationError` if a wanted column is not present."""
    present = list(present)
    for name in wanted:
        if name not in present:
            listed = ", ".join(map(str, present[:MAX_LISTED])) or "none"
            raise ConfigurationError(f"there is no column {name!r} (the columns: {listed}).")


def require_distinct(names: Iterable[Any]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigurationError(f"two columns are called {name!r}. Rename one.")
        seen.add(name)


def with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Move the index into the columns, unless it is of integers and has no name.

    Any other index holds data, such as a group's key.
    """
    if table.columns.nlevels > 1:
        raise ConfigurationError("the columns have names in several levels. Give each one name.")
    for name in table.index.names:
        if name in list(table.columns):
            raise ConfigurationError(f"the index and a column are both called {name!r}. Drop one.")
    if table.index.inferred_type in ("integer", "empty") and table.index.name is None:
        return table.reset_index(drop=True)
    flat = table.reset_index()
    for level in range(table.index.nlevels):
        labels = table.index.get_level_values(level)
        if has_large_integers(labels):  # `reset_index` may have made floats of them.
            flat[flat.columns[level]] = pd.Series(labels, dtype=labels.dtype)
    return flat
