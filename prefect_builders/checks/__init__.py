"""Ready-made checks for a builder's `checks`. With a change feed, they read only what changed."""

from prefect_builders.checks.count import count_falls_at_most
from prefect_builders.checks.documents import CheckFailed
from prefect_builders.checks.referenced import references
from prefect_builders.checks.repeats import unique
from prefect_builders.checks.values import between, not_null

__all__ = ["CheckFailed", "between", "count_falls_at_most", "not_null", "references", "unique"]
