"""The model's project on stores with change feeds, and the events that only feeds can notice.

`python -m tests.support.model_with_feeds STEPS` gives a long run.
"""

import sys
from contextlib import suppress
from unittest import mock

from prefect_builders import ConfigurationError
from prefect_builders.engine.template import planning
from prefect_builders.incremental.changes.read_feeds import read_feeds
from prefect_builders.incremental.plan import Reason
from prefect_builders.stores.feed import PositionLost
from tests.support import model


class FollowedProject(model.Project):
    """Before each run, its plan must also count what a comparison of everything counts."""

    loses_positions = 0.0
    compares_plans = 1
    """The share of the runs whose plans are compared."""

    def step(self):
        weights = {super().step: 60, self.edit_quietly: 8, self.change_key: 2, self.reload: 2}
        weights |= {self.edit_result: 3, self.run_in_part: 3, self.run_all: 8}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def edit_quietly(self):
        new = self.document()
        if old := self.stores["source"].query_one({"slot": new["slot"]}):
            self.stores["source"].update(old | {name: new[name] for name in ("a", "g", "active")})

    def change_key(self):
        source, new = self.stores["source"], self.document()
        docs = list(source.query(sort={"slot": 1}))
        if docs and not source.count({"slot": new["slot"]}):
            source.update(
                self.random.choice(docs) | {"k": new["k"], "slot": new["slot"]}, key="_id"
            )

    def reload(self):
        source = self.stores["source"]
        docs = list(source.query(properties={"_id": 0}))
        source.remove_docs({})
        source.update(docs)

    def edit_result(self):
        store = self.stores[model.ROLES[self.role()][1]]
        if built := [doc for doc in store.query() if "by" in doc]:
            store.update(self.random.choice(built) | {"out": "edited"})

    def run_in_part(self):
        if (role := self.role()) in self.settled:
            options = self.random.choice([{"limit": 1}, {"query": {"slot": {"$lt": 4}}}])
            with suppress(ConfigurationError):
                self.attempt(role, True, **options)

    def run_all(self):
        for role in model.ROLES:
            self.run(role)

    def attempt(self, role, from_file, **options):
        compares = self.compares_plans == 1 or self.random.random() < self.compares_plans
        if compares and from_file and not options:
            self.compare_plans(role)
        if self.random.random() >= self.loses_positions:
            return super().attempt(role, from_file, **options)
        feed = type(self.stores["source"].feed())
        with mock.patch.object(feed, "read", return_value=PositionLost("the model says so")):
            return super().attempt(role, from_file, **options)

    def compare_plans(self, role):
        def comparing_all(*arguments):
            reading = read_feeds(*arguments)
            reading.compare_all("the model says so")
            return reading

        def counts(plan):
            orphans = plan.counts[Reason.ORPHAN], plan.counts[Reason.SUPERSEDED]
            return plan.to_build, plan.to_delete, plan.unchanged, orphans

        sys.modules.update(self.code[self.version])
        builders = self.as_a_file()
        with suppress(ConfigurationError):
            plan = builders[role].plan()
            self.endings["from feeds"] += plan.method.startswith("read the change feeds")
            with mock.patch.object(planning, "read_feeds", comparing_all):
                assert counts(plan) == counts(builders[role].plan()), (role, plan)


class ForgetfulProject(FollowedProject):
    loses_positions = 0.25


if __name__ == "__main__":
    model.main(ForgetfulProject)
