"""The job of `in_sqlite.py` in CocoIndex."""

import os
import sqlite3
from pathlib import Path

import cocoindex as coco
from cocoindex.connectors import sqlite
from cocoindex_job import QUERY, build, update

FOLDER = Path(os.environ["BENCH_FOLDER"])
DATABASE = coco.ContextKey[sqlite.ManagedConnection]("database")


@coco.lifespan
def lifespan(builder):
    builder.settings.db_path = FOLDER / "cocoindex.state"
    with sqlite.managed_connection(FOLDER / "cocoindex.db", load_vec=False) as connection:
        builder.provide(DATABASE, connection)
        yield


@coco.fn
async def main():
    rows = sqlite3.connect(FOLDER / "rows.db").execute(QUERY)
    await build(sqlite, DATABASE, "target", rows)


update(main)
