"""The job of `in_sqlite.py` in CocoIndex, in its quickest shape: 1,000 rows to a component."""

import os
import sqlite3
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import cocoindex as coco
from cocoindex.connectors import sqlite

FOLDER = Path(os.environ["BENCH_FOLDER"])
DATABASE = coco.ContextKey[sqlite.ManagedConnection]("database")


@dataclass
class Result:
    k: int
    a: int
    text: str


@coco.lifespan
def lifespan(builder):
    builder.settings.db_path = FOLDER / "cocoindex.state"
    with sqlite.managed_connection(FOLDER / "cocoindex.db", load_vec=False) as connection:
        builder.provide(DATABASE, connection)
        yield


@coco.fn(memo=True)
def transform(rows, table):
    for k, a, text in rows:
        table.declare_row(row=Result(k, 2 * a, text.upper()))


@coco.fn
async def main():
    schema = await sqlite.TableSchema.from_class(Result, primary_key=["k"])
    table = await sqlite.mount_table_target(DATABASE, "target", schema)
    rows = sqlite3.connect(FOLDER / "rows.db").execute("SELECT k, a, text FROM source ORDER BY k")
    pages = [(number, list(page)) for number, page in groupby(rows, lambda row: row[0] // 1000)]
    await coco.mount_each(transform, pages, table)


coco.App(coco.AppConfig(name="bench"), main).update_blocking()
