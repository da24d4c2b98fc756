"""The time by which documents expire and queries move. Call it as `present.now()`.

Tests replace the function, to let days pass.
"""

from datetime import UTC, datetime


def now() -> datetime:
    """Return the present time in whole milliseconds, so that storing does not change it."""
    moment = datetime.now(UTC)
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000)
