"""The keywords that the builders' constructors pass on to their base classes.

These types let a type checker refuse a misspelt keyword. Each keyword is described in the docstring
of the class that takes it in the end.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from prefect_builders.engine.indexes import GivenIndex
from prefect_builders.incremental.expiry import Expires
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.moving_query import Query


class BuilderSettings(TypedDict, total=False):
    """The keywords that an `IncrementalBuilder` passes on to `Builder`."""

    chunk_size: int
    checks: Sequence[Callable[..., Any]] | None
    error_details: bool | None
    indexes: Sequence[GivenIndex] | None


class IncrementalSettings(BuilderSettings, total=False):
    """The keywords that a `Template` passes on to `IncrementalBuilder`."""

    compare_content: bool | None
    ignore_last_updated: bool
    lookups: Mapping[str, Lookup] | None
    expires: Expires | None
    archive: bool | None
    max_delete: float | None
    name: str | None
    shares_target: bool | None
    staged: bool | None
    version: Any
    track: Sequence[str | Path] | None
    untracked: Sequence[str | Path] | None


class TemplateSettings(IncrementalSettings, total=False):
    """The keywords that each template passes on to `Template`."""

    concurrency: int | None
    rate_limit: float | None


class _ReadSettings(TypedDict, total=False):
    query: Query
    projection: list[str] | None


class _ItemSettings(TypedDict, total=False):
    timeout: float
    store_process_time: bool
    retry_failed: bool


class MapReduceSettings(IncrementalSettings, _ReadSettings, _ItemSettings, total=False):
    """The keywords of `MapReduceBuilder`."""


class ProjectionSettings(TemplateSettings, _ItemSettings, total=False):
    """The keywords of `ProjectionBuilder`."""

    delete_orphans: bool | None


class GroupSettings(ProjectionSettings, _ReadSettings, total=False):
    """The keywords of `GroupBuilder.from_function`."""


class MapSettings(GroupSettings, total=False):
    """The keywords of `MapBuilder.from_function` and `from_batch_function`."""

    batch_size: int | None
    cache_on: Sequence[str] | None
