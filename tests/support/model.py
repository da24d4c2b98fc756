"""Random events in the life of a project with all five templates, checked after every run.

A run is either green and equal to a clean build, which is computed here in plain Python, or it is
not green and has lost no good document. `python -m tests.support.model STEPS` gives a long run.
"""

import importlib
import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

from bson import ObjectId

from prefect_builders import ConfigurationError
from prefect_builders.incremental.manifest.listing import list_together
from prefect_builders.stores import SQLiteStore
from tests.support.shop import BOOKKEEPING, DAY, THEN

KEYS = [0, 1, 2, 2.5, "mp-1", "mp-10", "é", ObjectId("65a100000000000000000001"), {"a": 1}, THEN]
GROUPS = [0, 1, "x", None, {"id": 1}, ["p", "q"]]
WINDOWS = [(0, 9), (0, 6), (2, 8), (0, 3), (6, 9)]
STEPS_IN_A_PROJECT = 250

HELPERS = """
import os

def worth(doc):
    variable = "$" + "outage".upper()  # with a computed name it is unseen, as a service is
    if str(doc["slot"]) in os.path.expandvars(variable).split():
        raise ConnectionError("the service is down")
    return doc["a"] + {helper}
"""
BUILDERS = """
import model_helpers
from prefect_builders import SKIP, FlatMapBuilder, GroupBuilder, MapBuilder, ProjectionBuilder
from prefect_builders.mapreduce import MapReduceBuilder

def value(doc, factor):
    return model_helpers.worth(doc) * factor + {code}

def extra(extras):
    return sum(doc["a"] for doc in extras)

def unless_skipped(extras, result):
    return SKIP if any(doc.get("skip") for doc in extras) else result

class Scale(MapBuilder):
    def __init__(self, source, target, factor, role="scale", **kwargs):
        self.factor, self.role = factor, role
        super().__init__(source, target, **kwargs)

    def unary_function(self, item, extras=(), **_):
        a = value(item, self.factor) + extra(extras)
        result = dict(by=self.role, item=item["slot"], out=a, slot=item["slot"], a=a, g=item["g"])
        return unless_skipped(extras, result)

def Rest(*arguments, **kwargs):
    return Scale(*arguments, role="rest", **kwargs)

class Total(GroupBuilder):
    def __init__(self, source, target, factor, **kwargs):
        self.factor = factor
        super().__init__(source, target, ["g"], **kwargs)

    def unary_function(self, items, extras=(), **_):
        total = sum(value(item, self.factor) for item in items) + extra(extras)
        return unless_skipped(extras, dict(by="total", item=repr(items[0]["g"]), out=total))

class Repeat(FlatMapBuilder):
    def __init__(self, source, target, factor, **kwargs):
        self.factor = factor
        super().__init__(source, target, **kwargs)

    def unary_function(self, item, extras=(), **_):
        out = value(item, self.factor) + extra(extras)
        return unless_skipped(extras, [dict(by="repeat", item=item["slot"], out=out)] * item["a"])

class Join(ProjectionBuilder):
    def __init__(self, sources, target, factor, **kwargs):
        self.factor = factor
        super().__init__(sources, target, **kwargs)

    def unary_function(self, item):
        found = [doc for doc in item if doc]
        return dict(by="join", item=found[0]["slot"], out=[value(d, self.factor) for d in found])

def Words(source, target, factor, delete_orphans, **kwargs):
    def emit(doc, extras=(), **_):
        out = value(doc, factor) + extra(extras)
        return unless_skipped(extras, [(n, out) for n in range(doc["a"])])

    def join(word, values):
        return [n for value in values for n in (value if type(value) is list else [value])]

    def collect(word, values):
        return dict(by="words", item=word, out=sorted(join(word, values)))

    return MapReduceBuilder(source, target, [emit], collect, join, **kwargs)
"""
ROLES = {
    "scale": ("source", "scaled"),
    "rest": ("source", "scaled"),
    "total": ("scaled", "totals"),
    "repeat": ("source", "repeats"),
    "join": (("source", "scaled"), "joined"),
    "words": ("source", "words"),
}


