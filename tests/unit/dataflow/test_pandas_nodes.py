import re

import pandas as pd
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.dataflow import (
    PandasDropNan,
    PandasFilterRows,
    PandasGroupBy,
    PandasPivot,
    PandasRenameColumns,
    PandasSelectColumns,
    PandasSelectRows,
)

TABLE = pd.DataFrame(
    {
        "origin": ["JFK", "LGA", "a & b = c", None],
        "arr delay": [30.0, -5.0, None, 0.0],
        "seats": pd.array([100, None, 50, 50], "Int64"),
        "late": [True, False, False, False],
        "day": pd.to_datetime(["2013-01-01", "2013-06-01", "2013-12-31", None]),
    }
)


@pytest.fixture
def selected(executed):
    def select(*conditions, **options):
        node = executed(PandasSelectRows("s", conditions=conditions, **options), dataset=TABLE)
        kept = executed(PandasFilterRows("f"), dataset=TABLE, selection=node.selection)
        return list(kept.dataset.index)

    return select


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("`arr delay` > -5", [0, 3]),
        ("-5 <= `arr delay` < 30", [1, 3]),
        ("origin = 'JFK' | origin == \"LGA\" & seats > 0", [0]),
        ("origin == 'a & b = c'", [2]),
        ("origin != 'JFK'", [1, 2]),
        ("not origin == 'JFK'", [1, 2]),
        ("origin in ['JFK', 'LGA']", [0, 1]),
        ("origin not in ['JFK']", [1, 2]),
        ("origin in ['JFK', None]", [0, 3]),
        ("origin is None or seats == None", [1, 3]),
        ("origin is not None and not late", [1, 2]),
        ("seats > `arr delay`", [0, 3]),
        ("day >= '2013-06-01'", [1, 2]),
        ("day in ['2013-06-01']", [1]),
    ],
)
def test_conditions(selected, condition, rows):
    assert selected(condition) == rows


def test_several_conditions_and_missing_values(selected):
    assert selected("seats == 50", "`arr delay` == 0") == [3]
    assert selected("late", "`arr delay` == 0", match="any") == [0, 3]
    assert selected(select_nan=True) == [1, 2, 3]


@pytest.mark.parametrize(
    "code",
    [
        "open('{path}', 'w')",
        "seats > __import__('pathlib').Path('{path}').touch()",
        "origin.to_csv('{path}') == 1",
        "seats in [open('{path}', 'w')]",
        "@seats > 1",
        "seats > 9**9**9",
        "seats > 1 # and late",
        "1 == 1",
        "origin in ['JFK' 'LGA']",
        "seats > None",
        "(" * 1000,
        "",
    ],
)
def test_a_condition_is_never_run_as_code(tmp_path, code):
    with pytest.raises(ConfigurationError, match="is not a condition"):
        PandasSelectRows("s", conditions=[code.format(path=tmp_path / "ran")])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("origin == JFK", "there is no column 'JFK' (the columns: origin,"),
        ("seats == '50'", "compares a number with text"),
        ("origin in [5]", "compares text with a number"),
        ("day == 5", "compares a date with a number"),
        ("day == 'soon'", "'soon' is not a date"),
        ("day in ['01/06/2013']", "'01/06/2013' is not a date"),
        ("day == '2013-06-01T00:00Z'", "compares a date with a date with a time zone"),
        ("seats", "seats is not True or False"),
    ],
)
def test_a_condition_that_would_silently_select_nothing_is_refused(selected, condition, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        selected(condition)


def test_conditions_on_categories_and_on_other_kinds_of_date(executed):
    def marks(condition, column):
        node = PandasSelectRows("s", conditions=[condition])
        return executed(node, dataset=pd.DataFrame({"c": column})).selection.tolist()

    for days in (TABLE["day"].dt.date, TABLE["day"].dt.tz_localize("Asia/Tokyo")):
        assert marks("c == '2013-06-01'", days) == [False, True, False, False]
    assert marks("c >= '2013-06-01'", ["2013-01-31", "2013-12-01", None]) == [False, True, False]
    with pytest.raises(ConfigurationError, match="c is text with no such dates"):
        marks("c >= '2013-06-01'", ["31/01/2013", None])
    with pytest.raises(ConfigurationError, match="compares text with a number"):
        marks("c == 5", pd.Categorical(["5"]))


def test_a_selection_for_other_rows_is_refused(executed):
    with pytest.raises(ConfigurationError, match="for each row"):
        executed(PandasFilterRows("f"), dataset=TABLE, selection=pd.Series([True]))


def test_dropping_selecting_and_renaming(executed):
    def result(node):
        return executed(node, dataset=TABLE).dataset

    assert list(result(PandasDropNan("d")).index) == [0]
    assert list(result(PandasDropNan("d", subset=["seats"])).index) == [0, 2, 3]
    assert len(result(PandasDropNan("d", how="all", subset=[]))) == 4
    assert list(result(PandasDropNan("d", axis="columns"))) == ["late"]
    assert list(result(PandasSelectColumns("c", ["late", "origin"]))) == ["late", "origin"]
    assert list(result(PandasRenameColumns("r", {"arr delay": "delay"})))[1] == "delay"
    with pytest.raises(ConfigurationError, match="no column 'delay'"):
        result(PandasRenameColumns("r", {"delay": "d"}))
    with pytest.raises(ConfigurationError, match="two columns are called 'late'"):
        result(PandasRenameColumns("r", {"seats": "late"}))


def test_grouping_and_pivoting_lose_no_rows(executed):
    table = pd.DataFrame({"a": ["x", "x", "x", None], "b": [1, 1, 2, 2], "n": [1, 3, 5, 7]})
    group = PandasGroupBy("g", ["a"], {"total": ("n", "sum"), "rows": ("n", "size")})
    grouped = executed(group, dataset=table).dataset.fillna("?")
    assert grouped.to_dict("list") == {"a": ["x", "?"], "total": [9, 7], "rows": [3, 1]}
    pivoted = executed(PandasPivot("p", ["a"], "b", "n"), dataset=table).dataset
    cells = pivoted.fillna({"a": "?", "1": 0}).set_index("a").to_dict("index")
    assert cells == {"x": {"1": 2, "2": 5}, "?": {"1": 0, "2": 7}}
    with pytest.raises(ConfigurationError, match="'a' holds text, which has no sum"):
        executed(PandasGroupBy("g", ["b"], {"total": ("a", "sum")}), dataset=table)
    with pytest.raises(ConfigurationError, match="parameter aggregate must be"):
        PandasPivot("p", ["a"], "b", "n", "to_csv")
