"""A map-reduce whose result shows how its values were grouped, and in what order."""

import random

from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import DAY, THEN


def sale(k, seed=0):
    """Its amount is a float of any magnitude, so that a sum depends on the order of additions."""
    chance = random.Random(f"{k} {seed}")
    amount = chance.random() * 10 ** chance.randrange(-8, 9)
    date = THEN + DAY * chance.randrange(1_000)
    return {"k": k, "shop": chance.choice("aaab"), "amount": amount, "last_updated": date}


def emit(doc):
    yield doc["shop"], [doc["amount"], str(doc["k"])]


def add_up(shop, values):
    return sum(amount for amount, _ in values), f"({' '.join(text for _, text in values)})"


def summarise(shop, values):
    total, grouping = add_up(shop, values)
    return {"total": total, "grouping": grouping}


def revenue(source, target, reducer=summarise, **settings):
    return MapReduceBuilder(source, target, [emit], reducer, add_up, **settings)


def totals(target):
    fields = ["total", "grouping", "last_updated"]
    return {doc["shop"]: [doc.get(field) for field in fields] for doc in target.query()}


def clean_build(source):
    target = MemoryStore(key="shop")
    assert revenue(source, target).run().ok
    return totals(target)


def partials_of(builder):
    _, reducing = builder._phases()
    return reducing._partials().store
