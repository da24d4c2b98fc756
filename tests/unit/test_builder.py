import logging
import subprocess
import sys

import pytest
from monty.serialization import dumpfn

from prefect_builders import Builder, ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.stores import MemoryStore
from tests.support.shop import Double, Multiply, column, docs


@pytest.fixture
def pair():
    source = MemoryStore(key="k")
    source.update(docs())
    return source, MemoryStore(key="k")


def test_batches_follow_chunk_size_and_drop_none(pair):
    class Odd(Double):
        def process_item(self, item):
            return super().process_item(item) if item["k"] % 2 else None

    steps = []
    report = Odd(*pair, chunk_size=4, hook=lambda step, value: steps.append((step, value))).run()
    assert [len(value) for step, value in steps if step == "write"] == [2, 1]
    assert [step for step, _ in steps].count("finalize") == 1
    assert (report.built, column(pair[1], "a")) == (3, {1: 4, 3: 8, 5: 12})


def test_an_error_is_raised_as_it_is_with_its_item(pair):
    pair[0].update({"k": 3})
    with pytest.raises(KeyError, match="while processing the item with k 3"):
        Double(*pair).run()


def test_query_and_limit(pair):
    builder = Double(*pair, query={"g": 0})
    assert builder.run(query={"k": {"$gt": 0}}, limit=1).built == 1
    assert (column(pair[1], "a"), builder.query) == ({2: 6}, {"g": 0})


class Bare(Builder):
    def get_items(self):
        return self.sources[0].query()

    def update_targets(self, items):
        self.targets[0].update(items)


class Misspelt(Bare):
    def process_items(self, item):
        return {}


class Forgetful(Bare):
    def get_items(self):
        self.sources[0].query()


class NoSuper(Bare):
    def __init__(self, source, target):
        self.source = source


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Misspelt, "Rename it to process_item"),
        (Forgetful, "get_items returned None"),
        (NoSuper, "must call super"),
        (lambda source, target: Bare(source, "target"), "str for a store"),
        (lambda *stores: Bare(*stores, chunk_size=0), "chunk_size must be"),
        (lambda *stores: Bare(*stores, timeout=-1), "timeout must be"),
    ],
)
def test_mistakes_are_refused_before_any_write(pair, make, message):
    with pytest.raises(ConfigurationError, match=message):
        make(*pair).run()
    assert pair[1].count() == 0


def test_logging_leaves_the_root_logger_alone(pair, capsys):
    root = logging.getLogger()
    before = root.level, list(root.handlers)
    builder = Double(*pair, hook=lambda step, _: builder.logger.info("at %s", step))
    builder.run(logging.INFO)
    assert "at finalize" in capsys.readouterr().err
    assert (root.level, root.handlers) == before


@pytest.mark.parametrize("name", ["spec.json", "spec.yaml", "spec.json.gz"])
def test_a_builder_round_trips_through_a_spec(sqlite, tmp_path, name):
    builder = Multiply(sqlite("a", key="k"), sqlite("b", key="k"), 5, query={"g": 1})
    dumpfn([builder.as_dict()], tmp_path / name)
    (loaded,) = load(str(tmp_path / name))
    assert (loaded.source, loaded.multiplier, loaded.query) == (builder.source, 5, {"g": 1})


def test_importing_the_package_and_its_worker_does_not_import_prefect():
    modules = "prefect_builders, prefect_builders.mapreduce, prefect_builders.workers.__main__"
    code = f"import sys, {modules}; print({{'prefect', 'maggma', 'pandas'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
