"""The files that a template's code reads are observed, and a change in one rebuilds."""

import csv
import functools
import glob
import importlib
import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.incremental.reads import file_events, file_versions
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore

RATE = Path("rate.json")


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RATE.write_text("2")
    source = MemoryStore("sales", key="k")
    source.update([{"k": k, "a": k + 1} for k in range(3)])
    return source, MemoryStore("converted", key="k")


def column(store):
    return [doc.get("a") for doc in store.query(sort={"k": 1})]


def rate():
    return json.loads(RATE.read_text())


def scaled_by(factor, *stores, **options):
    return MapBuilder.from_function(lambda doc: {"a": doc["a"] * factor()}, *stores, **options)


def by_open():
    with open("rate.json") as file:  # noqa: PTH123
        return int(next(csv.reader(file))[0])


def by_pandas():
    import pandas as pd

    return int(pd.read_csv("rate.json", header=None).iloc[0, 0])


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        return int(pool.submit(RATE.read_text).result())


class InConnect(MapBuilder):
    def connect(self):
        self.model = rate()

    def unary_function(self, item):
        return {"a": item["a"] * self.model}


class Lazily(MapBuilder):
    model = None

    def unary_function(self, item):
        self.model = self.model or rate()
        return {"a": item["a"] * self.model}


class Async(MapBuilder):
    async def unary_function(self, item):
        return {"a": item["a"] * rate()}


def cached_before_the_run(*stores):
    cached = functools.cache(rate)
    cached()
    return scaled_by(cached, *stores)


def by_mapper(*stores):
    mappers = [lambda doc: [(doc["k"], doc["a"] * rate())]]
    return MapReduceBuilder(*stores, mappers, lambda key, values: {"a": sum(values)})


def by_reducer(*stores):
    mappers = [lambda doc: [(doc["k"], doc["a"])]]
    return MapReduceBuilder(*stores, mappers, lambda key, values: {"a": sum(values) * rate()})


