"""`ParquetSink`, as DuckDB and pandas read it."""

import io
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import pandas
import pytest
from bson import ObjectId

from prefect_builders import CopyBuilder, MapBuilder, limits
from prefect_builders.engine.inspection.audit import verify
from prefect_builders.engine.local import run_locally
from prefect_builders.engine.options import Options
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import MemoryStore, ParquetSink, as_store
from prefect_builders.stores.adapters import intents
from prefect_builders.testing import SinkContract
from tests.support.command import command
from tests.support.erasing import check_erasure


def rows(folder):
    with duckdb.connect() as database:
        query = database.read_parquet(f"{folder}/*.parquet").order("id")
        return query.to_arrow_table().to_pylist()


def versions(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def sink(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PARQUET_PART_ROWS", 10)
    return ParquetSink(tmp_path / "rows", state=MemoryStore())


@pytest.fixture
def builder(sink):
    source = MemoryStore(key="id")
    source.update({"id": n, "n": n, "later": None} for n in range(35))
    builder = CopyBuilder(source, sink)
    assert builder.run().ok
    return builder


class TestContract(SinkContract):
    def read(self, sink):
        return rows(sink.folder)


def test_one_edit_rewrites_one_part(sink, builder):
    before = versions(sink.folder)
    builder.source.update({"id": 17, "n": -1})
    builder.run()
    after = versions(sink.folder)
    assert (len(after), sum(after[name] != before[name] for name in after)) == (4, 1)
    frame = pandas.read_parquet(sink.folder).set_index("id")
    assert (len(frame), frame.n[17]) == (35, -1)


def test_large_rows_make_smaller_parts(sink, monkeypatch):
    monkeypatch.setattr(limits, "PARQUET_PART_BYTES", 2_500)
    as_store(sink).update({"id": n, "text": "x" * 1_000} for n in range(6))
    assert len(versions(sink.folder)) == 3


def test_all_parts_widen_together_and_a_value_of_another_type_fails_alone(sink, builder):
    values = {
        "n": 0.5,
        "later": {"a": [1]},
        "at": datetime(2024, 1, 2, tzinfo=UTC),
        "price": Decimal("1.5"),
    }
    builder.source.update({"id": 34, "ref": ObjectId("0" * 24), **values})
    builder.run()
    builder.source.update([{"id": 1, "n": "text"}, {"id": 2, "later": {"b": "x"}}])
    builder.source.update(
        [{"id": 3, "empty": {}}, {"id": "4"}, {"id": 5, "price": Decimal("10.25")}]
    )
    assert {failure.key for failure in builder.run().failures} == {1, 3, "4"}
    held = rows(sink.folder)
    assert held[34] == values | {"id": 34, "ref": "0" * 24, "later": {"a": [1], "b": None}}
    assert (held[1]["n"], held[5]["price"]) == (1, Decimal("10.25"))
    assert pandas.read_parquet(sink.folder).shape == (35, 6)
    assert {each.key for each in verify(builder).differences} == {1, 3, "4"}


def test_a_field_that_no_row_has_any_more_is_dropped_at_any_depth(sink, builder):
    kept = {"id": 3, "n": 3, "box": {"a": 1, "null": None}, "list": [{"a": 1}]}
    wider = {"old": "x", "box": kept["box"] | {"old": 2}, "list": [{"a": 1, "old": [3]}]}
    builder.source.update([kept | wider, {"id": 30, "n": 30, "old": "y"}])
    builder.run()
    builder.source.update(kept)
    builder.run()
    assert rows(sink.folder)[3] == kept | {"later": None, "old": None}
    builder.source.delete([30])
    builder.run()
    assert rows(sink.folder)[3] == kept | {"later": None}
    assert verify(builder).differing == 0
    before = versions(sink.folder)
    builder.run()
    assert versions(sink.folder) == before


@pytest.mark.parametrize("command", ["stage", "publish", "rollback"])
def test_a_release_does_not_overtake_a_write_that_has_stalled(sink, builder, monkeypatch, command):
    monkeypatch.setattr(intents, "WAIT_SECONDS", 0)
    new = CopyBuilder(builder.source, sink, version=2)
    steps = {"stage": lambda: builder.run(stage=True), "publish": new.publish}
    steps["rollback"] = new.rollback
    if command != "stage":
        new.run(stage=True)
    if command == "rollback":
        new.publish()
    live = new if command == "rollback" else builder
    with as_store(sink).mirror.intents.writing([1]):
        with pytest.raises(ConfigurationError, match="could land in the wrong release"):
            steps[command]()
        assert live.run().ok
    assert steps[command]().ok


@pytest.mark.parametrize("on_a_worker", [False, True])
def test_a_write_that_stalls_before_its_intent_does_not_land_in_a_release(
    sink, builder, monkeypatch, on_a_worker
):
    """The state is in memory, so this process makes a worker's writes too."""
    new = MapBuilder.from_function(lambda _: {"n": 0}, builder.source, sink, name=builder.name)
    new.run(stage=True)
    builder.source.update({"id": 1, "n": -1})
    writing = intents.Intents.writing

    def publish_first(*arguments):
        monkeypatch.setattr(intents.Intents, "writing", writing)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(new.publish).result().ok
        return writing(*arguments)

    monkeypatch.setattr(intents.Intents, "writing", publish_first)
    report = run_locally(builder, Options(workers=1)) if on_a_worker else builder.run()
    assert "a later run has built" in report.errors[0]
    assert {row["n"] for row in rows(sink.folder)} == {0}


def test_a_folder_with_no_rows_can_be_read_and_takes_other_types(sink, builder, tmp_path):
    builder.source.remove_docs({})
    assert builder.run().deleted == 35
    assert rows(sink.folder) == []
    builder.source.update({"id": "text", "n": "text"})
    assert builder.run().ok
    assert rows(sink.folder) == [{"id": "text", "n": "text"}]

    CopyBuilder(MemoryStore(key="id"), ParquetSink(tmp_path / "new", state=MemoryStore())).run()
    assert pandas.read_parquet(tmp_path / "new").empty


def test_a_deleted_part_is_found_and_written_again(sink, builder):
    right = rows(sink.folder)
    (sink.folder / "part-000002.parquet").unlink()
    assert verify(builder).differing == 10
    assert builder.run().ok
    assert rows(sink.folder) == right


def test_a_folder_with_other_files_is_refused_and_looking_creates_none(sink):
    builder = CopyBuilder(MemoryStore(key="id"), sink)
    builder.source.update({"id": 1})
    builder.plan()
    verify(builder)
    assert not sink.folder.exists()
    sink.folder.mkdir()
    (sink.folder / "theirs.csv").touch()
    with pytest.raises(ConfigurationError, match="a folder of its own"):
        builder.run()


def test_a_reader_finds_each_row_once_while_rows_are_edited(sink, builder):
    chance = random.Random(1)
    store = as_store(sink)

    def edit():
        for n in range(100):
            store.update({"id": key, "n": n} for key in chance.sample(range(35), 3))

    editor = threading.Thread(target=edit)
    editor.start()
    try:
        while editor.is_alive():
            parts = [io.BytesIO(path.read_bytes()) for path in sink.folder.glob("*.parquet")]
            assert sorted(pandas.concat(map(pandas.read_parquet, parts)).id) == list(range(35))
    finally:
        editor.join()


JOB = """
import os, signal
from pathlib import Path
from prefect_builders import CopyBuilder, limits
from prefect_builders.stores import MemoryStore, ParquetSink, SQLiteStore

limits.PARQUET_PART_ROWS = 2
source = MemoryStore(key="id")
source.update({"id": n} for n in range(6))
if os.environ.get("KILL"):
    source.update({"id": 9, "new": 1})
    replace = Path.replace
    Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
assert CopyBuilder(source, ParquetSink("rows", state=SQLiteStore("state.db", "s"))).run().ok
"""


def test_a_kill_in_the_middle_of_widening_is_mended(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    for kill, code in [("", 0), ("1", -signal.SIGKILL), ("", 0)]:
        done = command("job.py", cwd=tmp_path, env={"KILL": kill}, program=sys.executable)
        assert done.returncode == code, done.stderr
    assert rows(tmp_path / "rows") == [{"id": n} for n in range(6)]


def test_prune_and_retire_reach_every_generation(tmp_path, monkeypatch):
    def everything():
        return [pandas.read_parquet(file).to_dict() for file in tmp_path.rglob("*.parquet")]

    check_erasure("ParquetSink('people', key='id', state=state)", everything, tmp_path, monkeypatch)
