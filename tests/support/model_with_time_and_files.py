"""The model's project with results that depend on a file and on the day, and queries that move.

`python -m tests.support.model_with_time_and_files STEPS` gives a long run.
"""

import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

from prefect_builders.incremental import present
from tests.support import model
from tests.support.model_with_feeds import FollowedProject

TICK = timedelta(hours=6)
HELPERS = (
    model.HELPERS
    + """
import functools
from pathlib import Path
from prefect_builders.incremental import present

plain_worth = worth

@functools.cache
def fee():
    path = Path(os.environ["FEE_FILE"])
    return int(path.read_text()) if path.exists() else 0

def worth(doc):
    return plain_worth(doc) + fee() + present.now().weekday()
"""
)


def at_midnight(item, result):
    return present.now().date() + timedelta(days=1)


def moved(query, now):
    """The window of slots goes up and down by one, at each tick."""
    shift = [0, 1, 2, 1][now.hour // 6]
    return query | {"slot": {name: bound + shift for name, bound in query["slot"].items()}}


class ProjectInTime(FollowedProject):
    helpers = HELPERS

    def prepare(self, make, seed):
        super().prepare(make, seed)
        self.now = datetime(2030, 1, 1, 1, tzinfo=UTC)
        self.fee = 0
        self.fee_file = Path(self.patches.enter_context(tempfile.TemporaryDirectory()), "fee")
        self.patches.enter_context(mock.patch.dict(os.environ, FEE_FILE=str(self.fee_file)))
        self.patches.enter_context(mock.patch.object(present, "now", side_effect=lambda: self.now))
        for modules in self.code.values():  # they hold the fee of the project before
            modules["model_helpers"].fee.cache_clear()

    def step(self):
        weights = {super().step: 85, self.let_time_pass: 10, self.change_fee: 5}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def let_time_pass(self):
        self.now += TICK * self.random.choice([1, 1, 2, 5])

    def change_fee(self):
        """With no fee, the file is missing."""
        self.fee = self.random.choice([0, 10, 20])
        self.fee_file.unlink(missing_ok=True)
        if self.fee:
            self.fee_file.write_text(str(self.fee))

    def query(self, role):
        return moved(super().query(role), self.now)

    def builder(self, role):
        builder, fixed = super().builder(role), super().query(role)
        builder.expires = TICK / 2 if role == "words" else at_midnight
        if role != "join":
            builder.query = lambda now: moved(fixed, now)
        return builder

    def clean_build(self, role):
        code, helper = self.version
        with mock.patch.object(self, "version", (code, helper + self.fee + self.now.weekday())):
            return super().clean_build(role)


if __name__ == "__main__":
    model.main(ProjectInTime)
