"""The job of `into_postgres.py` in CocoIndex, in its quickest shape: 1,000 rows to a component."""

import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import asyncpg
import cocoindex as coco
from cocoindex.connectors import postgres

DATABASE = coco.ContextKey[asyncpg.Pool]("database")


@dataclass
class Result:
    k: int
    a: int
    text: str


@coco.lifespan
async def lifespan(builder):
    builder.settings.db_path = Path(os.environ["BENCH_STATE"])
    async with asyncpg.create_pool(os.environ["BENCH_POSTGRES"], min_size=1) as pool:
        builder.provide(DATABASE, pool)
        yield


@coco.fn(memo=True)
def transform(rows, table):
    for k, a, text in rows:
        table.declare_row(row=Result(k, 2 * a, text.upper()))


@coco.fn
async def main():
    schema = await postgres.TableSchema.from_class(Result, primary_key=["k"])
    table = await postgres.mount_table_target(DATABASE, "cocoindex", schema)
    records = await coco.use_context(DATABASE).fetch("SELECT k, a, text FROM source ORDER BY k")
    by_page = groupby(map(tuple, records), lambda row: row[0] // 1000)
    await coco.mount_each(transform, [(number, list(page)) for number, page in by_page], table)


coco.App(coco.AppConfig(name="bench"), main).update_blocking()
