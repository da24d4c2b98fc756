"""What a mapper emits, and what a combiner returns, arrives with its own type."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from bson import Decimal128, Int64, ObjectId

from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.mapreduce.exact_values import pack, unpack
from prefect_builders.stores import MemoryStore
from prefect_builders.stores.documents.conversion import CODEC

LONG = Decimal("1." + "3" * 50)


@dataclass
class Price:
    amount: Decimal


@pytest.mark.parametrize(
    "value",
    [
        [1, 2**40, -(2**70), Int64(3), 0.1, float("nan"), "text", None, True, b"bytes"],
        ["int", "0x1"],
        (1, [2, (3,)], {4}, frozenset(["a"])),
        {1: "a", "1": "b", (2, 3): Counter({5: 2})},
        [LONG, Decimal128("1.10"), Fraction(1, 3), date(2024, 1, 1), datetime(2024, 1, 1)],
        [np.float64(0.1), np.int32(7), np.arange(6.0).reshape(2, 3), ObjectId("0" * 24)],
    ],
)
def test_a_partial_result_comes_back_as_it_was(value):
    assert repr(unpack(pack(value, CODEC), CODEC)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [Price(LONG), OrderedDict(a=1), datetime(2024, 1, 1, 0, 0, 0, 1), np.array(["a"]), "\ud800"],
)
def test_a_partial_result_that_would_change_is_not_stored(value):
    assert pack([value], CODEC) is None


def test_money_can_be_summed(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="shop")
    source.update([{"k": k, "price": Decimal128("0.10")} for k in range(3)])

    def emit(doc):
        yield "all", doc["price"].to_decimal()

    assert MapReduceBuilder(source, target, [emit], lambda _, all: {"sum": sum(all)}).run().ok
    assert target.query_one()["sum"] == Decimal128("0.30")


@pytest.mark.parametrize(
    ("key", "value", "seen"),
    [
        ("a", LONG, LONG),
        ("a", Decimal128("1.10"), Decimal128("1.10")),
        ("a", (1, {"net": LONG}, Price(LONG)), [1, {"net": LONG}, {"amount": LONG}]),
        (Decimal("0.20"), 1, 1),
        (("vat", Decimal("0.20")), LONG, LONG),
        ({"exactly": 1}, {"exactly": 2}, {"exactly": 2}),
    ],
)
def test_a_decimal_reaches_the_reducer_wherever_it_is(key, value, seen):
    source, target = MemoryStore(key="k"), MemoryStore(key="id")
    source.update({"k": 0})
    builder = MapReduceBuilder(
        source, target, [lambda doc: [(key, value)]], lambda *given: {"given": repr(given)}
    )
    assert builder.run().ok
    assert target.query_one()["given"] == repr((key, [seen]))
