"""The job of `into_postgres.py` in CocoIndex."""

import os
from pathlib import Path

import asyncpg
import cocoindex as coco
from cocoindex.connectors import postgres
from cocoindex_job import QUERY, build, update

DATABASE = coco.ContextKey[asyncpg.Pool]("database")


@coco.lifespan
async def lifespan(builder):
    builder.settings.db_path = Path(os.environ["BENCH_STATE"])
    async with asyncpg.create_pool(os.environ["BENCH_POSTGRES"], min_size=1) as pool:
        builder.provide(DATABASE, pool)
        yield


@coco.fn
async def main():
    records = await coco.use_context(DATABASE).fetch(QUERY)
    await build(postgres, DATABASE, "cocoindex", map(tuple, records))


update(main)
