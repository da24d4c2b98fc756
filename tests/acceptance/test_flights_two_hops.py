"""A view of the flights with look-ups two hops deep, against pandas.

It takes every 20th flight. Set `ALL_FLIGHTS=1` for all 336,776.
"""

import os

import pandas as pd

from examples.flights import ARCHIVE
from prefect_builders import SKIP, Lookup, MapBuilder
from prefect_builders.dataflow.nodes.pandas.documents import as_documents

COLUMNS = ["id", "maker", "newest", "highest"]


def view(flight, plane, newest, airport, highest):
    if plane is None:
        return SKIP
    return {
        "maker": plane["manufacturer"],
        "newest": " ".join(each["tailnum"] for each in newest),
        "highest": highest["faa"] if highest else "",
    }


def by_pandas(flights, planes, airports):
    """Each flight's plane's maker's three newest planes, and the highest airport in its zone."""
    by_age = planes.sort_values(["year", "tailnum"], ascending=[False, True])
    newest = by_age.groupby("manufacturer").head(3).groupby("manufacturer")["tailnum"].agg(" ".join)
    by_height = airports.sort_values(["alt", "faa"], ascending=[False, True])
    highest = by_height.groupby("tzone")["faa"].first()
    table = flights.merge(planes, on="tailnum")
    table = table.merge(airports, how="left", left_on="dest", right_on="faa")
    table["maker"] = table["manufacturer"]
    table["newest"] = table["manufacturer"].map(newest)
    table["highest"] = table["tzone"].map(highest).fillna("")
    return table[COLUMNS].sort_values("id").to_numpy().tolist()


def test_a_view_with_two_hops_matches_pandas_as_its_tables_change(replicated):
    flights = pd.read_csv(ARCHIVE, usecols=["tailnum", "dest"]).reset_index(names="id")
    flights = flights if os.environ.get("ALL_FLIGHTS") else flights[::20]
    planes = pd.read_csv(ARCHIVE.with_name("planes.csv"))[["tailnum", "manufacturer", "year"]]
    airports = pd.read_csv(ARCHIVE.with_name("airports.csv"))[["faa", "alt", "tzone"]]
    source = replicated("flights", key="id")
    plane_store = replicated("planes", key="tailnum")
    airport_store = replicated("airports", key="faa")
    for store, table in [(source, flights), (plane_store, planes), (airport_store, airports)]:
        store._collection.insert_many(as_documents(table))
        store.ensure_index(store.key)
    lookups = {
        "plane": Lookup(plane_store, on="tailnum", projection=["manufacturer"]),
        "newest": Lookup(
            plane_store,
            via="plane",
            on="manufacturer",
            to="manufacturer",
            many=True,
            sort={"year": -1},
            limit=3,
        ),
        "airport": Lookup(airport_store, on="dest"),
        "highest": Lookup(
            airport_store, "tzone", to="tzone", via="airport", sort={"alt": -1}, limit=1
        ),
    }
    target = replicated("views", key="id")
    builder = MapBuilder.from_function(view, source, target, lookups=lookups)

    def built():
        report = builder.run()
        stored = [[doc[name] for name in COLUMNS] for doc in target.scan("id", COLUMNS)]
        assert stored == by_pandas(flights, planes, airports)
        return report.built

    def edit(store, table, key, **values):
        table.loc[table[store.key] == key, list(values)] = list(values.values())
        store._collection.update_one({store.key: key}, {"$set": values})

    assert built() == len(flights)

    # No flight goes to this airport, which becomes the highest of Honolulu's zone.
    edit(airport_store, airports, "KOA", alt=9_000)
    assert built() == (flights["dest"] == "HNL").sum() > 0

    # The second hop leads elsewhere once the first has another answer.
    tailnum = flights["tailnum"].iloc[0]
    edit(plane_store, planes, tailnum, manufacturer="EMBRAER")
    assert builder.plan().method.startswith("read the change feeds")
    assert built() == (flights["tailnum"] == tailnum).sum()

    # An old plane is beyond every limit.
    edit(plane_store, planes, tailnum, year=1950)
    assert built() == 0

    planes = planes[planes["tailnum"] != tailnum]
    plane_store.delete([tailnum])
    assert built() == (flights["tailnum"] == tailnum).sum()
