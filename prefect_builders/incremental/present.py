"""The time by which documents expire and queries move. Call it as `present.now()`.

Tests replace the function, to let days pass.
"""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
