"""Naming a DataFrame's columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.large_integers import has_large_integers
from prefect_builders.errors import ConfigurationError

MAX_LISTED = 40


def require_columns(present: Iterable[Any], wanted: Iterable[Any]) -> None:
    present = list(present)
    for name in (name for name in wanted if name not in present):
        listed = ", ".join(map(str, present[:MAX_LISTED])) or "none"
        raise ConfigurationError(f"there is no column {name!r} (the columns: {listed}).")


def require_distinct(names: Iterable[Any]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigurationError(f"two columns are called {name!r}. Rename one.")
        seen.add(name)


def with_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """An index holds data, such as a group's key, unless it is of integers and has no name."""
    if table.columns.nlevels > 1:
        raise ConfigurationError("the columns have names in several levels. Give each one name.")
    for name in (name for name in table.index.names if name in list(table.columns)):
        raise ConfigurationError(f"the index and a column are both called {name!r}. Drop one.")
    counts_rows = table.index.inferred_type in ("integer", "empty") and table.index.name is None
    flat = table.reset_index(drop=counts_rows)
    for level in range(0 if counts_rows else table.index.nlevels):
        if has_large_integers(labels := table.index.get_level_values(level)):
            flat[flat.columns[level]] = pd.Series(labels, dtype=labels.dtype)  # not as floats
    return flat