def checkouts(folder, helpers):
    """The project's code in four versions, each in a folder of its own, by (code, helper)."""
    found = {}
    for version in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        (place := Path(folder) / "{}-{}".format(*version)).mkdir()
        (place / "model_helpers.py").write_text(helpers.format(helper=version[1]))
        (place / "model_builders.py").write_text(BUILDERS.format(code=version[0]))
        with mock.patch.object(sys, "path", [str(place), *sys.path]):
            importlib.import_module("model_builders")
        found[version] = {n: sys.modules.pop(n) for n in ("model_helpers", "model_builders")}
    return found


def is_live(doc):
    return not doc.get("_build", {}).get("tag", "").endswith((":failed", ":orphan"))


class Project:
    """`make(name, key=...)` gives a store. `endings` counts how the runs ended."""

    helpers = HELPERS

    def __init__(self, make, code, seed):
        self.random, self.code = random.Random(seed), code
        self.patches = ExitStack()
        self.prepare(make, seed)
        self.stores = {n: make(f"{n}{seed}", key="k") for n in ["source", "scaled", "joined"]}
        self.stores |= {n: make(f"{n}{seed}", key="id") for n in ["totals", "repeats", "words"]}
        self.settings = {
            role: {"factor": 2, "name": None, "delete_orphans": None, "window": WINDOWS[0]}
            for role in ROLES
        }
        self.settings["rest"]["name"] = "rest"
        self.version, self.outage, self.day = (0, 0), [], 0
        self.settled, self.once_built, self.endings = set(), set(), Counter()
        for _ in range(6):
            self.write()
        self.run("scale")

    def prepare(self, make, seed):
        """A subclass adds its stores and its `patches` here, before the first run."""

    def step(self):
        weights = {self.write: 22, self.delete: 6, self.run: 40, self.edit_code: 3}
        weights |= {self.change_setting: 6, self.change_query: 5, self.rename: 3}
        weights |= {self.start_or_end_outage: 6, self.write_by_hand: 2, self.lose_documents: 2}
        weights |= {self.refactor: 4, self.edit_unused_field: 6}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def close(self):
        for store in self.stores.values():
            store.close()
        self.patches.close()

    # Events

    def document(self):
        choice, slot = self.random.choice, self.random.randrange(len(KEYS))
        self.day += 1
        doc = {"k": KEYS[slot], "slot": slot, "g": choice(GROUPS), "active": choice([1, 1, 1, 0])}
        doc["a"] = None if self.random.random() < 0.03 else choice([0, 1, 2, 3])
        date = THEN + DAY * self.day * choice([1, -1])
        return doc | choice([{"last_updated": date}, {"last_updated": str(date)}, {}])

    def write(self):
        self.stores["source"].update(self.document())

    def delete(self):
        self.stores["source"].delete([self.random.choice(KEYS)])

    def write_by_hand(self):
        self.stores[self.random.choice(["scaled", "joined"])].update(self.document() | {"a": 1})

    def lose_documents(self):
        store = self.stores[ROLES[self.role()][1]]
        store.delete([doc[store.key] for doc in store.query() if self.random.random() < 0.5])

    def edit_code(self):
        """In the builders' own module, or in the helper that they import."""
        self.version = self.random.choice(list(self.code))

    def refactor(self):
        """Another fingerprint, which changes no result."""
        self.settings[self.role()]["version"] = self.random.choice([None, 1, 2])

    def edit_unused_field(self):
        if docs := list(self.stores["source"].query(sort={"slot": 1})):
            self.stores["source"].update(self.random.choice(docs) | {"n": self.random.randrange(2)})

    def change_setting(self):
        name, values = self.random.choice(
            [("factor", [2, 3]), ("delete_orphans", [None, False, True])]
        )
        self.settings[self.role()][name] = self.random.choice(values)

    def change_query(self):
        self.settings[role := self.role()]["window"] = self.random.choice(WINDOWS)
        self.settled.discard(role)

    def rename(self):
        """With any edits since the last run, but no new query: that would be a new builder."""
        if (role := self.role()) in self.settled:
            self.settings[role]["name"] = f"{role} {self.random.randrange(3)}"
            self.run(role, renamed=True)

    def start_or_end_outage(self):
        self.outage = [] if self.outage else self.random.sample(range(len(KEYS)), 3)

    def role(self):
        return self.random.choice(list(ROLES))

    # Runs

    def query(self, role):
        first, last = self.settings[role]["window"]
        window = {"slot": {"$gte": first, "$lte": last}}
        return window | {"scale": {"active": 1}, "rest": {"active": 0}}.get(role, {})

    def lookups(self):
        return None

    def extra(self, docs):
        """What the look-ups add to the result of an item with these documents."""
        return 0

    def is_skipped(self, docs):
        """Whether the look-ups have the item with these documents skipped."""
        return False

    def lacks_an_answer(self, docs):
        """Whether a required look-up fails the item with these documents."""
        return False

    def builder(self, role):
        sources, target = ROLES[role]
        settings = {n: v for n, v in self.settings[role].items() if n != "window"}
        if settings.get("version"):  # It stands in for the code, so it must change when that does.
            settings["version"] = f"{settings['version']} of {self.version}"
            if role == "words":  # Its factor is a variable of its code, and no parameter.
                factor = settings["factor"]
                settings["version"] += f" by {factor if isinstance(factor, int) else 'the rate'}"
        if role == "join":
            source = [self.stores[name] for name in sources]
        else:
            source, settings["query"] = self.stores[sources], self.query(role)
            settings["lookups"] = self.lookups()
        maker = getattr(sys.modules["model_builders"], role.title())
        return maker(source, self.stores[target], **settings)

    def as_a_file(self):
        """Every builder by its role, listed together as those of one file are."""
        builders = {role: self.builder(role) for role in ROLES}
        list_together(builders.values())
        return builders

    def attempt(self, role, from_file, **options):
        environment = {"OUTAGE": " ".join(map(str, self.outage))}
        sys.modules.update(self.code[self.version])
        builder = self.as_a_file()[role] if from_file else self.builder(role)
        checkout = str(Path(sys.modules["model_helpers"].__file__).parent)
        path = [checkout, *sys.path]  # from which a worker imports
        with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "path", path):
            return self.launch(builder, chunks=self.random.randint(1, 3), **options)

    def launch(self, builder, **options):
        return builder.run(**options)

    def run(self, role=None, renamed=False):
        role = role or self.role()
        # A builder that is run alone goes by its last list, so it must have had one.
        may_run_alone = role in ("scale", "rest") and {"scale", "rest"} <= self.settled
        from_file = renamed or not may_run_alone or self.random.random() < 0.7
        options = self.random.choice([{}] * 6 + [{"full": True}, {"retry_failed": False}])
        target = self.stores[ROLES[role][1]]
        before = list(target.query())
        try:
            report, refusal = self.attempt(role, from_file, **options), ""
        except ConfigurationError as error:
            refusal = str(error)
        if refusal:
            self.endings["refused"] += 1
            assert list(target.query()) == before, refusal
            if "grouping property" in refusal:
                return
            assert "--take-over" in refusal, refusal
            report = self.attempt(role, from_file, take_over=True, **options)
        else:
            # One that took the place of a builder's document may be repaired.
            left = list(target.query({"_build": {"$exists": False}}))
            for doc in (doc for doc in before if "_build" not in doc):
                assert doc in left or (target.name, repr(doc[target.key])) in self.once_built
        built = target.query({"_build": {"$exists": True}})
        self.once_built |= {(target.name, repr(doc[target.key])) for doc in built}
        self.settled.add(role)
        self.endings["green" if report.ok else "red"] += 1
        self.check(role, report, results(before, role), results(target.query(), role), options)
        self.check_no_needless_write(role, before)
        if report.ok:
            self.check_what_readers_see(role)
        if self.settings[role]["delete_orphans"] is None and role in ("scale", "rest", "join"):
            self.check_nothing_is_lost(role, before)

    def check_what_readers_see(self, role):
        """An application knows nothing of marks, so it sees any orphan that is left."""
        if self.settings[role]["delete_orphans"] is not False:
            documents = self.stores[ROLES[role][1]].query(properties={"_build": 0})
            assert results(documents, role) == self.clean_build(role)[0], role

    def check_no_needless_write(self, role, before):
        target = self.stores[ROLES[role][1]]
        earlier = {repr(doc[target.key]): doc for doc in before}
        for doc in target.query():
            old = earlier.get(repr(doc[target.key]))
            if old and is_live(old) and is_live(doc) and result_in(old) == result_in(doc):
                assert old == doc, (role, old, doc)

    def check_nothing_is_lost(self, role, before):
        target = self.stores[ROLES[role][1]]
        with closing(target.sibling("_removed", target.key)) as removed:
            kept = {repr(doc[target.key]) for doc in [*target.query(), *removed.query()]}
        assert {repr(doc[target.key]) for doc in before if doc.get("by") == role} <= kept, role

    def check(self, role, report, before, after, options):
        clean, bad = self.clean_build(role)
        if report.ok:
            assert not bad, (role, bad)
            assert after == clean, (role, after, clean)
            return
        assert bad or self.outage or "retry_failed" in options, report.summary()
        for item in (item for item in before if item in clean or item in bad):
            if role == "words":  # its documents mix items, of which those that failed are as before
                continue
            assert item in after, (role, item)
            assert after[item] in (before[item], clean.get(item)), (role, item)

    def clean_build(self, role):
        """Each item's results from the sources as they are now, and the items that cannot work."""
        names = ROLES[role][0]
        query = None if role == "join" else self.query(role)
        stores = [self.stores[name] for name in (names if role == "join" else [names])]
        items = defaultdict(list)
        for doc in (doc for store in stores for doc in store.query(query) if is_live(doc)):
            items[repr(doc["g"]) if role == "total" else doc["slot"]].append(doc)
        bad = {item for item, docs in items.items() if any(doc["a"] is None for doc in docs)}
        if role != "join":
            bad |= {item for item, docs in items.items() if self.lacks_an_answer(docs)}
            items = {item: docs for item, docs in items.items() if not self.is_skipped(docs)}
        (code, helper), factor = self.version, self.settings[role]["factor"]
        clean = defaultdict(list)
        for item, docs in (pair for pair in items.items() if pair[0] not in bad):
            values = [(doc["a"] + helper) * factor + code for doc in docs]
            values[0] += 0 if role == "join" else self.extra(docs)
            if role == "words":
                for word in range(docs[0]["a"]):
                    clean[word] = [sorted([*(clean[word] or [[]])[0], *values])]
            elif count := docs[0]["a"] if role == "repeat" else 1:
                clean[item] = [values if role == "join" else sum(values)] * count
        return dict(clean), bad


