"""Random edits on both sides of look-ups of every shape, checked against plain Python."""

import random

import pytest

from prefect_builders import FlatMapBuilder, GroupBuilder, Lookup, MapBuilder, limits
from prefect_builders.mapreduce import MapReduceBuilder
from tests.support import model
from tests.support.model_with_lookups import ProjectWithHops

SKUS = ["a", "b", "c"]
built = []


def as_text(doc):
    return f"{doc['k']}={doc['text']}"


def shown(answers):
    """Each answer as a list of texts."""
    lists = (each if isinstance(each, list) else [each] * bool(each) for each in answers.values())
    texts = (list(map(as_text, each)) for each in lists)
    return dict(zip(answers, texts, strict=True)) | {"back": backs(answers["listed"])}


def backs(documents):
    """An answer also has the references that another look-up takes from it."""
    return [doc["back"] for doc in documents]


def view(order, **answers):
    built.append(order["k"])
    return {"item": order["k"], "seen": shown(answers)}


def lines(order, **answers):
    return [view(order, **answers)] * len(order["lines"])


def emit(order, **answers):
    yield order["k"], view(order, **answers)


class ByDay(GroupBuilder):
    def unary_function(self, orders, **answers):
        return view({"k": orders[0]["day"]}, **answers)


class Shop:
    def __init__(self, make, make_other, seed):
        self.random = random.Random(seed)
        self.orders, self.others = make("orders", key="k"), make_other("others", key="k")
        self.docs = {self.orders: {}, self.others: {}}
        self.last = {}
        lookups = {
            "one": Lookup(self.others, on="ref", projection=["text"], query={"on": True}),
            "listed": Lookup(self.others, "lines.sku", to="skus", many=True, projection=["text"]),
            "reverse": Lookup(self.others, on="k", to="order", many=True, projection=["text"]),
            "pair": Lookup(
                self.others,
                ["lines.sku", "day"],
                to=["skus", "day"],
                many=True,
                projection=["text"],
            ),
            "own": Lookup(self.orders, on="ref", projection=["text"]),
            "top": Lookup(
                self.others,
                "lines.sku",
                to="skus",
                many=True,
                projection=["text"],
                sort={"day": -1},
                limit=2,
            ),
            "hop": Lookup(
                self.orders, "back", via="listed", convert=int, many=True, projection=["text"]
            ),
        }
        many = {name: lookup for name, lookup in lookups.items() if lookup.many}
        views, flat, days, pairs = (make(n, key="id") for n in ("views", "flat", "days", "pairs"))
        tidy = {"delete_orphans": True}
        self.builders = [
            MapBuilder.from_function(view, self.orders, views, lookups=lookups, **tidy),
            FlatMapBuilder.from_function(lines, self.orders, flat, lookups=lookups, **tidy),
            ByDay(self.orders, days, ["day"], lookups=many, **tidy),
            MapReduceBuilder(self.orders, pairs, [emit], lambda k, some: some[0], lookups=lookups),
        ]
        for builder in self.builders:
            builder.untracked = ["built"]
        for _ in range(4):
            self.write(self.orders), self.write(self.others)

    def new_document(self):
        choice, sample = self.random.choice, self.random.sample
        skus = sample(SKUS, choice([0, 1, 2]))
        doc = {"k": choice(range(6)), "text": choice("xy"), "day": choice([1, 2]), "unseen": 0}
        doc |= {"ref": choice([None, *range(7)]), "order": choice([None, *range(6)])}
        return doc | {
            "back": str(choice(range(6))),
            "skus": skus,
            "lines": [{"sku": s} for s in skus],
            "on": choice([True, False]),
        }

    def write(self, store, doc=None):
        doc = doc or self.new_document()
        self.docs[store][doc["k"]] = doc
        store.connect()
        store.update(doc)

    def edit(self):
        store = self.random.choice([self.orders, self.others, self.others])
        if not self.docs[store] or (event := self.random.randrange(6)) == 0:
            return self.write(store)
        old, new = self.random.choice(list(self.docs[store].values())), self.new_document()
        if event < 3:  # deleted, or loaded again under a new `_id`
            store.delete([self.docs[store].pop(old["k"])["k"]])
            return event == 2 and self.write(store, old)
        field = self.random.choice(sorted(old.keys() - {"k"}))
        return self.write(store, old | {field: 1 - old[field] if field == "unseen" else new[field]})

    def answers(self, orders, names):
        def documents(store, test):
            found = (doc for _, doc in sorted(self.docs[store].items()))
            return [doc for doc in found if any(test(order, doc) for order in orders)]

        def matching(store, test):
            return list(map(as_text, documents(store, test)))

        def listed(order, doc):
            return any(line["sku"] in doc["skus"] for line in order["lines"])

        by_sku = documents(self.others, listed)
        found = {
            "top": list(map(as_text, sorted(by_sku, key=lambda doc: -doc["day"])[:2])),
            "hop": matching(self.orders, lambda _, d: str(d["k"]) in [e["back"] for e in by_sku]),
            "one": matching(self.others, lambda o, d: o["ref"] == d["k"] and d["on"]),
            "listed": matching(self.others, listed),
            "reverse": matching(self.others, lambda o, d: o["k"] == d["order"]),
            "pair": matching(self.others, lambda o, d: listed(o, d) and o["day"] == d["day"]),
            "own": matching(self.orders, lambda o, d: o["ref"] == d["k"]),
        }
        return {name: found[name] for name in names} | {"back": backs(by_sku)}

    def run(self):
        builder, items = self.random.choice(self.builders), {}
        for _, order in sorted(self.docs[self.orders].items()):
            items.setdefault(order["day" if type(builder) is ByDay else "k"], []).append(order)
        # The function sees an order's `_id`, so one that was loaded again is built again.
        ids = {order["k"]: order["_id"] for order in self.orders.query()}
        now = {
            key: ([(doc, ids[doc["k"]]) for doc in docs], self.answers(docs, builder.lookups))
            for key, docs in items.items()
        }
        built.clear()
        assert builder.run(chunks=self.random.randint(1, 2), allow_deletes=True).ok
        before, self.last[builder] = self.last.get(builder, {}), now
        assert sorted(built) == sorted(key for key in now if now[key] != before.get(key))
        flat = isinstance(builder, FlatMapBuilder)
        clean = [
            (key, answers)
            for key, (_, answers) in sorted(now.items())
            for _ in range(len(items[key][0]["lines"]) if flat else 1)
        ]
        assert [(d["item"], d["seen"]) for d in builder.target.query(sort={"item": 1})] == clean