WAYS = {
    **{f.__name__: functools.partial(scaled_by, f) for f in (rate, by_open, by_pandas, in_a_pool)},
    **{each.__name__: each for each in (InConnect, Lazily, Async, cached_before_the_run)},
    "mapper": by_mapper,
    "reducer": by_reducer,
    "cache": functools.partial(scaled_by, rate, cache_on=["a"]),
    "version": functools.partial(scaled_by, rate, version=1),
    "worker": functools.partial(scaled_by, rate, timeout=60),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_in_a_file_that_the_code_reads_rebuilds(way, stores):
    builder = WAYS[way](*stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    for factor in (7, 2):
        RATE.write_text(str(factor))
        plan = builder.plan()
        assert plan.to_build == 3
        assert "its code reads rate.json" in " ".join(plan.notes)
        assert [builder.run(keep_results=True).built, builder.run().built] == [3, 0]
        assert column(stores[1]) == [factor, 2 * factor, 3 * factor]


def test_every_kind_of_target_keeps_the_record_through_a_rename(stores, any_store):
    target = any_store("converted", key="k")
    scaled_by(rate, stores[0], target, name="Old").run()
    assert scaled_by(rate, stores[0], target, name="New").run().built == 0
    RATE.write_text("3")
    assert scaled_by(rate, stores[0], target, name="New").run().built == 3


def test_the_same_content_is_no_change_and_is_not_read_again(stores, monkeypatch):
    monkeypatch.setattr(file_versions, "SETTLE_SECONDS", -1)
    builder = scaled_by(rate, *stores)
    builder.run()
    with monkeypatch.context() as patch:
        patch.setattr(file_versions, "_digest", None)
        assert builder.run().built == 0
    RATE.write_text("30")
    RATE.write_text("2")
    assert builder.run().built == 0


def test_a_target_from_before_files_were_recorded_is_not_rebuilt(stores):
    InConnect(*stores, untracked=[RATE]).run()
    assert stores[1].sibling("_files", "entry").count() == 0
    assert [InConnect(*stores).run().built, InConnect(*stores).run().built] == [0, 0]
    RATE.write_text("3")
    assert InConnect(*stores).run().built == 3


@pytest.mark.parametrize("killed", [False, True])
def test_a_change_during_a_run_rebuilds_even_if_it_is_undone(stores, killed, caplog):
    disturbing = [True]

    def convert(doc):
        if disturbing and doc["k"] == 1:
            RATE.write_text("9")
        if disturbing and killed and doc["k"] == 2:
            raise KeyboardInterrupt
        return {"a": doc["a"] * rate()}

    builder = MapBuilder.from_function(convert, *stores, untracked=["disturbing"])
    if killed:
        with pytest.raises(KeyboardInterrupt):
            builder.run(chunks=3)
    else:
        builder.run()
        assert "rate.json changed while convert was reading it" in caplog.text
    disturbing.clear()
    RATE.write_text("2")
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert column(stores[1]) == [2, 4, 6]


def test_an_unfinished_rebuild_leaves_nothing_for_keep_results_to_keep(stores):
    builder = scaled_by(rate, *stores)
    builder.run()
    RATE.write_text("3")
    builder.run(limit=1)
    assert builder.run(keep_results=True).built == 2
    assert column(stores[1]) == [3, 6, 9]


def trying():
    try:
        return rate()
    except FileNotFoundError:
        return 1


def asking():
    return rate() if RATE.exists() else 1


def listing():
    return sum(int(Path(name).read_text()) for name in glob.glob("*.json")) or 1  # noqa: PTH207


@pytest.mark.parametrize("factor", [trying, asking, listing])
def test_a_file_that_comes_or_goes_rebuilds(stores, factor):
    RATE.unlink()
    builder = scaled_by(factor, *stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    RATE.write_text("2")
    builder.run()
    assert column(stores[1]) == [2, 4, 6]
    RATE.unlink()
    builder.run()
    assert column(stores[1]) == [1, 2, 3]


def test_a_default_that_the_code_writes_and_then_reads_is_followed(stores):
    def with_default():
        if not RATE.exists():
            RATE.write_text("1")
        return rate()

    RATE.unlink()
    builder = scaled_by(with_default, *stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    RATE.write_text("2")
    assert builder.run().built == 3


def test_what_the_code_writes_for_itself_is_no_input(stores):
    def convert(doc):
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copy(RATE, folder)
            Path("scratch").write_text(Path(copy).read_text() * doc["a"])
        with Path("log").open("a") as log:
            log.write("called\n")
        return {"a": Path("scratch").read_text()}

    builder = MapBuilder.from_function(convert, *stores)
    assert [builder.run().built, builder.run().built] == [3, 0]
    assert stores[1].sibling("_files", "entry").distinct("path") == [b"rate.json"]


def test_a_cache_that_another_builder_filled_is_followed(stores):
    kept = {}

    def shared():
        return kept.get("rate") or kept.setdefault("rate", rate())

    first = scaled_by(shared, stores[0], MemoryStore(key="k"), name="First")
    second = scaled_by(shared, *stores, name="Second")
    first.run()
    second.run()
    RATE.write_text("3")
    assert [second.run().built, second.run().built] == [3, 0]
    assert column(stores[1]) == [3, 6, 9]


def test_so_is_a_cached_function_that_another_builder_called_first(stores):
    shared = functools.cache(rate)
    second = scaled_by(shared, *stores, name="Second")
    second.run(query={"k": -1})
    scaled_by(shared, stores[0], MemoryStore(key="k"), name="First").run()
    second.run()
    RATE.write_text("3")
    assert [second.run().built, second.run().built] == [3, 0]
    assert column(stores[1]) == [3, 6, 9]


def test_a_value_that_cannot_be_emptied_is_refused(stores):
    kept = {"unit": "EUR"}
    builder = scaled_by(lambda: kept.setdefault("rate", rate()), *stores)
    builder.run()
    RATE.write_text("3")
    with pytest.raises(ConfigurationError, match=r"rate\.json has changed.*'kept'"):
        builder.run()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed library with a client that finds its own token, and a model loader."""
    site = tmp_path / "site-packages"
    (site / "vendor-1.0.dist-info").mkdir(parents=True)
    (site / "vendor-1.0.dist-info/METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (site / "vendor-1.0.dist-info/RECORD").write_text("vendor.py,,\n")
    (site / "vendor.py").write_text(
        "from pathlib import Path\n"
        "import functools\n"
        "@functools.cache\n"
        "def load_once(path): return int(Path(path).read_text())\n"
        "def rate(path): return load_once(path)\n"
        "def load(folder):\n"
        "    token = Path('token')\n"
        "    token.read_text()\n"
        "    return int(Path(folder, 'weights').read_text())\n"
    )
    monkeypatch.syspath_prepend(site)
    yield importlib.import_module("vendor")
    del sys.modules["vendor"]


def test_a_library_reads_for_the_code_only_what_the_code_names(stores, library):
    Path("model").mkdir()
    Path("model/weights").write_text("2")
    Path("token").write_text("monday")
    builder = scaled_by(lambda: library.load("model"), *stores)
    builder.run()
    Path("token").write_text("tuesday")
    assert builder.run().built == 0
    Path("model/weights").write_text("3")
    assert builder.run().built == 3


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_next_process_mends_what_a_librarys_cache_left_stale(
    stores, library, is_cached, monkeypatch
):
    builder = scaled_by((lambda: library.rate("rate.json")) if is_cached else rate, *stores)
    builder.run()
    RATE.write_text("3")
    assert [builder.run().built, builder.run().built] == [3, 0]
    monkeypatch.setattr(file_versions, "NOT_READ_AGAIN", "as in another process")
    assert builder.plan().to_build == 3 * is_cached


def test_items_may_name_their_own_files_up_to_a_limit(stores, monkeypatch):
    (folder := Path("texts")).mkdir()
    for k in range(3):
        (folder / str(k)).write_text("old")

    def make(target, **options):
        def read(doc):
            return {"a": Path("texts", str(doc["k"])).read_text()}

        return MapBuilder.from_function(read, stores[0], target, **options)

    make(stores[1]).run()
    (folder / "1").write_text("new")
    make(stores[1]).run()
    assert column(stores[1]) == ["old", "new", "old"]
    monkeypatch.setattr(file_events, "MOST_FILES", 2)
    with pytest.raises(ConfigurationError, match=r"over 2 files.*track=\[Path\('texts'\)\]"):
        make(MemoryStore(key="k")).run()
    for declared in ("track", "untracked"):
        assert make(MemoryStore(key="k"), **{declared: [folder]}).run().built == 3


def test_a_recorded_file_can_be_untracked_later(stores):
    scaled_by(rate, *stores).run()
    RATE.write_text("3")
    assert scaled_by(rate, *stores, untracked=[RATE]).run().built == 0
