"""The flights, in real MongoDB, through the command and a real Prefect server.

It builds the first 60,000. Set `ALL_FLIGHTS=1` for all 336,776.
"""

import json
import os
import sys
from datetime import UTC, datetime

import pandas as pd
import pytest

from examples.flights import ARCHIVE
from tests.support.command import command
from tests.support.servers import ROOT

EXAMPLE = ROOT / "examples" / "flights.py"
FLIGHTS = 336_776 if os.environ.get("ALL_FLIGHTS") else 60_000


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("prefect")
def test_the_flights_match_pandas_and_edits_cost_only_themselves(mongod, database, mongo):
    env = {"MONGODB_URI": f"mongodb://{mongod.host}:{mongod.port}/{database}"}

    def build(name):
        return json.loads(command("run", f"{EXAMPLE}:{name}", "--json", env=env).stdout)

    def traffic():
        ends = pd.concat([table.set_index(end)["distance"] for end in ("origin", "dest")])
        expected = {at: (len(miles), miles.sum()) for at, miles in ends.groupby(level=0)}
        found = mongo("traffic", key="airport").query()
        assert {doc["airport"]: (doc["flights"], doc["distance"]) for doc in found} == expected

    def views():
        merged = table[["carrier", "tailnum", "origin", "time_hour"]]
        for other in (airlines, planes, weather):
            merged = merged.merge(other, how="left", validate="many_to_one")
        columns = ["airline", "model", "seats", "temp"]
        found = pd.DataFrame(mongo("views", key="id").scan("id", columns))[columns]
        expected = merged.rename(columns={"name": "airline"})[columns]
        assert found.astype(object).fillna(-1).equals(expected.astype(object).fillna(-1))

    airlines, planes, weather = (
        pd.read_csv(ARCHIVE.with_name(f"{name}.csv"), usecols=columns)
        for name, columns in [
            ("airlines", ["carrier", "name"]),
            ("planes", ["tailnum", "model", "seats"]),
            ("weather", ["origin", "time_hour", "temp"]),
        ]
    )
    assert command(EXAMPLE, program=sys.executable, env=env).stdout == "336,776 flights\n"
    table = pd.read_csv(ARCHIVE, nrows=FLIGHTS)
    flights = mongo("flights", key="id")._collection
    flights.delete_many({"id": {"$gte": FLIGHTS}})

    assert build("speeds")["built"] == FLIGHTS
    speeds = pd.DataFrame(mongo("speeds", key="id").scan("id", ["route", "mph", "late"]))
    assert speeds["route"].equals(table["origin"] + "-" + table["dest"])
    assert speeds["mph"].equals(table["distance"] / table["air_time"] * 60)
    assert speeds["late"].equals(table["arr_delay"] > 15)

    assert build("views")["built"] == FLIGHTS
    views()
    airlines.loc[airlines["carrier"] == "HA", "name"] = "Aloha"
    mongo("airlines", key="carrier").update({"carrier": "HA", "name": "Aloha"})
    assert build("views")["built"] == (table["carrier"] == "HA").sum() > 0
    views()

    assert build("traffic")["mapped"] == FLIGHTS
    traffic()

    table.loc[7, "dest"] = "HNL"
    flights.update_one({"id": 7}, {"$set": {"dest": "HNL", "last_updated": datetime.now(UTC)}})
    report = build("traffic")
    assert (report["mapped"], report["built"]) == (1, 3)
    traffic()

    flights.update_many({"id": {"$lt": 100}}, {"$set": {"last_updated": datetime.now(UTC)}})
    assert build("speeds")["built"] == 100
