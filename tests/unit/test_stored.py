from datetime import UTC, datetime

import bson
import pytest

from prefect_builders import ConfigurationError
from prefect_builders.engine import stored
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options
from prefect_builders.engine.run import Setting
from prefect_builders.engine.start import start
from tests.support.shop import ChunkedDouble, Multiply, Sum, column, docs


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs())
    return source, sqlite("target", key="k")


def round_trip(value):
    data = stored.dumps(value)
    assert bson.is_valid(data)
    assert stored.loads(data) == value
    return stored.loads(data)


def first_chunk(builder, **options):
    with start(define(builder), Options(chunks=1, workers=1, **options), Setting()) as run:
        run.connect()
        run.prechunk()
        return run.next_chunk()


@pytest.mark.parametrize("kind", [Multiply, ChunkedDouble])
def test_a_stored_chunk_runs_on_a_plain_builder(pair, kind):
    spec = round_trip(first_chunk(kind(*pair), query={"k": {"$lt": 4}}))
    builder = kind(*pair)
    assert round_trip(run_chunk(builder, spec)).counts.built == 4
    assert (column(pair[1], "a"), builder.query) == ({0: 2, 1: 4, 2: 6, 3: 8}, None)


def test_an_outcome_keeps_its_failures_and_what_is_left(pair):
    pair[0].update({"k": 2, "g": 0})
    round_trip(Sum(*pair).plan())
    outcome = round_trip(run_chunk(Sum(*pair), first_chunk(Sum(*pair))))
    assert (outcome.counts.built, len(outcome.remaining.work), outcome.retryable) == (1, 1, True)
    assert "KeyError" in outcome.counts.failures[0].error


def test_a_chunk_is_refused_by_another_builder(pair):
    with pytest.raises(ConfigurationError, match="planned for other code or parameters"):
        run_chunk(Multiply(*pair, multiplier=3), first_chunk(Multiply(*pair)))


def test_a_failed_chunk_counts_its_item_and_those_unwritten(pair):
    def hook(step, value):
        if step == "process" and value == 4:
            raise ValueError("bad")
        if step == "write" and value[0]["k"] == 1:
            raise ValueError("while processing the write")

    def counts(**options):
        builder = ChunkedDouble(*pair, hook=hook, chunk_size=3)
        found = run_chunk(builder, first_chunk(builder, **options)).counts
        return found.built, found.failed, found.unfinished

    assert counts() == (3, 1, 2)
    assert counts(query={"k": {"$in": [1, 2]}}) == (0, 0, 2)


def test_a_key_is_never_taken_for_one_of_our_values():
    keys = [["tuple", 1], {"$ref": 1, "a.b": ("utc",)}, bson.ObjectId(), bson.Int64(1), {2}, b"x"]
    keys += [datetime(2020, 1, 1), datetime(2020, 1, 1, tzinfo=UTC), 1.0, True]
    assert list(map(type, round_trip(keys))) == list(map(type, keys))


@pytest.mark.parametrize("name", ["engine.chunk:Gone", "engine.chunk:Outcome", "engine.run:uuid"])
def test_another_releases_value_is_refused(name):
    with pytest.raises(ConfigurationError, match="another release"):
        stored.loads(bson.encode({"format": 1, "value": [name, {"new_field": 1}]}))


def test_a_fingerprint_that_was_stored_with_its_libraries_opens():
    fields = {"digest": "abc", "parts": ["dict"], "libraries": ["dict", "numpy", "2.0"]}
    value = ["incremental.fingerprint.parts:Fingerprint", fields]
    assert stored.loads(bson.encode({"format": 1, "value": value})).digest == "abc"
