"""Nodes for pandas DataFrames: CSV files, stores, and the transformations between them."""

from prefect_builders.dataflow.libraries import require

require("pandas", "pandas")

from .csv_nodes import PandasCSVLoader, PandasCSVWriter  # noqa: E402
from .mongo import MongoCSVReader, MongoCSVWriter  # noqa: E402
from .rows import PandasDropNan, PandasFilterRows, PandasNode, PandasSelectRows  # noqa: E402
from .shapes import (  # noqa: E402
    PandasGroupBy,
    PandasPivot,
    PandasRenameColumns,
    PandasSelectColumns,
)
from .stores import StoreReader, StoreWriter  # noqa: E402

__all__ = [
    "MongoCSVReader",
    "MongoCSVWriter",
    "PandasCSVLoader",
    "PandasCSVWriter",
    "PandasDropNan",
    "PandasFilterRows",
    "PandasGroupBy",
    "PandasNode",
    "PandasPivot",
    "PandasRenameColumns",
    "PandasSelectColumns",
    "PandasSelectRows",
    "StoreReader",
    "StoreWriter",
]
