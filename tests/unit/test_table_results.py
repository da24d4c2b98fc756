"""A batch function that returns a DataFrame or an Arrow table."""

from datetime import datetime

import pandas as pd
import pytest

from prefect_builders import FlatMapBuilder, MapBuilder
from prefect_builders.stores import MemoryStore

DAY = datetime(2024, 1, 2)
ITEMS = [
    {"k": 0, "n": 3, "text": "c", "at": DAY, "tags": ["x"], "price": 0.5},
    {"k": 1, "n": 1, "text": None, "at": None, "tags": [], "price": None},
    {"k": 2, "n": 2, "text": "a", "at": DAY, "tags": ["x", "y"], "price": 2.0},
]
FIELDS = ["n", "text", "at", "tags", "price"]


def build(function, **options):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update(ITEMS)
    builder = MapBuilder.from_batch_function(function, source, target, **options)
    report = builder.run(chunks=1)
    hidden = dict.fromkeys(["_id", "_build", "_bt", "_process_time", "state"], 0)
    return report, list(target.query(properties=hidden, sort={"k": 1}))


def frame(items):
    return pd.DataFrame(items, columns=FIELDS)


def arrow_table(items):
    import pyarrow

    return pyarrow.Table.from_pylist([{name: item[name] for name in FIELDS} for item in items])


def arrow_batch(items):
    return arrow_table(items).to_batches()[0]


@pytest.mark.parametrize("options", [{}, {"cache_on": FIELDS}])
@pytest.mark.parametrize(
    ("library", "function"),
    [
        ("pandas", frame),
        ("pyarrow", arrow_table),
        ("pyarrow", arrow_batch),
    ],
)
def test_each_row_is_a_result(library, function, options):
    pytest.importorskip(library)
    report, documents = build(function, **options)
    assert (report.ok, report.calls) == (True, 1)
    assert documents == ITEMS
    assert type(documents[0]["n"]) is int


def test_a_flat_maps_table_has_a_row_for_each_output():
    source, target = MemoryStore(key="k"), MemoryStore(key="id")
    source.update(ITEMS)
    FlatMapBuilder.from_function(
        lambda doc: pd.DataFrame({"tag": doc["tags"]}), source, target
    ).run()
    assert sorted(doc["tag"] for doc in target.query()) == ["x", "x", "y"]


def test_a_named_index_is_a_column():
    _, documents = build(lambda items: frame(items).set_index("n"))
    assert documents == ITEMS


@pytest.mark.parametrize(
    "function",
    [
        lambda items: frame(items).sort_values("n"),
        lambda items: pd.DataFrame(items).sort_values("n").set_index("k"),
    ],
)
def test_rows_in_another_order_never_reach_other_items(function):
    report, documents = build(function)
    assert report.calls > 1
    assert documents == ITEMS


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda items: frame(items)[["n", "n"]], "2 columns named 'n'"),
        (lambda items: frame(items).iloc[:0], "one result for each item"),
    ],
)
def test_a_table_that_cannot_be_results_fails_its_items(function, message):
    report, _ = build(function)
    assert report.failed == 3
    assert message in report.failures[0].error
