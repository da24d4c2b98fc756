"""`cache_on`: each distinct input is computed once for each version of the builder."""

import pytest

from prefect_builders import ConfigurationError, FlatMapBuilder, Lookup, MapBuilder
from prefect_builders.stores import MemoryStore
from tests.support.shop import DAY, THEN, column, contents, docs, edit


class Label(MapBuilder):
    cache_on = ["g"]

    def __init__(self, source, target, prefix="g", **kwargs):
        self.prefix = prefix
        super().__init__(source, target, **kwargs)

    def unary_function(self, item):
        return {"label": f"{self.prefix}{item['g']}", "saw": sorted(item)}


@pytest.fixture
def pair():
    source = MemoryStore(key="k")
    source.update(docs(10))
    return source, MemoryStore(key="k")


def paid(builder, **options):
    plan, report = builder.plan(**options), builder.run(**options)
    assert (plan.calls, plan.saved) == (report.calls, report.saved)
    return report.calls, report.saved


def cache_of(target):
    return target.sibling("_cache", "entry")


def test_nothing_is_paid_for_twice(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs(10))
    assert paid(Label(source, target)) == (2, 8)
    first = contents(target)
    assert (first[3]["label"], first[3]["saw"]) == ("g1", ["g"])

    assert paid(Label(source, target, "other")) == (2, 8)
    assert paid(Label(source, target)) == (0, 10)
    target.remove_docs({})
    assert paid(Label(source, target)) == (0, 10)
    assert contents(target) == first

    edit(source, 3, a=100)
    assert paid(Label(source, target)) == (0, 1)
    assert column(target, "last_updated")[3] == THEN + DAY
    edit(source, 4, g=7)
    assert paid(Label(source, target)) == (1, 0)
    assert paid(Label(source, target), full=True) == (3, 7)


def test_batches_hold_distinct_inputs_whatever_the_chunks():
    source, target, given = MemoryStore(key="k"), MemoryStore(key="k"), []
    source.update([{"k": k, "in": {"text": k % 30, "stock": k}} for k in range(100)])

    def embed(items):
        given.extend(item["in"]["text"] for item in items)
        return items

    options = {"cache_on": ["in.text"], "batch_size": 4, "untracked": ["given"]}
    report = MapBuilder.from_batch_function(embed, source, target, **options).run(chunks=5)
    assert (sorted(given), report.calls, report.chunks > 1) == (list(range(30)), 8, True)
    assert column(target, "in") == {k: {"text": k % 30} for k in range(100)}


def test_values_that_the_function_can_tell_apart_are_distinct():
    source, target = MemoryStore(key="k"), MemoryStore(key="k")
    values = [1, 1.0, True, "1", None, [1]]
    source.update([{"k": "none"}, *({"k": repr(v), "v": v} for v in values)])
    MapBuilder.from_function(lambda d: {"r": repr(d)}, source, target, cache_on=["v"]).run()
    assert column(target, "r") == {"none": "{}"} | {repr(v): repr({"v": v}) for v in values}


def test_builders_of_one_target_and_version_do_not_share_results(pair):
    for name, keys in (("x", [0]), ("y", [2])):
        options = {"query": {"k": {"$in": keys}}, "name": name, "version": 1, "cache_on": ["g"]}
        options["shares_target"] = True
        MapBuilder.from_function(lambda d, name=name: {"by": name}, *pair, **options).run()
    assert column(pair[1], "by") == {0: "x", 2: "y"}


def test_a_flat_map_is_cached(pair):
    def twice(item):
        yield from [item, item]

    assert paid(FlatMapBuilder.from_function(twice, *pair, cache_on=["g"])) == (2, 8)
    assert sorted(column(pair[1], "g").values()) == [0] * 10 + [1] * 10


@pytest.mark.parametrize("bad", [lambda: 1 / 0, lambda: None, lambda: {"x": object()}])
def test_a_failure_is_tried_once_in_each_run_and_never_kept(pair, bad):
    builder = MapBuilder.from_function(lambda d: bad() if d["g"] else d, *pair, cache_on=["g"])
    for calls in (2, 1):
        report = builder.run()
        assert (report.calls, report.failed, cache_of(pair[1]).count()) == (calls, 5, 1)


def test_a_result_that_the_target_refuses_is_not_kept(pair):
    pair[1].ensure_index("same", unique=True)
    builder = MapBuilder.from_function(lambda d: {"same": 1}, *pair, cache_on=["a"])
    builder.query = {"k": {"$lt": 2}}
    assert (builder.run().failed, cache_of(pair[1]).count()) == (1, 1)


def test_pruning_keeps_what_a_build_from_nothing_would_use(pair):
    Label(*pair, "old").run()
    (builder := Label(*pair)).run()
    pair[0].remove_docs({"g": 1})
    assert builder.prune_cache() == 3
    pair[1].remove_docs({})
    assert paid(builder) == (0, 5)


def test_a_newer_format_is_refused(pair):
    Label(*pair).run()
    cache = cache_of(pair[1])
    cache.update([entry | {"format": 2} for entry in cache.query()])
    edit(pair[0], 1, a=0)
    with pytest.raises(ConfigurationError, match="the cache has format 2"):
        Label(*pair).run()


def test_look_ups_reach_a_batch_as_lists_and_are_part_of_the_input(pair):
    def greet(items, owner):
        return [{"to": each and each["name"]} for each in owner]

    (owners := MemoryStore(key="id")).update({"id": 1, "name": "Ada"})
    lookups = {"owner": Lookup(owners, on="g", projection=["name"])}
    pair[0].update([doc | {"text": "same"} for doc in docs(10)])
    builder = MapBuilder.from_batch_function(greet, *pair, lookups=lookups, cache_on=["text"])
    assert builder.process_item(docs()[1])["to"] == "Ada"
    assert paid(builder) == (1, 8)
    owners.update({"id": 1, "name": "Grace"})
    assert paid(builder) == (1, 4)
    assert column(pair[1], "to") == {k: "Grace" if k % 2 else None for k in range(10)}


def test_kept_results_stay_in_the_cache(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="k")
    source.update(docs(10))
    Label(source, target).run()
    edit(source, 3, a=100)
    assert paid(Label(source, target, "other"), keep_results=True) == (0, 1)
    assert paid(Label(source, target, "third"), keep_results=True) == (0, 0)
    edit(source, 4, a=100)
    edit(source, 5, g=7)
    assert paid(Label(source, target, "third")) == (1, 1)
    labels = column(target, "label")
    assert (labels[4], labels[5]) == ("g0", "third7")
