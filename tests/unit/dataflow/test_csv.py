import csv
import gzip
import json
import re
import zipfile
from datetime import datetime
from uuid import UUID

import bson
import numpy as np
import pandas as pd
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.dataflow import PandasCSVLoader, PandasCSVWriter
from prefect_builders.dataflow.nodes.pandas import csv_rows

CLEAN = "faa,state,lat,seats\n0E8,NA,35.5,1250\nJFK,NY,-40.25,\n"
EXPECTED = pd.DataFrame(
    {
        "faa": ["0E8", "JFK"],
        "state": ["NA", "NY"],
        "lat": [35.5, -40.25],
        "seats": pd.array([1250, None], "Int64"),
    }
)


@pytest.fixture
def load(tmp_path, executed):
    def load(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return executed(PandasCSVLoader("load", path, **options)).dataset

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Airports,,,\n,,,\n" + CLEAN + ",,,\n\n",
        "Airports of 2013\n\n" + CLEAN,
        "Airports of 2013\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1250", "1 250"),
        CLEAN.replace("-40.25,", "-40.25,NA"),
        CLEAN.replace("35.5", "3.55E+01"),
        CLEAN.replace("-40.25", "(40.25)"),
        CLEAN.replace("-40.25", "40.25-"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_table(load, content):
    pd.testing.assert_frame_equal(load(content), EXPECTED)


def test_packed_files_and_other_encodings(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "made.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN)
    assert load((tmp_path / "made.zip").read_bytes(), "t.zip").equals(EXPECTED)
    assert load(gzip.compress(CLEAN.encode()), "t.csv.gz").equals(EXPECTED)
    assert load(CLEAN.encode("utf-16"), encoding="utf-16").equals(EXPECTED)


@pytest.mark.parametrize(
    "code", ["NA", "0E8", "1E5", "007", "+4912", "12345678901234567890", "None", "01/02/2024"]
)
def test_a_code_stays_text_even_alone_in_its_column(load, code):
    assert load(f"code,n\n{code},1\n")["code"].tolist() == [code]


def test_types_and_missing_values_on_request(load):
    table = load(
        "zip,n,day,tail,ok\n10001,007,31/12/2013,NA,TRUE\n",
        types={"zip": "text", "n": "number", "day": "date"},
        date_format="%d/%m/%Y",
        na_values=["NA"],
    )
    assert table.iloc[0].tolist()[:3] == ["10001", 7, pd.Timestamp("2013-12-31")]
    assert table["tail"].isna().all()
    assert table["ok"].tolist() == [True]
    assert load("a;b\n1.234;x\n", decimal=",")["a"].tolist() == [1234]
    assert load("a,b\n1.234,x\n")["a"].tolist() == [1.234]
    assert load("name\nAnn; Bo\nCy\nDi\n")["name"].tolist() == ["Ann; Bo", "Cy", "Di"]
    assert load("id,n\n9007199254740993,1\n,2\n")["id"][0] == 9007199254740993
    assert load("price\n1,5\n2,5\n", delimiter=";")["price"].tolist() == [1.5, 2.5]
    assert list(load("a,b\n").columns) == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("a,b\nZürich,1\n".encode("cp1252"), {}, "not utf-8 text. Save it as CSV UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "NUL character"),
        ("a;b\n1.234;x\n", {}, "line 2, column 'a': '1.234' could be 1.234 or 1234"),
        ("a,b\n1,2\n3,4,5\n", {}, "the header on line 1 has 2 cells, and line 3 has 3"),
        ("a,b\n1,2\n3\n", {}, "line 3 has 1."),
        ("a,b\nx,2\nTotal,2\n", {}, "line 3 looks like a row of totals"),
        ("a,b\nx,2\nTotal,2\nSource: FAA,\n", {}, "totals. Give skip_footer=2"),
        ("price\n1,5\n2,5\n3,25\n", {}, "line 1 could be a title or the header"),
        ("tags\na|b\nc|d\n", {}, "line 1 could be a title or the header"),
        ("a,\n1,2\n3,4\n", {}, "line 1 could be a title or the header"),
        ("a,b\n1,2\n#DIV/0!,2\n", {}, "'#DIV/0!' is a spreadsheet's error"),
        ('a,b\n"x"y,2\n', {}, "line 2: ',' expected after '\"'"),
        ('a,b\n1,"open\n2,3\n', {}, "line 2: unexpected end of data"),
        ("t,v\ns,m/s\n1,2.5\n", {}, "line 2, column 't': 's' stands above numbers"),
        ("n,v\n,[kg]\nx,2\n", {"types": {"v": "number"}}, "units. Give header_rows=2 if"),
        ("n;v;w\nname;°C;1/s\n;avg;max\nx;2,5;1\n", {}, "Give header_rows=3 if"),
        ("a,b\nx,$1\ny,€2\n", {"types": {"b": "number"}}, "'€2' is not in the same unit"),
        ("a,b\nx,5%\ny,0.2\n", {"types": {"b": "number"}}, "'0.2' is not in the same unit"),
        ("a,b\nx,$1\ny,free\n", {"types": {"b": "number"}}, "'free' is not a number"),
        ("a,b\nx,free\ny,$1\nz,€2\n", {}, "line 3, column 'b': '$1' is a number with a unit"),
        ("a,a\n1,2\n", {}, "two columns are called 'a'"),
        ("a,b\n1,2\na,b\n", {}, "line 3 repeats the header"),
        ("a,b\n9999999999999999999,2\n", {"types": {"a": "number"}}, "has too many digits"),
        ("a,b\n1,2\nx,3\n", {"types": {"a": "number"}}, "line 3, column 'a': 'x' is not a number"),
        ("a,b\n01/02/2024,1\n", {"types": {"a": "date"}}, "Give date_format"),
        ("a,b\n1,2\n", {"types": {"c": "text"}}, "no column 'c' (the columns: a, b)"),
        ("a,b\n1,2\n", {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_what_cannot_be_read_says_why(load, content, options, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        load(content, **options)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ('id,a,b\n1,1.250,"8,10"\n', 1.25, 1250),
        ('id,a,b\n1,"1,250",8.1\n', 1250, 1.25),
        ("id;a;b\n1;1.250;8.1\n", 1.25, 1250),
        ("id\ta\tb\n1\t1,250\t8,1\n", 1250, 1.25),
    ],
)
def test_no_column_decides_the_decimal_mark_of_another(load, content, point, comma):
    with pytest.raises(ConfigurationError, match=f"column 'a': .* could be {point} or {comma}"):
        load(content)
    assert [load(content, decimal=mark)["a"][0] for mark in ".,"] == [point, comma]


def test_a_column_shows_its_own_decimal_mark(load):
    table = load("a;b\n1.250;1.250\n8.1;8,1\n")
    assert table.to_dict("list") == {"a": [1.25, 8.1], "b": [1250, 8.1]}


@pytest.mark.parametrize(
    "content",
    [
        "1,Ann\n2,Bo\n",
        "Ann,8.5\nBo,\n",
        "Ann;2013-01-02\nBo;2013-01-03\n",
        "Ann,Oslo\nBo,Oslo\n",
        "Ann,TRUE\nBo,FALSE\n",
        "7\n8\n",
    ],
)
def test_a_file_without_a_header_loses_no_row(load, content):
    with pytest.raises(ConfigurationError, match=r"line 1 could be the header or data.*rows=0"):
        load(content)
    assert len(load(content, header_rows=0)) == 2
    assert len(load(content, header_rows=1)) == 1


def test_without_a_header_the_columns_are_numbered_and_no_row_is_a_title(load):
    table = load("x,,\ny,007,2\n", header_rows=0, types={"column_2": "number"})
    assert list(table.columns) == ["column_1", "column_2", "column_3"]
    assert table.iloc[1].tolist() == ["y", 7, 2]
    with pytest.raises(ConfigurationError, match="line 1 has 2 cells, and line 2 has 3"):
        load("1,2\n3,4,5\n", header_rows=0)


def test_years_may_name_columns(load):
    assert list(load("land,2019,2020\nNO,1,2\n", header_rows=1).columns) == ["land", "2019", "2020"]
    assert list(load("2019 sales,Q1,3rd\n1,1,2\n").columns) == ["2019 sales", "Q1", "3rd"]


def test_a_footer_can_be_left_out_or_kept(load):
    assert load(CLEAN + "Total,,,1250\nSource: FAA\n", skip_footer=2).equals(EXPECTED)
    assert len(load(CLEAN + "Total,,,1250\n", skip_footer=0)) == 3


def test_a_row_of_units_can_be_left_out_or_kept(load):
    content = "Airports\n\n" + CLEAN.replace("\n", "\n,,deg,count\n", 1)
    assert load(content, header_rows=2).equals(EXPECTED)
    assert load(content, header_rows=1)["lat"].tolist() == ["deg", "35.5", "-40.25"]


@pytest.mark.parametrize(
    "content", ["a,b\nx,1\n2,2\n3,3\n", "a\nK1A\n007\n", "a\nx\n1\nx\n", "a\nNA\n1\n"]
)
def test_a_first_row_of_data_is_not_taken_for_units(load, content):
    assert len(load(content)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "cells",
    [
        ("$1234.5", "-$40"),
        (" $1,234.50 ", " $(40.00)"),
        ("R$ 1.234,50", "(R$ 40,00)"),
        ("1 234,50\u00a0€", "-40 €"),
        ("USD 1234.5", "USD -40"),
        ("1234.5%", "-40%"),
        ("1234.5 °C", "-40 °C"),
    ],
)
def test_numbers_with_a_symbol_are_read_as_the_user_says(load, cells):
    content = "n;price\n1;{}\n2;{}\n3;\n".format(*cells)
    with pytest.raises(ConfigurationError, match=r"line 2, column 'price': .* Give types="):
        load(content)
    assert load(content, types={"price": "number"})["price"].dropna().tolist() == [1234.5, -40]
    assert load(content, types={"price": "text"})["price"].dropna().tolist() == list(cells)


def test_numbers_with_a_word_are_warned_of_and_codes_are_not(load, caplog):
    content = "mass,seat,flight,street,paid\n1.5 kg,1A,UA 1,1 Elm,$ -\n2kg,2A,UA 2,2 Oak,$3\n"
    assert load(content, types={"paid": "text"})["mass"].tolist() == ["1.5 kg", "2kg"]
    [warning] = caplog.messages
    assert "line 2, column 'mass': '1.5 kg' is a number with a unit" in warning
    table = load(content, types={"mass": "number", "paid": "number"})
    assert (table["mass"].tolist(), table["paid"].tolist()) == ([1.5, 2], [pd.NA, 3])


def test_documents_are_written_as_json_and_ids_as_text(tmp_path, executed):
    oid, uuid = bson.ObjectId(), UUID(int=7)
    nested = {"é": [oid, None, True, np.nan], "at": datetime(2013, 1, 2), "n": np.int64(2**53 + 1)}
    plain = {"é": [str(oid), None, True, None], "at": "2013-01-02T00:00:00", "n": 2**53 + 1}
    as_json = [
        (nested, plain),
        (("a", {"b"}), ["a", ["b"]]),
        (np.array([1.5, 2]), [1.5, 2]),
        ([], []),
        (bson.DBRef("users", oid), {"$ref": "users", "$id": str(oid)}),
        (bson.Timestamp(1, 2), {"$timestamp": {"t": 1, "i": 2}}),
    ]
    as_text = [
        (oid, str(oid)),
        (uuid, str(uuid)),
        (bson.Binary.from_uuid(uuid), str(uuid)),
        (b"\x00\xff", "AP8="),
        (bson.Decimal128("-1.10"), "-1.10"),
        (None, ""),
    ]
    table = pd.DataFrame({"json": [v for v, _ in as_json], "text": [v for v, _ in as_text]})
    executed(PandasCSVWriter("write", tmp_path / "t.csv"), dataset=table)
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [json.loads(row["json"]) for row in rows] == [expected for _, expected in as_json]
    assert [row["text"] for row in rows] == [expected for _, expected in as_text]


def test_a_stray_cell_among_numbers_is_warned_of(load, caplog):
    assert load("a,b\n1,x\nabout 2,y\n3,z\n")["a"].tolist() == ["1", "about 2", "3"]
    [warning] = caplog.messages
    assert "line 3, column 'a': 'about 2' makes the whole column text" in warning


def test_a_missing_or_oversized_file_is_refused(load, executed, tmp_path, monkeypatch):
    with pytest.raises(ConfigurationError, match=r"absent\.csv: No such file"):
        executed(PandasCSVLoader("load", tmp_path / "absent.csv"))
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(csv_rows.MAX_BYTES + 1)
    with pytest.raises(ConfigurationError, match="over 1,024 MB"):
        executed(PandasCSVLoader("load", tmp_path / "huge.csv"))
    monkeypatch.setattr(csv_rows, "MAX_BYTES", 1000)
    with pytest.raises(ConfigurationError, match="the limit"):
        load(gzip.compress(b"a,b\n" + b"1,2\n" * 1000), "small.csv.gz")


def test_written_text_is_never_a_formula(tmp_path, executed):
    texts = ["=1+1", "+A1", "-A1", "@SUM(1)", "\t=1", " =1", "a\r=1", "plain", "-5"]
    table = pd.DataFrame({"=name": texts, "kind": pd.Categorical(texts), "n": -1.5})
    executed(PandasCSVWriter("write", tmp_path / "out" / "t.csv"), dataset=table)
    with (tmp_path / "out" / "t.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    safe = [f"'{text}" for text in texts[:6]] + texts[6:]
    assert header == ["'=name", "kind", "n"]
    assert rows == [[text, text, "-1.5"] for text in safe]


def test_what_is_written_is_read_back(tmp_path, executed):
    executed(PandasCSVWriter("write", tmp_path / "t.csv.gz"), dataset=EXPECTED.set_index("faa"))
    assert executed(PandasCSVLoader("load", tmp_path / "t.csv.gz")).dataset.equals(EXPECTED)


def test_labels_of_rows_are_written_or_refused_but_never_lost(tmp_path, executed):
    def written(table):
        executed(PandasCSVWriter("write", tmp_path / "t.csv"), dataset=table)
        return (tmp_path / "t.csv").read_text().split()

    table = pd.DataFrame({"n": [1, 3]})
    assert written(table.iloc[[1]]) == ["n", "3"]
    assert written(table.agg(["min", "max"])) == ["index,n", "min,1", "max,3"]
    with pytest.raises(ConfigurationError, match="index and a column are both called 'n'"):
        written(table.set_index("n", drop=False))
    with pytest.raises(ConfigurationError, match="names in several levels"):
        written(table.groupby([0, 0]).agg(["min", "max"]))


def test_a_failed_write_leaves_the_old_file(tmp_path, executed):
    (path := tmp_path / "t.csv").write_text("old")
    with pytest.raises(ConfigurationError, match="cannot write"):
        executed(PandasCSVWriter("w", path, encoding="ascii"), dataset=pd.DataFrame({"a": ["é"]}))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
