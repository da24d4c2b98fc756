"""A GroupBuilder: what to order, for each type of goods. `prefect-builders run` takes this file."""

from prefect_builders import GroupBuilder
from prefect_builders.stores import MemoryStore, SQLiteStore


class Resupply(GroupBuilder):
    """Orders whatever has fallen below its minimum.

    Parameters
    ----------
    percent : int
        How much of the minimum to order.
    """

    def __init__(self, inventory, orders, percent: int = 100, **kwargs):
        self.percent = percent
        super().__init__(inventory, orders, grouping_properties=["type"], **kwargs)

    def unary_function(self, items):
        return {"resupply": {item["name"]: self.amount(item) for item in items}}

    def amount(self, item):
        return item["minimum"] * self.percent // 100 if item["quantity"] < item["minimum"] else 0


inventory = MemoryStore("inventory", key="name")
inventory.update(
    [
        {"name": name, "type": kind, "quantity": has, "minimum": needs, "last_updated": date}
        for name, kind, has, needs, date in [
            ("Bananas", "fruit", 20, 10, "2019-11-3T19:09:45"),
            ("Apples", "fruit", 4, 10, "2019-9-3T08:00:00"),
            ("Grapes", "fruit", 1, 5, "2019-10-12T12:30:00"),
            ("Leeks", "vegetable", 0, 8, "2019-11-1T07:15:00"),
        ]
    ]
)

__builder__ = Resupply(inventory, SQLiteStore("shop.db", "orders", key="type"))
