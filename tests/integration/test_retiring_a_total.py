"""Two map-reduces of one source and one target may keep their pairs in one store."""

import pytest

from prefect_builders.housekeeping.finding import find_in
from prefect_builders.housekeeping.retire import removals_for, retire
from prefect_builders.mapreduce import MapReduceBuilder


@pytest.mark.parametrize(("retired", "kept"), [("a", "b"), ("b", "a")])
def test_retiring_one_leaves_the_pairs_of_the_other(sqlite, retired, kept):
    source = sqlite("source", key="k")
    target = sqlite("target", key="name")
    source.update([{"k": k} for k in (1, 2, 4)])

    def builder(name):
        return MapReduceBuilder(
            source,
            target,
            [lambda document: [(name, document["k"])]],
            lambda key, values: {"total": sum(values)},
            name=name,
            archive=True,
            shares_target=True,
        )

    def retire_builder(name):
        [found] = find_in([target], name)
        retire(found, removals_for(found))

    def totals():
        return {document["name"]: document["total"] for document in target.query()}

    builder("a").run()
    builder("b").run()
    source.delete([4])
    retire_builder(retired)
    source.update({"k": 8})
    assert builder(kept).run().ok
    assert totals() == {kept: 15}

    assert builder(retired).run().ok
    assert totals() == {kept: 15, retired: 11}

    retire_builder(retired)
    retire_builder(kept)
    assert (totals(), target.side_suffixes()) == ({}, [])
