"""A kill at the writes of a release to a sink, whose rows and state are swapped one by one."""

import os
from contextlib import suppress
from itertools import count

import pyarrow.parquet
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.errors import HeldBack, Superseded
from prefect_builders.stores import ParquetSink, PostgresSink
from prefect_builders.stores.parquet.generations import FolderGenerations
from prefect_builders.stores.postgres.generations import TableGenerations
from tests.support.kills import WRITES, killed_after
from tests.support.shop import docs
from tests.support.templates import Map

STEP = 1 if "EVERY_WRITE" in os.environ else 11
WITH_SINKS = WRITES | dict.fromkeys(
    [TableGenerations, FolderGenerations], ("create", "swap", "drop")
)


@pytest.fixture(params=["postgres", "parquet"])
def new_sink(request, sqlite, tmp_path):
    """Makes a sink with a given name, and a function that reads it as its users do."""

    def table(name):
        postgres = request.getfixturevalue("postgres")
        postgres.execute(f"CREATE TABLE {name} (k int PRIMARY KEY, a int, g int)")
        sink = PostgresSink(postgres.uri, name, key="k", state=sqlite(f"{name}_state"))
        return sink, lambda: postgres.execute(f"SELECT k, a FROM {name}").fetchall()

    def folder(name):
        def read():
            rows = pyarrow.parquet.read_table(tmp_path / name).to_pylist()
            return [(row["k"], row["a"]) for row in rows]

        return ParquetSink(tmp_path / name, key="k", state=sqlite(f"{name}_state")), read

    return table if request.param == "postgres" else folder


class Shop:
    """A sink in which the factor 1 is live, and the factor 2 is staged."""

    def __init__(self, source, sink, read):
        self.source, self.sink, self.read = source, sink, read
        source.update(docs())
        assert self.version(1).run().ok
        assert self.version(2).run(stage=True).ok

    def version(self, factor):
        return Map(self.source, self.sink, factor)

    def factor(self):
        """What a reader sees, which must be one whole version."""
        rows = self.read()
        assert sorted(k for k, _ in rows) == list(range(6))
        [factor] = {a / (k + 1) for k, a in rows}
        return factor

    def check_serves(self, factor):
        assert self.factor() == factor
        self.source.update({"k": 6, "a": 7, "g": 0})
        self.source.delete([0])
        report = self.version(factor).run()
        assert (report.ok, report.built) == (True, 1), report.summary()
        assert sorted(self.read()) == [(k, (k + 1) * factor) for k in range(1, 7)]


def kills(sqlite, new_sink, step, first):
    """Yield a shop for each write at which `publish`, or the `rollback` after it, was killed."""
    for writes in count(1 + first % STEP, STEP):
        shop = Shop(sqlite(f"source{writes}", key="k"), *new_sink(f"items{writes}"))
        if step == "rollback":
            assert shop.version(2).publish().ok
        with killed_after(writes, shop.factor, WITH_SINKS) as kill:
            getattr(shop.version(2), step)()
        if not kill.happened:
            assert writes > 8
            return
        yield shop


def test_a_killed_publish_can_be_finished(sqlite, new_sink):
    for shop in kills(sqlite, new_sink, "publish", first=8):
        with suppress(HeldBack, Superseded):  # The old schedule goes on, and must undo nothing.
            shop.version(1).run()
        shop.factor()
        with suppress(ConfigurationError):  # It may have had only the tidying left.
            assert shop.version(2).publish().ok
        assert shop.factor() == 2
        assert shop.version(2).run().built == 0
        shop.version(2).rollback()
        shop.check_serves(1)


def test_a_killed_publish_can_be_undone(sqlite, new_sink):
    for shop in kills(sqlite, new_sink, "publish", first=3):
        shop.version(2).rollback()
        shop.check_serves(1)


def test_a_killed_rollback_can_be_finished(sqlite, new_sink):
    for shop in kills(sqlite, new_sink, "rollback", first=5):
        shop.version(2).rollback()
        shop.check_serves(1)
