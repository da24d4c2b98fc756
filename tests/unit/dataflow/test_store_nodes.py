import pandas as pd
import pytest
from pydantic import SecretStr

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.dataflow import (
    BuilderNode,
    DataFlow,
    FunctionNode,
    MongoCSVReader,
    MongoCSVWriter,
    PandasCSVLoader,
    PandasCSVWriter,
    StoreReader,
    StoreWriter,
)
from prefect_builders.stores import JSONStore, MemoryStore, SQLiteStore

TABLE = pd.DataFrame(
    {
        "k": [1, 2, 3],
        "n": pd.array([2**53 + 1, None, 7], "Int64"),
        "x": [0.5, None, 1.5],
        "state": ["NA", "NY", None],
        "day": pd.to_datetime(["2013-01-01", None, "2013-01-03"]).as_unit("us"),
    }
)


@pytest.fixture(params=["memory", "json", "sqlite"])
def store(request, tmp_path):
    makers = {
        "memory": lambda: MemoryStore(key="k"),
        "json": lambda: JSONStore(tmp_path / "t.json", read_only=False, key="k"),
        "sqlite": lambda: SQLiteStore(tmp_path / "t.db", "t", key="k"),
    }
    with makers[request.param]() as store:
        yield store


def stamps(store):
    return {doc["k"]: doc["last_updated"] for doc in store.query()}


def test_a_table_comes_back_as_it_went_in(store, executed):
    executed(StoreWriter("w", store), dataset=TABLE)
    assert store.query_one({"k": 2}, ["x", "day"]).items() >= {"x": None, "day": None}.items()
    back = executed(StoreReader("r", store)).dataset
    pd.testing.assert_frame_equal(back.drop(columns="last_updated"), TABLE, check_dtype=False)
    assert back["n"][0] == 2**53 + 1
    assert executed(StoreReader("r", store, {"k": 3}, ["n"])).dataset.to_dict("list") == {"n": [7]}


def test_only_changed_rows_are_written_again(store, executed):
    executed(StoreWriter("w", store), dataset=TABLE)
    store.update([doc | {"last_updated": pd.Timestamp("2000")} for doc in store.query()])
    changed = TABLE.assign(x=[0.5, None, 9.0]).iloc[1:]
    executed(StoreWriter("w", store), dataset=changed)
    assert {k: stamp.year == 2000 for k, stamp in stamps(store).items()} == {
        1: True,
        2: True,
        3: False,
    }
    executed(StoreWriter("w", store, delete_missing=True), dataset=changed)
    assert sorted(stamps(store)) == [2, 3]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="k"), "no column 'k'"),
        (TABLE.assign(k=[1, 2, 1]), "several rows have k 1"),
        (TABLE.assign(k=[1, None, 3]), "1 rows have no 'k'"),
        (TABLE.iloc[:0], "would be deleted"),
    ],
)
def test_a_table_that_would_lose_data_is_refused(executed, table, message):
    (store := MemoryStore(key="k")).update({"k": 9})
    with pytest.raises(ConfigurationError, match=message):
        executed(StoreWriter("w", store, delete_missing=True), dataset=table)
    assert store.distinct("k") == [9]


def test_a_mistyped_store_is_not_an_empty_table(tmp_path, executed):
    with pytest.raises(ConfigurationError, match="does not exist"):
        executed(StoreReader("r", SQLiteStore(tmp_path / "t.db", "absent")))


def test_a_builder_runs_between_the_writer_and_the_reader_of_its_stores():
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    builder = MapBuilder.from_function(lambda doc: {"twice": 2 * doc["k"]}, source, target)
    read, dataflow = StoreReader("read", target), DataFlow("test")
    dataflow.add_nodes([read, BuilderNode("build", builder)])
    dataflow.add_edge(
        FunctionNode("make", lambda: TABLE) @ "result" > StoreWriter("write", source) @ "dataset"
    )
    report = dataflow.execute()
    assert (list(report.steps), report.built) == (["make", "write", "build", "read"], 3)
    assert read.dataset["twice"].tolist() == [2, 4, 6]
    assert not any(name.startswith("_") for name in read.dataset)
    assert dataflow.execute().built == 0


def test_failure_records_are_not_rows(executed):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update([{"k": k, "last_updated": 1} for k in (0, 1)])
    MapBuilder.from_function(lambda doc: {"n": 1 / doc["k"]}, source, target).run()
    assert executed(StoreReader("r", target, columns=["k"])).dataset["k"].tolist() == [1]


