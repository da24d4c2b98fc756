import os
import time
from functools import partial
from itertools import groupby

import pandas as pd
import pytest

from examples.integers import Integer, squares, total
from prefect_builders.mapreduce import ChainReducer, Consumer, Each, MapperService, StageFailed
from prefect_builders.stores import MemoryStore


def test_the_integer_example():
    assert (squares.run(), squares.run(), total.run()) == ([4, 25, 49, 81], [4, 25, 49, 81], 159)
    assert isinstance(Integer.Square([]), MapperService)


def test_steps_give_each_output_and_then_the_result():
    chain = ChainReducer().add_data((1, 4)).add_mapper(range).add_mapper(reversed).set_reducer(sum)
    assert chain.state is None
    assert [chain.run_step() for _ in range(4)] == [range(1, 4), [3, 2, 1], 6, 6]
    assert (chain.state, chain.reset().state, chain.run_step()) == (6, None, range(1, 4))


def test_steps_start_again_after_a_whole_run():
    chain = ChainReducer([sorted], sum, ([2, 1],))
    assert (chain.run_step(), chain.run(), chain.state) == ([1, 2], 3, 3)
    assert [chain.run_step(), chain.run_step()] == [[1, 2], 3]


@pytest.mark.parametrize("data", [(), ([1, 2],), (1, "b")])
def test_consumer_without_mappers_gives_the_tuple_of_arguments(data):
    chain = ChainReducer([], Consumer, data)
    assert chain.run() == chain.run_step() == data


def test_a_stage_that_alters_the_data_does_not_spoil_the_next_run():
    chain = ChainReducer.build_with([], list.pop, ([1, 2],))
    assert (chain.run(), chain.run()) == (2, 2)


def test_a_step_that_alters_its_input_does_not_change_the_last_output():
    chain = ChainReducer([list], list.pop, ([1, 2],))
    assert [chain.run_step(), chain.run_step()] == [[1, 2], 2]


def test_a_store_among_the_data_is_not_a_copy():
    store = MemoryStore(key="k")
    ChainReducer([], MemoryStore.update, (store, {"k": 1})).run()
    ChainReducer([], lambda stores: stores[0].update({"k": 2}), ([store],)).run()
    assert store.distinct("k") == [1, 2]


def test_lazy_groups_keep_their_members():
    assert ChainReducer([sorted, groupby], dict, ("aba",)).run() == {"a": ["a", "a"], "b": ["b"]}
    assert ChainReducer([Each(reversed, workers=1)], list, (["ab"],)).run() == [["b", "a"]]


def test_a_service_is_run_however_it_is_made_and_nothing_else_is():
    chain = ChainReducer([lambda data: Integer.FromInt(data)], partial(Integer.Sum), ([1, 2],))
    assert (chain.run(), chain.stages()[1].name) == (3, "Integer.Sum")
    assert ChainReducer([pd.DataFrame, Consumer], len, ([{"run": 1, "data": 2}],)).run() == 1


def test_consumer_takes_a_mapper_or_its_output():
    assert ChainReducer([list], Consumer, ([("a", 1)],)).run() == [("a", 1)]
    assert Consumer(Integer.FromInt([1])).run() == [Integer(1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ChainReducer().add_data((1,)).run(), "no reducer"),
        (lambda: ChainReducer().set_reducer(sum).run_step(), "no data"),
        (lambda: ChainReducer().add_data([1, 2]), "must be a tuple"),
        (lambda: ChainReducer().add_mapper(Integer.Square([])), "not an instance of Square"),
    ],
)
def test_mistakes_are_value_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_failing_stage_is_named():
    with pytest.raises(StageFailed, match=r"stage 2 \(Integer.Square\)") as caught:
        ChainReducer([list, Integer.Square], sum, ([1],)).run()
    assert isinstance(caught.value.__cause__, AttributeError)
    assert isinstance(caught.value, ValueError)


def test_each_works_in_parallel_and_in_order(calls):
    def square(n):
        calls.add(n)
        while len(calls.pids()) < 2:
            time.sleep(0.01)
        return n * n

    assert ChainReducer([Each(square, workers=2)], list, (range(50),)).run() == [
        n * n for n in range(50)
    ]
    assert os.getpid() not in calls.pids()


def test_each_names_the_element_and_keeps_its_exception():
    with pytest.raises(StageFailed, match=r"Each\(<lambda>\).*at element 1") as caught:
        ChainReducer([Each(lambda n: 1 / n, workers=1)], sum, ([1, 0],)).run()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(StageFailed, match=r"timed out.*at element 0"):
        ChainReducer([Each(time.sleep, timeout=0.1)], list, ([600],)).run()