def result_in(doc):
    """A document's content, with its builder and the digest that it had when it was written."""
    mark = doc.get("_build", {})
    content = {name: value for name, value in doc.items() if name not in BOOKKEEPING}
    return repr(content), mark.get("tag", "").split(":")[1:2], mark.get("out")


def results(documents, role):
    found = defaultdict(list)
    for doc in documents:
        if is_live(doc) and doc.get("by") == role:
            found[doc["item"]].append(doc["out"])
    return dict(found)


def live(make, folder, steps, first_seed=0, project=Project):
    """Take projects through so many steps in all, and count how their runs ended."""
    code, endings = checkouts(folder, project.helpers), Counter()
    try:
        for seed, done in enumerate(range(0, steps, STEPS_IN_A_PROJECT), first_seed):
            with closing(project(make, code, seed)) as current:
                for step in range(min(STEPS_IN_A_PROJECT, steps - done)):
                    try:
                        current.step()
                    except Exception as error:
                        error.add_note(f"seed {seed}, step {step}")
                        raise
            endings += current.endings
    finally:
        for name in code[0, 0]:
            sys.modules.pop(name, None)
    return endings


def main(project):
    """A long run on SQLite. The command line has the steps, and perhaps the first seed."""
    with tempfile.TemporaryDirectory() as temporary:

        def sqlite(name, key):
            seed = name.lstrip("abcdefghijklmnopqrstuvwxyz")
            return SQLiteStore(f"{temporary}/{seed}.db", name, key=key)

        print(dict(live(sqlite, temporary, *map(int, sys.argv[1:]), project=project)))


if __name__ == "__main__":
    main(Project)
