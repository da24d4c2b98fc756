"""No option for calling the function changes a result."""

import pytest

from prefect_builders import FlatMapBuilder, MapBuilder
from prefect_builders.mapreduce import MapReduceBuilder
from prefect_builders.stores import MemoryStore

OPTIONS = [{}, {"concurrency": 2}, {"rate_limit": 10_000}, {"cache_on": ["k", "a"]}]


def stores(count):
    source = MemoryStore(key="k")
    source.update([{"k": k, "a": k * 37 % 101} for k in range(count)])
    return source, MemoryStore(key="k")


def letters(item):
    output = {"inner": {}}
    for letter in "abc":
        output["letter"] = output["inner"]["letter"] = letter
        yield output


async def letters_later(item):
    for output in letters(item):
        yield output


def letters_in_batches(items):
    return map(letters, items)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("function", [letters, letters_later, letters_in_batches])
def test_one_dict_that_is_yielded_three_times_gives_three_outputs(function, options):
    source, target = stores(1)
    batched = function is letters_in_batches
    make = FlatMapBuilder.from_batch_function if batched else FlatMapBuilder.from_function
    assert make(function, source, target, **options).run().ok
    outputs = [doc["letter"] + doc["inner"]["letter"] for doc in target.query(sort={"k": 1})]
    assert outputs == ["aa", "bb", "cc"]


def test_one_list_that_a_mapper_yields_three_times_gives_three_values():
    def emit(doc):
        value = [0]
        for value[0] in range(3):
            yield "key", value

    source, target = stores(1)
    MapReduceBuilder(source, target, [emit], lambda key, values: {"all": values}).run()
    assert target.query_one()["all"] == [[0], [1], [2]]


def sorts_in_place(items):
    items.sort(key=lambda item: item["a"])
    return [{"k": item["k"], "b": item["a"]} for item in items]


def sorts_in_place_without_keys(items):
    items.sort(key=lambda item: item["a"])
    return [{"b": item["a"]} for item in items]


def sorts_a_copy(items):
    return [{"k": item["k"], "b": item["a"]} for item in sorted(items, key=lambda i: i["a"])]


def yields_one_dict(items):
    result = {}
    for item in items:
        result["b"] = item["a"]
        yield result


@pytest.mark.parametrize("options", [{}, {"cache_on": ["k", "a"]}])
@pytest.mark.parametrize(
    "function", [sorts_in_place, sorts_in_place_without_keys, sorts_a_copy, yields_one_dict]
)
def test_no_result_of_a_batch_goes_to_another_item(function, options):
    source, target = stores(100)
    assert MapBuilder.from_batch_function(function, source, target, **options).run().built == 100
    assert {d["k"]: d["b"] for d in target.query()} == {d["k"]: d["a"] for d in source.query()}


def test_a_batch_in_order_takes_one_call():
    source, target = stores(100)
    assert MapBuilder.from_batch_function(lambda items: items, source, target).run().calls == 1
