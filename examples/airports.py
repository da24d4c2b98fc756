"""For each US airport, its nearest large hubs and how far they are. Run it with `make demo`.

airports.jsonl is public domain, compiled by OurAirports, from the `vega_datasets` package.
"""

from math import asin, cos, radians, sin, sqrt
from pathlib import Path

from prefect_builders import MapBuilder
from prefect_builders.stores import JSONStore, SQLiteStore

EARTH_RADIUS_KM = 6371
HUBS = {
    "ANC": (61.174, -149.996),
    "ATL": (33.640, -84.427),
    "DEN": (39.858, -104.667),
    "DFW": (32.896, -97.037),
    "HNL": (21.319, -157.922),
    "JFK": (40.640, -73.779),
    "LAX": (33.943, -118.408),
    "MIA": (25.793, -80.291),
    "ORD": (41.980, -87.904),
    "SEA": (47.449, -122.309),
    "SFO": (37.619, -122.375),
}


def distance_km(here, there):
    lat1, lon1, lat2, lon2 = map(radians, [*here, *there])
    haversine = sin((lat2 - lat1) / 2) ** 2 + cos(lat1) * cos(lat2) * sin((lon2 - lon1) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * asin(sqrt(haversine))


class NearestHubs(MapBuilder):
    """The hubs closest to each airport.

    Parameters
    ----------
    count : int
        How many hubs to list.
    """

    def __init__(self, source, target, count: int = 2, **kwargs):
        self.count = count
        super().__init__(source, target, **kwargs)

    def unary_function(self, airport):
        here = airport["latitude"], airport["longitude"]
        nearest = sorted((distance_km(here, there), hub) for hub, there in HUBS.items())
        hubs = [{"hub": hub, "km": round(km)} for km, hub in nearest[: self.count]]
        return {"name": airport["name"], "state": airport["state"], "hubs": hubs}


__builder__ = NearestHubs(
    JSONStore(Path(__file__).with_name("airports.jsonl"), key="iata"),
    SQLiteStore("airports.db", "hubs", key="iata"),
)