@pytest.mark.parametrize("options", [{}, {"columns": ["n"]}, {"query": {"n": {"$gt": 0}}}])
def test_marked_orphans_are_not_rows(store, executed, options):
    (source := MemoryStore(key="k")).update([{"k": k, "last_updated": 1} for k in (1, 2, 3)])
    builder = MapBuilder.from_function(
        lambda doc: {"n": doc["k"]}, source, store, delete_orphans=False
    )
    builder.run()
    source.remove_docs({"k": 2})
    builder.run()
    assert store.count() == 3
    assert executed(StoreReader("r", store, **options)).dataset["n"].tolist() == [1, 3]


def test_a_changed_row_that_is_written_back_counts_as_changed():
    (store := MemoryStore(key="k")).update(
        [{"k": k, "n": 0, "last_updated": pd.Timestamp("2000")} for k in (0, 1)]
    )
    read, write = StoreReader("read", store), StoreWriter("write", store)
    change = FunctionNode("change", lambda dataset: dataset.assign(n=dataset["k"]))
    dataflow = DataFlow("test")
    dataflow.add_edges(
        [read @ "dataset" > change @ "dataset", change @ "result" > write @ "dataset"]
    )
    dataflow.execute()
    assert store.distinct("n") == [0, 1]
    assert {k: stamp.year == 2000 for k, stamp in stamps(store).items()} == {0: True, 1: False}


def test_a_changed_row_with_its_old_time_is_rebuilt_however_often_it_is_written(executed):
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    builder = MapBuilder.from_function(lambda doc: {"n": doc["n"]}, source, target)
    for values in ([1], [2, 2]):
        for n in values:
            table = pd.DataFrame({"k": [1], "n": [n], "last_updated": [pd.Timestamp("2000")]})
            executed(StoreWriter("w", source), dataset=table)
        builder.run()
    assert target.distinct("n") == [2]


def test_a_mistyped_column_is_warned_of(executed, caplog):
    (store := MemoryStore(key="k")).update({"k": 1, "n": None})
    executed(StoreReader("r", store, columns=["n", "m"]))
    [warning] = caplog.messages
    assert "no document has the field 'm'" in warning


@pytest.mark.parametrize(
    ("connection", "tls", "options"),
    [
        ("db.invalid", None, {"tls": True}),
        ("mongodb://localhost,db.invalid/", None, {"tls": True}),
        ("mongodb://db.invalid/?tls=false", None, {}),
        ("db.invalid", False, {"tls": False}),
        ("127.0.0.1:27018", None, {}),
        ("/tmp/mongodb.sock", None, {}),
        ({"host": "db.invalid", "uri": None}, None, {"tls": True}),  # as a block gives it
        ({"host": "localhost"}, True, {"tls": True}),
        ({"host": "db.invalid", "mongoclient_kwargs": {"tls": False}}, None, {}),
    ],
)
def test_another_machine_is_reached_over_tls_by_default(connection, tls, options):
    for node in (MongoCSVReader, MongoCSVWriter):  # making one connects to nothing
        assert node("n", connection, "db", "coll", tls=tls).store.mongoclient_kwargs == options


def test_a_connections_password_is_never_shown():
    uri = "mongodb://ann:csv-pass-1@localhost/"
    shown = [repr(MongoCSVWriter("w", given, "db", "coll")) for given in (uri, SecretStr(uri))]
    with pytest.raises(ConfigurationError, match="starts with mongodb://") as refused:
        MongoCSVReader("r", "ann:csv-pass-2@localhost", "db", "coll")
    assert "csv-pass" not in f"{shown} {refused.value}"


def test_a_file_is_read_after_it_is_written_unless_it_is_written_back(tmp_path):
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    old.write_text("k,a\n1,2\n")
    new.write_text("k,a\n1,0\n")
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    source.update({"k": 1})
    builder = MapBuilder.from_function(
        lambda doc: {"text": new.read_text()}, source, target, track=[new]
    )
    reload, load = PandasCSVLoader("reload", new), PandasCSVLoader("load", old)
    dataflow = DataFlow("files")
    dataflow.add_nodes([reload, BuilderNode("build", builder)])
    for name, path in [("save", new), ("back", old)]:
        dataflow.add_edge(load @ "dataset" > PandasCSVWriter(name, path) @ "dataset")
    dataflow.execute()
    assert (reload.dataset["a"].tolist(), target.query_one()["text"].split()[1]) == ([2], "1,2")
