"""Incremental, parallel builders for document stores, run as Prefect flows."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "prefect-builders needs Linux or macOS, because it relies on their process groups and file "
        "locks. On Windows, install it inside WSL: https://learn.microsoft.com/windows/wsl/install"
    )

from prefect_builders.builders import (
    Builder,
    CopyBuilder,
    EnrichBuilder,
    FlatMapBuilder,
    GroupBuilder,
    Lookup,
    MapBuilder,
    ProjectionBuilder,
    Report,
    grouper,
)
from prefect_builders.calls.helpers.decorator import cached
from prefect_builders.engine.report import BuildFailed
from prefect_builders.errors import BuildersError, ConfigurationError, RetryLater
from prefect_builders.skip import SKIP
from prefect_builders.stores import Sort, Store, StoreError

if TYPE_CHECKING:
    from prefect_builders.deployments.credentials import MongoDBCredentials as MongoDBCredentials
    from prefect_builders.deployments.deploy import deploy as deploy
    from prefect_builders.deployments.serve import serve as serve
    from prefect_builders.flows.builder import builder_flow
    from prefect_builders.flows.chain import chain_flow as chain_flow
    from prefect_builders.flows.dataflow import dataflow_flow as dataflow_flow
    from prefect_builders.flows.pipeline import pipeline_flow as pipeline_flow

__all__ = [
    "SKIP",
    "BuildFailed",
    "Builder",
    "BuildersError",
    "ConfigurationError",
    "CopyBuilder",
    "EnrichBuilder",
    "FlatMapBuilder",
    "GroupBuilder",
    "Lookup",
    "MapBuilder",
    "ProjectionBuilder",
    "Report",
    "RetryLater",
    "Sort",
    "Store",
    "StoreError",
    "builder_flow",
    "cached",
    "grouper",
]

# These import Prefect, which takes over a second and which worker processes never need.
_ON_DEMAND = {
    "builder_flow": "flows.builder",
    "chain_flow": "flows.chain",
    "dataflow_flow": "flows.dataflow",
    "pipeline_flow": "flows.pipeline",
    "MongoDBCredentials": "deployments.credentials",
    "deploy": "deployments.deploy",
    "serve": "deployments.serve",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), "MongoDBCredentials"]  # where `prefect block register -m` looks