@pytest.mark.parametrize(
    ("kind", "other_kind", "steps"),
    [("sqlite", "sqlite", 400), ("mongo", "sqlite", 100), ("replicated", "replicated", 60)],
)
def test_exactly_the_items_whose_answers_changed_are_rebuilt(
    request, kind, other_kind, steps, monkeypatch
):
    monkeypatch.setattr(limits, "LINKS_IN_A_MARK", 2)
    shop = Shop(request.getfixturevalue(kind), request.getfixturevalue(other_kind), seed=steps)
    for step in range(steps):
        shop.run() if step % 3 == 0 else shop.edit()


class ProjectWithLookups(model.Project):
    """Each result also has the `a` of every extra document that lists its item's slot."""

    def __init__(self, make, code, seed):
        self.extras = make(f"extras{seed}", key="k")
        self.extras.update({"k": 0, "slots": [0, 1], "a": 10})
        super().__init__(make, code, seed)

    def step(self):
        choice, key = self.random.choice, self.random.randrange(3)
        if (event := self.random.random()) < 0.1:
            slots = self.random.sample(range(len(model.KEYS)), 3)
            self.extras.update({"k": key, "slots": slots, "a": choice([10, 20])})
        elif event < 0.13:
            self.extras.delete([key])
        else:
            super().step()

    def lookups(self):
        return {"extras": Lookup(self.extras, on="slot", to="slots", many=True)}

    def extra(self, docs):
        found = self.extras.query({"slots": {"$in": [doc["slot"] for doc in docs]}})
        return sum(doc["a"] for doc in found)


def test_lookups_stay_right_through_outages_renames_and_edits(sqlite, tmp_path):
    endings = model.live(sqlite, tmp_path, 250, project=ProjectWithLookups)
    assert endings["green"]
    assert endings["red"]


@pytest.mark.parametrize("seed", [1, 2])
def test_so_do_hops_limits_and_skips_with_and_without_feeds(sqlite, tmp_path, seed):
    endings = model.live(sqlite, tmp_path, 100, seed, project=ProjectWithHops)
    assert endings["green"]
    assert endings["skipped"]
