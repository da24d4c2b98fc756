"""Typed nodes and their graph, which also orders a pipeline's builders. No Prefect here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefect_builders.dataflow.dataflow import DataFlow
from prefect_builders.dataflow.node import ComputationalNode, InputNode, Node, OutputNode
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.dataflow.nodes.function import FunctionNode
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters, SimpleParameter
from prefect_builders.dataflow.pipeline import Pipeline
from prefect_builders.dataflow.report import GraphReport, Step
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag

if TYPE_CHECKING:
    from prefect_builders.dataflow.nodes.pandas import *  # noqa: F403
    from prefect_builders.dataflow.nodes.sklearn import *  # noqa: F403

__all__ = [
    "BuilderNode",
    "ComputationalNode",
    "DataFlow",
    "FunctionNode",
    "GraphReport",
    "InputNode",
    "KeyValueParameter",
    "LibTag",
    "Node",
    "OutputNode",
    "Parameters",
    "Pipeline",
    "SimpleParameter",
    "Step",
    "Tags",
    "TypeTag",
]

# These libraries need extras that are slow to import and may be absent. Their nodes' names say so.
_LIBRARIES = {
    "pandas": ("Pandas", "MongoCSV", "StoreReader", "StoreWriter"),
    "sklearn": ("Sklearn",),
}


def __getattr__(name: str) -> Any:
    for library, prefixes in _LIBRARIES.items():
        if name.startswith(prefixes):
            return getattr(import_module(f"{__name__}.nodes.{library}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
