"""Random edits to a source. Each run must give a clean build's targets, and do no needless work."""

import itertools
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from bson import ObjectId
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from prefect_builders import FlatMapBuilder, GroupBuilder, MapBuilder
from prefect_builders.mapreduce import MapReduceBuilder
from tests.support.shop import DAY, THEN

KEYS = [0, 1, 2, 2.5, "mp-1", "mp-10", "é", ObjectId("65a100000000000000000001"), {"a": 1}, THEN]
GROUPS = [0, 1, "x", None, {"id": 1}, ["p", "q"]]
SPELLINGS = [
    lambda date: date,
    lambda date: f"{date.year}-{date.month}-{date.day}",
    lambda date: date.replace(tzinfo=UTC).timestamp(),
    lambda date: None,
]
slots = st.integers(0, len(KEYS) - 1)
seen = defaultdict(list)
names = itertools.count()


class Scale(MapBuilder):
    def __init__(self, source, target, factor, **kwargs):
        self.factor = factor
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        seen["scale"].append(item["slot"])
        return {
            "slot": item["slot"],
            "v": item["a"] * self.factor,
            "in": item["in"],
            "state": "OH",
        } | {"edit": (item["edit"], self.factor)}


class Total(GroupBuilder):
    def unary_function(self, items):
        seen["total"].append(repr(items[0]["in"].get("g")))
        return {"total": sum(item["v"] for item in items), "slots": [i["slot"] for i in items]}


def label(group):
    seen["label"].append(repr(group["in"]["g"]))
    return {"label": f"{group['in']['g']!r}: {group['total']} from {group['slots']}"}


class Repeat(FlatMapBuilder):
    def unary_function(self, item):
        seen["repeat"].append(item["slot"])
        return [{"slot": item["slot"], "n": n} for n in range(item["a"])]


def emit(item):
    seen["emit"].append(item["slot"])
    return [(f"word {n}", item["slot"]) for n in range(item["a"])]


def collect(word, values):
    seen["collect"].append(word)
    return {"slots": values}


def in_key_order(slots):
    """Numbers, text, documents, ids, dates: MongoDB's order, written out."""
    return sorted(slots, key=[0, 1, 2, 3, 4, 5, 6, 8, 7, 9].index)


class Pipeline(RuleBasedStateMachine):
    def __init__(self, make):
        super().__init__()
        n = next(names)
        self.source, self.scaled = make(f"source{n}", key="k"), make(f"scaled{n}", key="_id")
        self.totals, self.labels = make(f"totals{n}", key="id"), make(f"labels{n}", key="group")
        self.repeats, self.words = make(f"repeats{n}", key="id"), make(f"words{n}", key="word")
        self.source.update({"k": "outside the query", "active": False})
        self.docs, self.built, self.factor, self.built_factor = {}, {}, 2, 2
        self.days = itertools.count(1)

    @rule(
        slot=slots,
        a=st.sampled_from([0, 1, 2, 3]),
        group=st.sampled_from(GROUPS),
        active=st.sampled_from([True, True, True, False]),
        backwards=st.booleans(),
        spelling=st.sampled_from(SPELLINGS),
    )
    def write(self, slot, a, group, active, backwards, spelling):
        day = next(self.days)
        date = spelling(datetime(2020, 1, 1) + DAY * (-day if backwards else day))
        doc = {"k": KEYS[slot], "slot": slot, "a": a, "active": active, "edit": day}
        doc |= {"in": {"g": group}, "rows": [{"x": [day]}]}
        self.docs[slot] = doc | ({} if date is None else {"last_updated": date})
        self.source.update(self.docs[slot])

    @rule(slot=slots)
    def delete(self, slot):
        self.docs.pop(slot, None)
        self.source.delete([KEYS[slot]])

    @rule(factor=st.integers(2, 3))
    def change_parameter(self, factor):
        self.factor = factor

    def builders(self):
        clean, query = {"delete_orphans": True}, {"active": True}
        return [
            Scale(self.source, self.scaled, self.factor, query=query, **clean),
            Total(self.scaled, self.totals, ["in.g"], **clean),
            MapBuilder.from_function(label, self.totals, self.labels, **clean),
            Repeat(self.source, self.repeats, query=query, **clean),
            MapReduceBuilder(self.source, self.words, [emit], collect, query=query),
        ]

    @rule(chunks=st.integers(1, 4))
    def run(self, chunks):
        seen.clear()
        for builder in self.builders():
            assert builder.run(chunks=chunks).ok
        now = {slot: doc for slot, doc in self.docs.items() if doc["active"]}
        self.check_targets(now)
        self.check_work(now)
        self.built, self.built_factor = now, self.factor

    def check_targets(self, now):
        scaled = {repr(doc["_id"]): doc.get("v") for doc in self.scaled.query()}
        assert scaled == {repr(d["k"]): d["a"] * self.factor for d in now.values()}
        labels = [
            f"{group}: {sum(now[s]['a'] for s in slots) * self.factor} from {in_key_order(slots)}"
            for group, slots in groups_of(now).items()
        ]
        assert sorted(doc["label"] for doc in self.labels.query()) == sorted(labels)
        assert self.totals.count() == len(labels)
        repeats = sorted((doc["slot"], doc["n"]) for doc in self.repeats.query())
        assert repeats == sorted((slot, n) for slot, doc in now.items() for n in range(doc["a"]))
        words = {word: in_key_order(slots) for word, slots in words_of(now).items()}
        assert {doc["word"]: doc["slots"] for doc in self.words.query()} == words

    def check_work(self, now):
        before = self.built
        edited = {slot for slot in {*now, *before} if now.get(slot) != before.get(slot)}
        rescaled = edited if self.factor == self.built_factor else {*now, *before}
        assert sorted(seen["scale"]) == sorted(rescaled & set(now))
        assert sorted(seen["repeat"]) == sorted(seen["emit"]) == sorted(edited & set(now))
        groups = touched(groups_of(before), groups_of(now), rescaled)
        assert sorted(seen["total"]) == groups
        # A result that comes out as it was is no change for the next builder.
        assert set(seen["label"]) <= set(groups)
        assert set(seen["collect"]) <= set(touched(words_of(before), words_of(now), edited))

    def teardown(self):
        self.run(chunks=1)
        for store in vars(self).values():
            if hasattr(store, "remove_docs"):
                store.close()


def groups_of(docs):
    groups = defaultdict(set)
    for slot, doc in docs.items():
        groups[repr(doc["in"].get("g"))].add(slot)
    return groups


def words_of(docs):
    words = defaultdict(set)
    for slot, doc in docs.items():
        for n in range(doc["a"]):
            words[f"word {n}"].add(slot)
    return words


def touched(before, now, slots):
    return sorted(name for name in now if (now[name] | before[name]) & slots)


@pytest.mark.parametrize(("kind", "examples"), [("sqlite", 8), ("mongo", 3)])
def test_incremental_equals_clean(request, kind, examples):
    make = request.getfixturevalue(kind)
    machine = seed(2026)(lambda: Pipeline(make))
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=40)
    )
