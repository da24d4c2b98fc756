"""The model's project at tiny limits, with every kind of look-up, and with items that are skipped.

`python -m tests.support.model_with_lookups STEPS` gives a long run.
"""

from unittest import mock

from prefect_builders import Lookup, limits
from tests.support import model
from tests.support.model_at_the_limits import ProjectAtTheLimits

SLOTS = range(len(model.KEYS))
EXTRAS = range(6)
# With these tiny too, most runs would scan, and never follow a link.
LIMITS_OF_FEEDS = {
    name: getattr(limits, name) for name in ("KEPT_WRITES", "LEAST_CHANGES", "MOST_CHANGES")
}


class ProjectWithHops(ProjectAtTheLimits):
    """A slot is on shelves, which name extras. The two of the highest rank add to its result.

    An item is skipped if one of those two says so, and fails if one of its slots has no permit.
    """

    compares_plans = 0.3

    def prepare(self, make, seed):
        super().prepare(make, seed)
        self.patches.enter_context(mock.patch.multiple(limits, **LIMITS_OF_FEEDS))
        self.shelves = make(f"shelves{seed}", key="k")
        self.permits = make(f"permits{seed}", key="k")
        self.permits.update([{"k": slot} for slot in SLOTS])
        self.extras.delete([0])
        for _ in range(4):
            self.write_shelf()
            self.write_extra()
        # Whatever the seed, a project starts with items to skip.
        self.shelves.update({"k": 0, "slots": list(SLOTS[::2]), "extras": ["0"]})
        self.extras.update({"k": 0, "a": 10, "rank": 3, "skip": 1})

    def step(self):
        weights = {super().step: 85, self.write_shelf: 4, self.delete_shelf: 1}
        weights |= {self.write_extra: 5, self.reload_extras: 1, self.change_permits: 3}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def close(self):
        self.shelves.close()
        self.permits.close()
        super().close()

    def write_shelf(self):
        slots = self.random.sample(SLOTS, 5)
        names = list(map(str, self.random.sample(EXTRAS, 3)))
        self.shelves.update({"k": self.random.randrange(3), "slots": slots, "extras": names})

    def delete_shelf(self):
        self.shelves.delete([self.random.randrange(3)])

    def write_extra(self):
        choice = self.random.choice
        fields = {"a": choice([10, 20]), "rank": choice([1, 2, 3]), "skip": choice([0, 0, 0, 1])}
        self.extras.update({"k": choice(EXTRAS), **fields})

    def delete_extra(self):
        self.extras.delete([self.random.choice(EXTRAS)])

    def reload_extras(self):
        documents = list(self.extras.query(properties={"_id": 0}))
        self.extras.remove_docs({})
        self.extras.update(documents)

    def change_permits(self):
        if self.permits.count() == len(SLOTS) and self.random.random() < 0.4:
            self.permits.delete([self.random.choice(SLOTS)])
        else:
            self.permits.update([{"k": slot} for slot in SLOTS])

    def lookups(self):
        return {
            "shelves": Lookup(self.shelves, on="slot", to="slots", many=True),
            "extras": Lookup(
                self.extras,
                on="extras",
                via="shelves",
                convert=int,
                many=True,
                sort={"rank": -1},
                limit=2,
            ),
            "permits": Lookup(self.permits, on="slot", many=True, required=True),
        }

    def best_extras(self, docs):
        shelves = self.shelves.query({"slots": {"$in": [doc["slot"] for doc in docs]}})
        named = {name for shelf in shelves for name in shelf["extras"]}
        found = [extra for extra in self.extras.query() if str(extra["k"]) in named]
        return sorted(found, key=lambda extra: (-extra["rank"], extra["k"]))[:2]

    def extra(self, docs):
        return sum(extra["a"] for extra in self.best_extras(docs))

    def is_skipped(self, docs):
        skipped = any(extra["skip"] for extra in self.best_extras(docs))
        self.endings["skipped"] += skipped
        return skipped

    def lacks_an_answer(self, docs):
        return not all(self.permits.count({"k": doc["slot"]}) for doc in docs)

    def check_nothing_is_lost(self, role, before):
        """A skipped item's document is deleted, and not kept as an orphan."""
        still_there = {repr(key) for key in self.stores["source"].distinct("k")}
        orphans = [doc for doc in before if repr(doc["k"]) not in still_there]
        super().check_nothing_is_lost(role, orphans)


if __name__ == "__main__":
    model.main(ProjectWithHops)
