"""A builder to serve or deploy. From this folder, with a Prefect server running:

python shop.py                                         # add some items
prefect-builders serve shop.py --interval 5m
prefect-builders deploy shop.py --pool builders --cron "0 3 * * *"
prefect deploy --all                                   # the same, from prefect.yaml
"""

from datetime import UTC, datetime

from prefect_builders import MapBuilder, builder_flow
from prefect_builders.stores import SQLiteStore


class Multiply(MapBuilder):
    """Multiplies the price of each item.

    Parameters
    ----------
    multiplier : float
        What to multiply each price by.
    """

    def __init__(self, source, target, multiplier: float = 2, **kwargs):
        self.multiplier = multiplier
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"price": item["price"] * self.multiplier}


items = SQLiteStore("shop.db", "items", key="id")
__builder__ = Multiply(items, SQLiteStore("shop.db", "multiplied", key="id"))

# Only Prefect's own commands need this: `prefect-builders` takes the builder itself.
multiply = builder_flow(__builder__, chunk_timeout=600)

if __name__ == "__main__":
    now = datetime.now(UTC)
    with items:
        items.update([{"id": n, "price": n, "last_updated": now} for n in range(1_000)])
