"""The model's project with every size limit set tiny, and with look-ups, call options and workers.

Every other project has stores without a change feed.
`python -m tests.support.model_at_the_limits STEPS` gives a long run.
"""

from collections import defaultdict
from unittest import mock

from prefect_builders import Lookup
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.stores.feed import NoFeed
from tests.support import model
from tests.support.model_in_steps import in_batches
from tests.support.model_with_feeds import FollowedProject
from tests.support.tiny import tiny_limits


class ProjectAtTheLimits(FollowedProject):
    """Each result also has the `a` of every extra document that lists its item's slot."""

    runs_on_workers = 0.002
    compares_plans = 0.1  # that takes nearly as long as the run

    def prepare(self, make, seed):
        super().prepare(make, seed)
        self.call_options = defaultdict(dict)
        self.patches.enter_context(tiny_limits(seed))
        self.extras = make(f"extras{seed}", key="k")
        self.extras.update({"k": 0, "slots": [0, 1], "a": 10})
        self.has_lookups = seed % 4 < 2
        if seed % 2:
            no_feed = mock.patch.object(
                type(self.extras), "feed", return_value=NoFeed("it has none")
            )
            self.patches.enter_context(no_feed)
        self.has_feeds = not isinstance(self.extras.feed(), NoFeed)

    def step(self):
        weights = {super().step: 85, self.write_extra: 8, self.delete_extra: 2}
        weights |= {self.change_call_option: 5}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def close(self):
        self.extras.close()
        super().close()

    def write_extra(self):
        slots = self.random.sample(range(len(model.KEYS)), 3)
        a = self.random.choice([10, 20])
        self.extras.update({"k": self.random.randrange(3), "slots": slots, "a": a})

    def delete_extra(self):
        self.extras.delete([self.random.randrange(3)])

    def change_call_option(self):
        role = self.random.choice(["scale", "rest", "repeat", "total", "join"])
        possible = {"concurrency": 2, "rate_limit": 100_000}
        if role in ("scale", "rest", "repeat"):
            possible["cache_on"] = ["slot", "a", "g"]
            possible["batch_size"] = self.random.choice([1, 2, 5])
        name = self.random.choice(list(possible))
        if not self.call_options[role].pop(name, None):
            self.call_options[role][name] = possible[name]

    def edit_result(self):
        """Without a feed, only `verify` notices an edit of the target."""
        if self.has_feeds:
            super().edit_result()

    def lookups(self):
        if self.has_lookups:
            return {"extras": Lookup(self.extras, on="slot", to="slots", many=True)}
        return None

    def extra(self, docs):
        found = self.extras.query({"slots": {"$in": [doc["slot"] for doc in docs]}})
        return sum(doc["a"] for doc in found) if self.has_lookups else 0

    def builder(self, role):
        builder = super().builder(role)
        vars(builder).update(self.call_options[role])
        if "batch_size" in self.call_options[role]:
            builder.__class__ = in_batches(type(builder))
        return builder

    def launch(self, builder, **options):
        if self.random.random() >= self.runs_on_workers:
            return super().launch(builder, **options)
        self.endings["on workers"] += 1
        return run_locally(builder, Options(workers=2, retries=0, **options))


if __name__ == "__main__":
    model.main(ProjectAtTheLimits)
