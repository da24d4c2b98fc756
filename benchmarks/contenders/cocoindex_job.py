"""The light map in CocoIndex, in its quickest shape: 1,000 rows to a component."""

from dataclasses import dataclass
from itertools import groupby

import cocoindex as coco

QUERY = "SELECT k, a, text FROM source ORDER BY k"


@dataclass
class Result:
    k: int
    a: int
    text: str


@coco.fn(memo=True)
def transform(rows, table):
    for k, a, text in rows:
        table.declare_row(row=Result(k, 2 * a, text.upper()))


async def build(connector, database, name, rows):
    """Keep the table `name` in step with the rows of `QUERY`, which are tuples."""
    schema = await connector.TableSchema.from_class(Result, primary_key=["k"])
    table = await connector.mount_table_target(database, name, schema)
    pages = [(number, list(page)) for number, page in groupby(rows, lambda row: row[0] // 1000)]
    await coco.mount_each(transform, pages, table)


def update(main):
    coco.App(coco.AppConfig(name="bench"), main).update_blocking()
