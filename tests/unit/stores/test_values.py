import dataclasses
import enum
import random
import subprocess
import sys
import tempfile
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from uuid import UUID

import bson
import numpy as np
import pydantic
import pytest
from monty.json import MSONable

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents import disk_sort as sorting
from prefect_builders.stores.documents.encoding import from_bson, parse_json, to_bson, to_json
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import both, order_key

MOMENT = datetime(2019, 11, 3, 19, 9, 45)
SECONDS = 1572808185


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    day: date


class Site(MSONable):
    def __init__(self, weights):
        self.weights = weights


def test_equal_numbers_have_one_key():
    ones = [1, 1.0, bson.Int64(1), bson.Decimal128("1.00"), np.int32(1), Decimal(1)]
    assert len(set(map(order_key, ones))) == 1
    assert order_key(True) != order_key(1)
    assert order_key({"a": 1, "b": 2}) != order_key({"b": 2, "a": 1})


def test_paths():
    doc = {"a": [{"b": 1}, {"c": 2}, {"b": [3]}], "n": None}
    assert get_path(doc, "a.b") == [1, [3]]
    assert get_path(doc, "a.2.b.0") == 3
    assert [get_path(doc, path, "absent") for path in ("n", "n.x", "a.9")] == [
        None,
        *["absent"] * 2,
    ]
    set_path(doc, "n.x.y", 1)
    assert doc["n"] == {"x": {"y": 1}}


def test_both():
    assert both(None, {"a": 1}, {}, {"b": 2}) == {"a": 1, "b": 2}
    assert both({"a": 1, "b": 2}, {"a": 3}) == {"a": 3, "b": 2, "$and": [{"a": 1}]}
    first, last = {"$and": [{"a": 1}]}, {"$and": [{"b": 1}]}
    assert both(first, last) == {"$and": [{"b": 1}, first]}
    assert last == {"$and": [{"b": 1}]}


@pytest.mark.parametrize(
    "value",
    [
        MOMENT.replace(microsecond=999),
        MOMENT.replace(hour=21, tzinfo=timezone(timedelta(hours=2))),
        "2019-11-03T19:09:45Z",
        "20191103T190945",
        "2019-11-3T19:9:45",
        " 2019/11/3 14:09:45 -0500 ",
        "2019-11-03 19:09:45 UTC",
        "Sun, 03 Nov 2019 19:09:45 GMT",
        "November 3, 2019 7:09:45 PM",
        SECONDS,
        SECONDS * 1000.0,
        np.int64(SECONDS),
        bson.Timestamp(SECONDS, 1),
        bson.DatetimeMS(SECONDS * 1000),
        {"@module": "datetime", "@class": "datetime", "string": str(MOMENT)},
        {"$date": {"$numberLong": f"{SECONDS}000"}},
        {"$date": "2019-11-03T19:09:45.000Z"},
    ],
)
def test_spellings_of_one_time(value):
    assert to_datetime(value) == MOMENT


def test_a_day_starts_at_midnight():
    assert to_datetime("2019-9-3") == to_datetime(date(2019, 9, 3)) == datetime(2019, 9, 3)


@pytest.mark.parametrize(
    "value",
    [
        "01/02/2024",
        "12",
        "",
        "2024-02",
        "Monday 3 2024",
        "2024-2-30",
        "2024-1-2-3",
        "1572808185",
        True,
        None,
        {},
        1e30,
    ],
)
def test_unreadable_times(value):
    with pytest.raises(ValueError, match="cannot read"):
        to_datetime(value)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ((np.float32(0.5), np.bool_(True)), [0.5, True]),
        (np.datetime64("2019-11-03T19:09:45", "ns"), MOMENT),
        ({"b", 2, "a"}, [2, "a", "b"]),
        ({1: Colour.RED, Colour.RED: Path("a")}, {"1": "red", "red": "a"}),
        (Decimal("1.10"), bson.Decimal128("1.10")),
        (Point(1), {"x": 1}),
        (Model(day=date(2024, 1, 2)), {"day": datetime(2024, 1, 2)}),
        (UUID(int=1), UUID(int=1)),
    ],
)
def test_conversions(value, stored):
    assert from_bson(to_bson({"v": value})) == {"v": stored}


def test_an_msonable_is_stored_as_its_dict():
    stored = from_bson(to_bson({"v": Site(np.ones(1))}))["v"]
    assert (stored["@class"], stored["weights"]) == ("Site", [1.0])


def test_refusals_name_the_field():
    loop = {}
    loop["again"] = loop
    for value, reason in [
        (2**64, "'v' holds an integer of more than 64 bits"),
        ("\ud800", "'v' holds text that is not valid Unicode"),
        ([1j], "'v.0' holds a value of type complex"),
        ({1: 1, "1": 2}, "'v' has two keys"),
        ({(1, 2): 1}, "'v' has a key of type list"),
        ({"a\0": 1}, "'v' has the key"),
        (loop, "'v' is nested more than"),
    ]:
        with pytest.raises(InvalidDocument, match=reason):
            to_bson({"v": value})


def test_extended_json():
    value = {"é": [MOMENT, bson.ObjectId("0" * 24), float("inf"), bson.Int64(1)]}
    text = (
        '{"é": [{"$date": "2019-11-03T19:09:45Z"}, {"$oid": "000000000000000000000000"}, '
        '{"$numberDouble": "Infinity"}, 1]}'
    )
    assert to_json(value) == to_json({"é": [MOMENT.replace(tzinfo=UTC), *value["é"][1:]]}) == text
    assert parse_json(text) == value
    assert parse_json('{"$regex": "a", "$ne": "ab"}') == {"$regex": "a", "$ne": "ab"}
    for broken in (
        "{",
        '{"$oid": "x"}',
        '{"$numberDecimal": "x"}',
        '{"a": 1, "a": 2}',
        "[" * 10**5,
    ):
        with pytest.raises(ValueError, match=r"Expecting|not valid|twice|too deeply"):
            parse_json(broken)


@pytest.mark.parametrize("size", [None, lambda row: limits.SORT_RUN_BYTES // 7])
def test_sort_on_disk_is_stable(monkeypatch, size):
    monkeypatch.setattr(limits, "SORT_RUN_ROWS", 300)
    rows = [(random.Random(n).randrange(20), n) for n in range(1000)]
    for given in (rows, sorted(rows)):
        assert list(sorting.sort_on_disk(given, itemgetter(0), size)) == sorted(rows)


def test_a_small_sort_needs_no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert list(sorting.sort_on_disk([2, 1], abs)) == [1, 2]


def test_importing_the_stores_is_light():
    code = "import sys, prefect_builders.stores.maggma.adapter; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"prefect", "maggma", "mongomock", "monty", "numpy", "dateutil"} & set(modules)
