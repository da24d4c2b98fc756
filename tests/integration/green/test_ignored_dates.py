"""With `ignore_last_updated`, a date that has moved is no change."""

import pytest

from prefect_builders import ConfigurationError, Lookup, MapBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import DAY, THEN, column, edit
from tests.support.templates import Group, Map, total

IGNORING = {"ignore_last_updated": True}


def test_a_moved_date_builds_nothing_and_an_equal_result_writes_nothing(make, pair):
    builder = make(*pair, **IGNORING)
    builder.run()
    before = list(pair[1].query())
    assert not any("last_updated" in doc for doc in before)
    edit(pair[0], 1)
    report = builder.run()
    assert report.built + report.mapped == 0
    edit(pair[0], 1, unused=1, last_updated=THEN + 2 * DAY)
    report = builder.run()
    assert report.built + report.mapped == 1
    assert list(pair[1].query()) == before
    edit(pair[0], 1, a=102)
    assert (builder.run().ok, total(pair[1])) == (True, 121)


def test_a_chain_stops_at_a_builder_that_ignores_the_date(pair, store):
    first = Map(*pair)
    second = Map(pair[1], store("second", key="k"), **IGNORING)
    assert (first.run().built, second.run().built) == (6, 6)
    edit(pair[0], 1, unused=1)
    assert (first.run().built, second.run().built) == (1, 0)
    assert column(pair[1], "last_updated")[1] == THEN + DAY
    edit(pair[0], 1, a=102)
    assert (first.run().built, second.run().built, total(second.target)) == (1, 1, 121)


def test_the_setting_is_part_of_the_fingerprint(make, pair):
    make(*pair).run()
    assert make(*pair, **IGNORING).run().ok
    assert pair[1].count({"last_updated": THEN}) == 0
    assert make(*pair).run().ok
    assert pair[1].count({"last_updated": THEN}) == pair[1].count()


def test_a_nested_date_is_hidden_from_the_function():
    source = MemoryStore(key="k", last_updated_field="meta.at")
    source.update({"k": 1, "meta": {"at": THEN, "by": "me"}})
    builder = MapBuilder.from_function(dict, source, MemoryStore(key="k"), **IGNORING)
    builder.run()
    assert column(builder.target, "meta") == {1: {"by": "me"}}


def test_a_builder_that_needs_the_date_is_refused(pair, store):
    lookups = {"day": Lookup(store("days", key="k"), on="last_updated")}
    builders = [
        lambda: Map(*pair, projection=["a", "last_updated"], **IGNORING),
        lambda: Group(*pair, by="last_updated", **IGNORING),
        lambda: MapBuilder.from_function(lambda item, day: {}, *pair, lookups=lookups, **IGNORING),
    ]
    for builder in builders:
        with pytest.raises(ConfigurationError, match="hides the field 'last_updated'"):
            builder().run()
