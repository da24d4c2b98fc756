"""The flights example, from the real CSV files to the exported one, against pandas."""

import os
from datetime import UTC, datetime

import pandas as pd

from prefect_builders import dataflow_flow, pipeline_flow
from prefect_builders.loading.files import load
from tests.support.servers import ROOT

# January has 27,004 of the 336,776 flights. Set FLIGHTS_MONTHS=12 for them all.
MONTHS = int(os.environ.get("FLIGHTS_MONTHS", "1"))


def by_pandas(flights, airports):
    groups = flights.assign(
        late=flights["arr_delay"] > 15, mph=60 * flights["distance"] / flights["air_time"]
    ).groupby("dest")
    figures = groups.agg(
        flights=("late", "size"),
        late_share=("late", "mean"),
        mean_delay=("arr_delay", "mean"),
        mean_mph=("mph", "mean"),
        top_carrier=("carrier", lambda carriers: carriers.mode().min()),
    )
    return airports.set_index("faa")[["name"]].join(figures, how="outer").sort_index()


def assert_exported(expected):
    exported = pd.read_csv("destinations.csv", index_col="faa", dtype={"faa": str})
    pd.testing.assert_frame_equal(exported, expected, check_names=False, rtol=1e-9)


def test_the_flights_pipeline(prefect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    make_dataflow = load(f"{ROOT}/examples/flights_pipeline.py:make_dataflow")
    example = make_dataflow.__globals__
    flights = pd.read_csv(example["DATA"] / "flights.csv.zip")
    flights = flights[flights["month"] <= MONTHS].dropna(subset="arr_delay")
    airports = pd.read_csv(example["DATA"] / "airports.csv", dtype={"faa": str})

    dataflow = make_dataflow(f"month <= {MONTHS}")
    report = dataflow_flow(dataflow)()
    assert report.steps["Legs"].report.built == len(flights)
    assert_exported(by_pandas(flights, airports))
    with example["destinations"] as destinations:
        assert destinations.query_one({"faa": "369"})["name"] == "Atmautluak Airport"

    with example["flights"] as store:
        edit = {"arr_delay": 600, "last_updated": datetime.now(UTC)}
        store.update(store.query_one({"id": "1-1-UA-1545-EWR"}) | edit)
    flights.loc[0, "arr_delay"] = 600
    report = pipeline_flow(example["__builders__"])()
    built = {name: step.report.built for name, step in report.steps.items()}
    assert built == {"Legs": 1, "Punctuality": 1, "Service": 1, "Destinations": 1}
    dataflow.select("export").execute()
    assert_exported(by_pandas(flights, airports))
