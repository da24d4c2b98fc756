"""A digest of everything in a builder that decides its results."""

from prefect_builders.incremental.fingerprint.parts import (
    Fingerprint,
    digest,
    discounting_changes,
    fingerprint,
)

__all__ = ["Fingerprint", "digest", "discounting_changes", "fingerprint"]
