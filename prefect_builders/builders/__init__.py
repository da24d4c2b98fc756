"""Builder and its templates, what is stale, and the engine that every kind of run shares."""

from prefect_builders.builders.base import Builder, grouper
from prefect_builders.builders.options import Options
from prefect_builders.builders.report import Failure, Plan, Reason, Report
from prefect_builders.builders.templates.flat_map import FlatMapBuilder
from prefect_builders.builders.templates.group import GroupBuilder
from prefect_builders.builders.templates.map import CopyBuilder, MapBuilder
from prefect_builders.builders.templates.projection import ProjectionBuilder

__all__ = [
    "Builder",
    "CopyBuilder",
    "Failure",
    "FlatMapBuilder",
    "GroupBuilder",
    "MapBuilder",
    "Options",
    "Plan",
    "ProjectionBuilder",
    "Reason",
    "Report",
    "grouper",
]
