"""What users subclass: `Builder` and its templates, with the values that a run takes and gives."""

from prefect_builders.builders.base import Builder
from prefect_builders.builders.templates.enrich import EnrichBuilder
from prefect_builders.builders.templates.flat_map import FlatMapBuilder
from prefect_builders.builders.templates.group import GroupBuilder
from prefect_builders.builders.templates.map import CopyBuilder, MapBuilder
from prefect_builders.builders.templates.projection import ProjectionBuilder
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.plan import Plan, Reason
from prefect_builders.pages import grouper

__all__ = [
    "Builder",
    "CopyBuilder",
    "EnrichBuilder",
    "Failure",
    "FlatMapBuilder",
    "GroupBuilder",
    "Lookup",
    "MapBuilder",
    "Options",
    "Plan",
    "ProjectionBuilder",
    "Reason",
    "Report",
    "grouper",
]
