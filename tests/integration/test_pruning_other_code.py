"""`prune` is given a version of a builder other than the one that ran last."""

from prefect_builders.engine.door import define
from prefect_builders.housekeeping.prune import prune
from tests.support.shop import docs
from tests.support.templates import Map


def test_the_cached_results_that_are_in_use_stay(sqlite):
    source = sqlite("source", key="k")
    target = sqlite("target", key="k")
    source.update(docs())
    live, edited = (Map(source, target, factor, cache_on=["k", "a", "g"]) for factor in (1, 2))
    assert live.run().built == 6

    pruned = prune(define(edited))
    assert pruned.removed["the cache"] == 0
    assert pruned.left == ["6 items are not up to date. Run it, and prune again."]
    target.remove_docs({})
    assert live.run().calls == 0

    edited.run()
    assert prune(define(edited)).removed["the cache"] == 6
