"""A time that a test moves on, for runs in the test's own process."""

from datetime import UTC, datetime, timedelta

from prefect_builders.incremental import present


class Clock:
    def __init__(self, monkeypatch):
        self.ahead = timedelta()
        monkeypatch.setattr(present, "now", self.now)

    def now(self):
        return datetime.now(UTC) + self.ahead

    def advance(self, by):
        self.ahead += by
