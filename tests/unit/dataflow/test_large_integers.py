import pandas as pd
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.dataflow import (
    PandasCSVLoader,
    PandasCSVWriter,
    PandasGroupBy,
    PandasPivot,
    PandasSelectRows,
    StoreReader,
    StoreWriter,
)
from prefect_builders.stores import MemoryStore

BIG = 2**53 + 1
MIXED = pd.DataFrame({"g": list("aab"), "n": pd.Series([BIG, None, 0.5], dtype=object)})


@pytest.mark.parametrize("other", [0.5, float("nan"), float("inf"), None])
def test_from_a_store_through_a_file_to_a_store(other, tmp_path, executed):
    source, target, path = MemoryStore(key="k"), MemoryStore(key="k"), tmp_path / "t.csv"
    source.update([{"k": k, "n": n} for k, n in enumerate([BIG, -BIG, other])])
    executed(PandasCSVWriter("w", path), dataset=executed(StoreReader("r", source)).dataset)
    executed(StoreWriter("w", target), dataset=executed(PandasCSVLoader("r", path)).dataset)
    last = None if pd.isna(other) else other
    assert [doc["n"] for doc in target.query(sort={"k": 1})] == [BIG, -BIG, last]


def test_one_that_is_written_with_a_decimal_point(tmp_path, executed):
    (path := tmp_path / "t.csv").write_text(f"n\n{BIG}.00\n0.50\n")
    assert executed(PandasCSVLoader("r", path)).dataset["n"].tolist() == [BIG, 0.5]


def test_in_the_index(tmp_path, executed):
    table = pd.DataFrame({"g": ["a", "b"]}, pd.Index([BIG, 0.5], dtype=object, name="n"))
    executed(PandasCSVWriter("w", tmp_path / "t.csv"), dataset=table)
    assert (tmp_path / "t.csv").read_text().split() == ["n,g", f"{BIG},a", "0.5,b"]


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        (f"n == {BIG}", [0]),
        (f"n > {BIG - 1}", [0]),
        (f"n in [{BIG - 1}, 0.5]", [2]),
        (f"whole in [{BIG}, 0.5]", [0]),
        ("whole > real", [0]),
        (f"real == {BIG}", []),
    ],
)
def test_conditions_compare_every_digit(condition, rows, executed):
    table = MIXED.assign(whole=pd.array([BIG, BIG - 1, None], "Int64"), real=float(BIG - 1))
    selection = executed(PandasSelectRows("s", conditions=[condition]), dataset=table).selection
    assert list(table.index[selection]) == rows


def test_a_pivot_with_empty_cells(executed):
    table = pd.DataFrame({"row": ["a", "b"], "column": ["x", "y"], "n": [BIG, 1]})
    pivot = executed(PandasPivot("p", ["row"], "column", "n", "max"), dataset=table).dataset
    assert pivot["x"].dropna().tolist() == [BIG]


@pytest.mark.parametrize(("by", "aggregate"), [("n", ("g", "size")), ("g", ("n", "max"))])
def test_groups_keep_them_or_refuse_by_name(by, aggregate, executed):
    node = PandasGroupBy("g", [by], {"result": aggregate})
    assert BIG in executed(node, dataset=MIXED[:2]).dataset.astype(object).iloc[0].tolist()
    with pytest.raises(ConfigurationError, match="column 'n' has both floats and integers"):
        executed(node, dataset=MIXED)


def test_a_sum_is_exact_or_refused(executed):
    node = PandasGroupBy("g", ["g"], {"total": ("n", "sum")})
    table = pd.DataFrame({"g": "a", "n": [BIG, 2]})
    assert executed(node, dataset=table).dataset["total"].tolist() == [BIG + 2]
    with pytest.raises(ConfigurationError, match="a sum of column 'n' does not fit"):
        executed(node, dataset=table.assign(n=2**62))


def test_statistics_of_a_mixed_column_are_floats(executed):
    node = PandasGroupBy("g", ["g"], {how: ("n", how) for how in ("mean", "median", "std")})
    assert executed(node, dataset=MIXED).dataset["mean"].tolist() == [float(BIG), 0.5]
