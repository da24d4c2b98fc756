"""A light map that looks up one large document."""

from live import store

from prefect_builders import Lookup, MapBuilder


class Priced(MapBuilder):
    def unary_function(self, doc, prices):
        return {"a": doc["a"], "size": len(prices["list"])}


prices = Lookup(store("prices", "g"), on="g")
__builders__ = [Priced(store("source", "k"), store("priced", "k"), lookups={"prices": prices})]
