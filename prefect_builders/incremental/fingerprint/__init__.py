"""A digest of everything in a builder that decides its results."""

from prefect_builders.incremental.fingerprint.parts import (
    Fingerprint,
    ReachedStore,
    discounting_changes,
    fingerprint,
    stores_reached,
)
from prefect_builders.incremental.fingerprint.plain import digest

__all__ = [
    "Fingerprint",
    "ReachedStore",
    "digest",
    "discounting_changes",
    "fingerprint",
    "stores_reached",
]
