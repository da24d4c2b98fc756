"""A digest of everything in a builder that decides its results.

Start at `walk.py`, which finds all the code and values that a builder can reach. `syntax.py`
digests code, `values.py` digests values, and `parts.py` joins the digests into a `Fingerprint`.

Throughout this package, a thing *counts* if it is part of the fingerprint, so that a change to it
rebuilds everything.
"""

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
