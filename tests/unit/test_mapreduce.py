import pytest

from prefect_builders import ConfigurationError
from prefect_builders.engine.options import Options
from prefect_builders.engine.start import run_serially
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import THEN, column


def words(doc):
    for word in doc["text"].split():
        yield word, doc["k"]


def lower(pair):
    yield pair[0].lower(), pair[1]


def listed(word, lines):
    return {"lines": lines}


@pytest.fixture
def pair(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="word")
    texts = {10: "a B", 2: "b c b", 3: "d", 4: ""}
    source.update([{"k": k, "text": text, "last_updated": THEN} for k, text in texts.items()])
    return source, target


def index(pair, reducer=listed):
    return MapReduceBuilder(*pair, mappers=[words, lower], reducer=reducer)


def test_one_edit_maps_one_document_and_reduces_its_keys(pair):
    source, target = pair
    first = index(pair).run()
    assert (first.mapped, first.built) == (4, 4)
    assert column(target, "lines") == {"a": [10], "b": [2, 2, 10], "c": [2], "d": [3]}
    assert target.query_one()["last_updated"] == THEN
    source.update({"k": 10, "text": "d"})
    report = index(pair).run()
    assert (report.mapped, report.built, report.deleted, report.unchanged) == (1, 2, 1, 1)
    source.remove_docs({"k": 2})
    assert index(pair).plan().to_delete == 1
    index(pair).run()
    assert column(target, "lines") == {"d": [3, 10]}
    assert index(pair).run().numbers() == {**dict.fromkeys(first.numbers(), 0), "unchanged": 1}


def test_a_new_reducer_does_not_map_again(pair):
    index(pair).run()
    report = index(pair, lambda word, lines: {"n": len(lines)}).run()
    assert (report.mapped, report.built) == (0, 4)


def test_a_stop_between_the_phases_loses_nothing(pair):
    index(pair).run()
    pair[0].update({"k": 3, "text": "a"})
    run_serially(index(pair)._phases()[0], Options())
    assert index(pair).run().mapped == 0
    assert column(pair[1], "lines") == {"a": [3, 10], "b": [2, 2, 10], "c": [2]}


def test_failures_of_both_phases_are_reported(pair):
    pair[0].update({"k": 3, "text": None})
    builder = index(pair, lambda word, lines: {"second": lines[1]})
    report = builder.run()
    assert (report.ok, report.failed, report.built) == (False, 3, 1)
    assert [failure.key for failure in builder.failures()] == [3, "a", "c"]


def test_a_combiner_bounds_the_values_held():
    source, target = MemoryStore(key="k"), MemoryStore(key="word")
    source.update([{"k": k, "n": 5_000 if k == 0 else 1} for k in range(2_500)])

    def emit(doc):
        return ((("all", 1), 1) for _ in range(doc["n"]))

    def reducer(key, values):
        return {
            "total": sum(values),
            "held": len(values),
            "first": key[0],
            "kind": type(key).__name__,
        }

    MapReduceBuilder(source, target, [emit], reducer, lambda key, values: sum(values)).run()
    doc = target.query_one()
    assert (doc["total"], doc["first"], doc["kind"]) == (7_499, "all", "tuple")
    assert doc["held"] < 1_000


def test_mistakes_are_named(pair):
    with pytest.raises(ConfigurationError, match="list of one or more"):
        MapReduceBuilder(*pair, words, listed)
    report = MapReduceBuilder(*pair, [lambda doc: ("ab", 1)], listed).run()
    assert "must yield (key, value) pairs" in report.failures[0].error


def test_a_renamed_builder_removes_what_it_no_longer_emits(pair):
    index(pair).run()
    pair[0].remove_docs({"k": 3})
    MapReduceBuilder(*pair, [words, lower], listed, name="Renamed").run()
    assert pair[1].distinct("word") == ["a", "b", "c"]


@pytest.mark.parametrize("edit", [{"mappers": [words]}, {"reducer": lambda word, lines: {}}])
def test_a_refusal_names_the_builder_and_its_target(pair, edit):
    index(pair).run()
    parts = {"mappers": [words, lower], "reducer": listed} | edit
    with pytest.raises(ConfigurationError) as refusal:
        MapReduceBuilder(*pair, **parts, name="New").run()
    expected = "holds documents of 'MapReduceBuilder', which 'New' is not listed with"
    assert str(refusal.value).startswith(f"{pair[1].name} {expected}")


def test_a_subclass_is_connected(pair):
    class Stemmed(MapReduceBuilder):
        def __init__(self, source, target):
            super().__init__(source, target, [self.emit], listed)

        def connect(self):
            self.stem = str.upper
            super().connect()

        def emit(self, doc):
            return [(self.stem(word), k) for word, k in words(doc)]

    assert Stemmed(*pair).run().built == 4


def test_values_that_change_places_are_reduced_again(pair):
    source, target = pair
    builder = MapReduceBuilder(*pair, [lambda doc: [("all", doc["text"])]], listed)
    source.remove_docs({})
    for texts in ("ab", "ba"):
        source.update([{"k": k, "text": text} for k, text in enumerate(texts)])
        builder.run()
        assert column(target, "lines") == {"all": list(texts)}
