"""Removing error messages and keys from a run's counts, before they reach Prefect.

This applies only to a builder with `error_details=False`.
"""

from __future__ import annotations

from dataclasses import replace

from prefect_builders.engine.report import Counts


def as_reported(counts: Counts) -> Counts:
    """Return the counts without the details of their failures, if `error_details` is off."""
    if not (counts.failures or counts.checks):
        return counts
    failures = tuple(failure.as_reported() for failure in counts.failures)
    checks = tuple(check.as_reported() for check in counts.checks)
    return replace(counts, failures=failures, checks=checks)
