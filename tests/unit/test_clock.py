"""A template whose results depend on the clock is stopped until it declares what that means."""

import dataclasses
import datetime as dt
import logging
import os
import sys
import time
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from time import time as seconds

import pydantic
import pytest

from prefect_builders import ConfigurationError, MapBuilder
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore

log = logging.getLogger(__name__)


@pytest.fixture
def stores():
    source = MemoryStore(key="k")
    source.update({"k": 1, "due": datetime(2020, 1, 1), "at": 5})
    return source, MemoryStore(key="k")


def compares(item):
    return {"overdue": item["due"] < datetime.now()}


def through_variables(item):
    now = seconds()
    age = now - item["at"]
    log.info("its age is %s", age)
    if age > 60:
        return {"old": True}
    return {"old": False}


def times_and_compares(item):
    began = time.time()
    log.info("took %s", time.time() - began)
    return {"future": item["at"] > began}


def this_year():
    return date.today().year


def imports_it(item):
    import pandas as pd

    return {"overdue": bool(pd.Timestamp("now") > item["due"])}


def by_default(item, clock=time.time):
    return {"age": clock() - item["at"]}


@dataclasses.dataclass
class Stamped:
    at: datetime = dataclasses.field(default_factory=datetime.now)


class Model(pydantic.BaseModel):
    at: datetime = pydantic.Field(default_factory=datetime.now)


def into_the_item(item):
    item["age"] = (dt.datetime.now() - item["due"]).days
    return item


STALE = [compares, through_variables, times_and_compares, imports_it, by_default, into_the_item]
STALE += [
    lambda item: {"age": this_year() - item["due"].year},
    lambda item: {"day": time.strftime("%F")},
    lambda item: {"age": milliseconds() - item["at"]},
    lambda item: {"took": milliseconds() - milliseconds(), "at": max([milliseconds])()},
    lambda item: Stamped(),
    lambda item: Model(),
]


@pytest.mark.parametrize("function", STALE)
def test_reading_the_clock_stops_the_run_until_it_is_declared(function, stores):
    builder = MapBuilder.from_function(function, *stores)
    for command in (builder.plan, builder.run):
        with pytest.raises(ConfigurationError, match=r"reads the clock.*expires=.*untracked="):
            command()
    assert stores[1].count() == 0
    for declaration in ({"expires": timedelta(days=1)}, {"untracked": ["clock"]}):
        declared = MapBuilder.from_function(
            function, stores[0], MemoryStore(key="k"), **declaration
        )
        assert declared.run().built == 1


def test_the_refusal_shows_the_line(stores):
    line = compares.__code__.co_firstlineno + 1
    with pytest.raises(ConfigurationError, match=rf'test_clock.py:{line} \(return {{"overdue"'):
        MapBuilder.from_function(compares, *stores, version=1).run()


def times_a_call(item):
    began, result = time.time(), {"a": 1}
    elapsed = time.time() - began
    return result | {"seconds": round(elapsed, 2), "more": time.perf_counter()}


def logs(item):
    now = datetime.now(UTC)
    log.info(f"{now:%H:%M} building {item['k']}")
    print(time.strftime("%X"), item["k"])
    return {"a": 1}


def waits(item):
    deadline = datetime.now() + timedelta(milliseconds=1)
    while datetime.now() < deadline:
        time.sleep(0)
    return {"a": 1}


def converts(item):
    return {"day": time.strftime("%F", time.gmtime(item["at"])), "now": item.get("now")}


def milliseconds():
    return int(time.time() * 1000)


def through_a_helper(item):
    began = milliseconds()
    sys.stderr.write(f"{milliseconds()} started\n")
    with Path(os.devnull).open("a") as file:
        file.write(f"{datetime.now()} {item['k']}\n")
    return {"took": milliseconds() - began}


@pytest.mark.parametrize("function", [times_a_call, logs, waits, converts, through_a_helper])
def test_timing_and_logging_are_not_the_clock(function, stores):
    assert MapBuilder.from_function(function, *stores).run().built == 1


def stamp():
    return datetime.now(UTC)


class Timed(MapBuilder):
    def connect(self):
        self.began = time.time()

    def unary_function(self, item):
        self.logger.info("%.1f s so far", time.time() - self.began)
        return {"a": 1}

    def update_targets(self, items):
        super().update_targets([item | {"written": stamp()} for item in items])


class Dated(Timed):
    def unary_function(self, item):
        return {"old": item["at"] < self.began}


def test_a_reading_is_followed_through_attributes(stores):
    with pytest.raises(ConfigurationError, match=r"self\.began = time\.time\(\)"):
        Dated(*stores).run()
    assert Timed(*stores).run().built == 1


def test_a_map_reduce_is_stopped_before_either_phase_writes(stores):
    def make(mapper, reducer, **options):
        return MapReduceBuilder(*stores, [mapper], reducer, **options)

    def by_year(doc):
        return [(this_year(), 1)]

    def dated(key, values):
        return {"year": this_year()}

    with pytest.raises(ConfigurationError, match="reads the clock"):
        make(lambda doc: [(1, 1)], dated).run()
    assert stores[1].sibling("_manifest", "owner").count() == 0
    with pytest.raises(ConfigurationError, match="reads the clock"):
        make(by_year, dated, expires=lambda key, result: None).run()
    assert make(by_year, dated, expires=timedelta(days=1)).run().built == 1
