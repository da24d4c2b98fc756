"""A digest of everything in a builder that decides its results."""

from prefect_builders.incremental.fingerprint.parts import (
    Fingerprint,
    discounting_changes,
    fingerprint,
)
from prefect_builders.incremental.fingerprint.plain import digest

__all__ = [
    "Fingerprint",
    "digest",
    "discounting_changes",
    "fingerprint",
]
