import pytest

from prefect_builders import FlatMapBuilder
from tests.support.shop import column, docs, edit


class Count(FlatMapBuilder):
    def unary_function(self, item):
        for n in range(item["a"]):
            yield {**item, "n": n}


class Named(FlatMapBuilder):
    def unary_function(self, item):
        return [{"k": name, "of": item["k"]} for name in item["names"]]


@pytest.fixture
def pair(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs(3))
    return source, target


def test_outputs_follow_their_source(pair):
    source, target = pair
    builder = Count(*pair, delete_orphans=True)
    assert (builder.run().built, target.count()) == (3, 6)
    edit(source, 2, a=1)
    edit(source, 1, a=0)
    assert builder.run().built == 2
    assert target.distinct("k") == ['{"source":0,"n":0}', '{"source":2,"n":0}']
    assert builder.run().unchanged == 3
    edit(source, 1, a=2, last_updated="2021-1-1")
    source.remove_docs({"k": 0})
    assert (builder.run().deleted, target.count(), builder.run().built) == (1, 3, 0)


def test_a_failure_keeps_the_outputs_until_it_is_mended(pair):
    source, target = pair
    Count(*pair).run()
    edit(source, 2, a=None)
    assert (Count(*pair).run().failed, target.count()) == (1, 6)
    assert [failure.key for failure in Count(*pair).failures()] == [2]
    edit(source, 2, a=1, last_updated="2021-1-1")
    assert (Count(*pair).run().built, target.count(), list(Count(*pair).failures())) == (1, 4, [])


def test_a_write_cut_short_heals(pair):
    Count(*pair).run()
    pair[1].remove_docs({"n": 2})
    assert (Count(*pair).run().built, pair[1].count()) == (1, 6)


def test_outputs_may_choose_keys_but_not_share_them(pair):
    source, target = pair
    source.update([{"k": 0, "names": ["x", "y"]}, {"k": 1, "names": []}, {"k": 2, "names": ["z"]}])
    assert Named(*pair).run().ok
    source.update([{"k": 0, "names": ["x"]}, {"k": 2, "names": ["y"]}])
    assert Named(*pair).run().ok
    assert column(target, "of") == {"x": 0, "y": 2}
    source.update([{"k": 1, "names": ["x"]}])
    assert "another document's output has the same k" in Named(*pair).run().failures[0].error
    source.update([{"k": 1, "names": ["q", "q"]}])
    assert "two of its outputs" in Named(*pair).run().failures[0].error


def test_a_renamed_builder_keeps_its_outputs(pair):
    Count(*pair).run()
    edit(pair[0], 2, a=1)
    assert (Count(*pair, name="Renamed").run().built, pair[1].count()) == (1, 4)


def test_an_output_may_choose_the_key_of_its_source(pair):
    source, target = pair
    source.remove_docs({})
    source.update({"k": "hat", "names": ["hat", "cap"], "last_updated": "2020-1-1"})
    Named(*pair).run()
    assert target.distinct("k") == ["cap", "hat"]


def test_from_function_makes_a_flat_map(pair):
    builder = FlatMapBuilder.from_function(lambda doc: [{"n": 1}, {"n": 2}], *pair)
    assert (builder.run().built, pair[1].count()) == (3, 6)
