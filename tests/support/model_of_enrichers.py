"""A model of two enrichers, one reading the other's field, beside an application that writes.

Around each step of an enricher's write, the application may act, the run may be killed, or a whole
other run may overtake it. Three things are checked:

- The application's documents and fields are always just as it wrote them.
- Each value that lands is the result of the input that its document has at that moment.
- After a green run in peace, the fields are those of a clean build, and nothing is stale.

    python -m tests.support.model_of_enrichers STEPS FIRST_SEED
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from prefect_builders import EnrichBuilder, Lookup
from prefect_builders.errors import BuildersError
from prefect_builders.stores import SQLiteStore

KEYS = range(8)
NAMES = ["Tea", "TEA", "Jam", "Egg", ""]
OURS = ("slug", "label", "size")
STEPS_PER_PROJECT = 60


class Killed(Exception):
    pass


def slug_fields(product, brand, suffix):
    if product["name"] is None:
        raise ValueError("no name")
    fields = {"label": brand and brand["title"]}
    return fields | ({"slug": product["name"].lower() + suffix} if product["name"] else {})


def size_fields(product):
    return {"size": [product.get("slug"), product["box"]["w"]]}


class Slugs(EnrichBuilder):
    def __init__(self, products, brands, suffix, **settings):
        self.suffix = suffix
        lookups = {"brand": Lookup(brands, on="brand_id")}
        query = {"active": True}
        super().__init__(
            products, ["name"], ["slug", "label"], query=query, lookups=lookups, **settings
        )

    def unary_function(self, product, brand):
        return slug_fields(product, brand, self.suffix)


class Model:
    """`written` has what the application has put in each document."""

    def __init__(self, make, seed, tally):
        self.random = random.Random(seed)
        self.make = make
        self.tally = tally
        self.products = make("products", key="k")
        self.brands = make("brands", key="k")
        self.written = {}
        self.suffix = ""
        self.cached = {"cache_on": ["name"]} if seed % 2 else {}
        self.running = []
        self.is_interfering = False
        for key in (0, 1):
            self.brands.update({"k": key, "title": "Acme"})
        for key in KEYS:
            self.replace(key)

    def builder(self, which):
        products = self.make("products", key="k")
        if which == "sizes":
            return EnrichBuilder.from_function(size_fields, products, ["slug", "box.w"], ["size"])
        return Slugs(products, self.make("brands", key="k"), self.suffix, **self.cached)

    def documents(self):
        return {each["k"]: each for each in self.products.query({}, {"_id": 0})}

    # The application

    def replace(self, key):
        choice = self.random.choice
        box = {"w": choice([1, 2]), "h": choice([1, 2])}
        fields = {"k": key, "name": choice(NAMES), "brand_id": choice([0, 1, 2]), "box": box}
        self.written[key] = fields | {"active": True, "stock": 0}
        self.products.update(self.written[key])

    def set(self, key, **fields):
        written = self.written[key]
        written |= fields
        if written["active"]:  # The enricher's fields are then its own, whatever they hold.
            written.pop("slug", None)
        self.products.update(self.products.query_one({"k": key}) | fields)

    def act(self):
        choice = self.random.choice
        key = choice(KEYS)
        if key not in self.written:
            return self.replace(key)
        box = self.written[key]["box"]
        actions = [
            lambda: self.set(key, name=choice(NAMES)),
            lambda: self.set(key, name=choice([*NAMES, None])),
            lambda: self.set(key, stock=self.random.random()),
            lambda: self.set(key, box=box | {choice("wh"): choice([1, 2])}),
            lambda: self.set(key, active=choice([True, False])),
            lambda: self.set(key, active=False, slug=f"mine {self.random.random()}"),
            lambda: self.set(key, active=True, slug="scribble"),
            lambda: self.products.update(self.written[key]),
            lambda: self.replace(key),
            lambda: (self.written.pop(key), self.products.remove_docs({"k": key})),
            lambda: self.brands.update({"k": choice([0, 1]), "title": choice(["Acme", "Best"])}),
        ]
        return choice(actions)()

    # Interference

    def interfere(self):
        """Let something happen in the middle of a run."""
        if self.is_interfering:
            return
        self.is_interfering = True
        try:
            while self.random.random() < 0.3:
                self.act()
            if self.random.random() < 0.04:
                self.tally["overtaken"] += 1
                self.run(self.running[-1][0])
            elif self.random.random() < 0.04:
                raise Killed
        finally:
            self.is_interfering = False

    @contextmanager
    def interference(self):
        kind = type(self.products)

        def disturbed(method):
            def call(*arguments, **keywords):
                self.interfere()
                result = method(*arguments, **keywords)
                self.interfere()
                return result

            return call

        with ExitStack() as stack:
            for name in ("edit_fields", "put", "by_id", "delete"):
                stack.enter_context(mock.patch.object(kind, name, disturbed(getattr(kind, name))))
            yield

    @contextmanager
    def checking_each_write(self):
        original = type(self.products).edit_fields

        def edit_fields(store, edits):
            before = self.documents()
            outcome = original(store, edits)
            for key, document in self.documents().items():
                self.check_landing(before[key], document)
            return outcome

        with mock.patch.object(type(self.products), "edit_fields", edit_fields):
            yield

    # Checks

    def check_landing(self, before, after):
        _, suffix = self.running[-1]
        if "slug" in after and after["slug"] != before.get("slug"):
            assert after["slug"] == after["name"].lower() + suffix
            self.tally["values"] += 1
        if "size" in after and after["size"] != before.get("size"):
            assert after["size"] == size_fields(after)["size"]
            self.tally["values"] += 1

    def check_applications_fields(self):
        documents = self.documents()
        assert documents.keys() == self.written.keys()
        for key, written in self.written.items():
            found = documents[key]
            assert {n: v for n, v in found.items() if n in written or n not in OURS} == written

    def check_right(self):
        for key, document in self.documents().items():
            expected = dict(self.written[key])
            if expected["active"]:
                brand = self.brands.query_one({"k": expected["brand_id"]})
                expected |= slug_fields(expected, brand, self.suffix)
            elif document.get("slug") == "scribble":  # The enricher did not write it.
                expected["slug"] = "scribble"
            assert document == expected | size_fields(expected)

    # Steps

    def run(self, which, **options):
        self.running.append((which, self.suffix))
        try:
            return self.builder(which).run(**options)
        finally:
            self.running.pop()

    def step(self):
        chance = self.random.random()
        if chance < 0.35:
            self.act()
        elif chance < 0.4:
            self.suffix = self.random.choice(["", "-2"])
        elif chance < 0.75:
            self.run_disturbed()
        else:
            self.run_in_peace()
        self.check_applications_fields()

    def finish(self):
        """Mend the documents that cannot be built, so that the last run is green."""
        for key, written in self.written.items():
            if written["name"] is None:
                self.set(key, name="Tea")
        self.run_in_peace()

    def run_disturbed(self):
        options = self.random.choice([{}, {}, {}, {"full": True}, {"limit": 2}])
        try:
            with self.interference():
                self.run(self.random.choice(["slugs", "sizes"]), **options)
            self.tally["disturbed"] += 1
        except (Killed, BuildersError) as error:
            if "Killed" not in repr(error):
                raise
            self.tally["killed"] += 1

    def run_in_peace(self):
        is_ok = self.run("slugs").ok
        assert self.run("sizes").ok
        can_be_built = [
            each["name"] is not None for each in self.written.values() if each["active"]
        ]
        assert is_ok == all(can_be_built)
        self.tally["green" if is_ok else "red"] += 1
        if is_ok:
            self.check_right()
            plan = self.builder("slugs").plan()
            assert (plan.to_build, plan.to_delete, plan.unchanged) == (0, 0, len(can_be_built))


def run_project(make, seed, steps=STEPS_PER_PROJECT):
    tally = Counter()
    model = Model(make, seed, tally)
    with model.checking_each_write():
        model.run_in_peace()
        for _ in range(steps):
            model.step()
        model.finish()
    return tally


def main(steps, first_seed):
    tally = Counter()
    for seed in range(first_seed, first_seed + steps // STEPS_PER_PROJECT):
        with tempfile.TemporaryDirectory() as folder:

            def make(name, folder=folder, **options):
                return SQLiteStore(f"{folder}/model.db", name, **options)

            try:
                tally += run_project(make, seed)
            except AssertionError:
                print(f"seed {seed} is wrong")
                raise
    print(dict(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
