from hypothesis import given
from hypothesis import strategies as st

from prefect_builders import grouper
from prefect_builders.incremental.streams import with_twins


@given(st.lists(st.integers(0, 8)).map(sorted), st.integers(1, 5))
def test_twins_are_found_wherever_the_pages_end(keys, size):
    pages = grouper(((key, 1) for key in keys), size)
    found = with_twins(pages, lambda twins: [(twins[0][0], len(twins))])
    assert list(found) == [(key, keys.count(key)) for key in sorted(set(keys))]


def test_true_is_no_twin_of_one():
    assert len(list(with_twins([[(1,), (1.0,), (True,)]], lambda twins: twins[:1]))) == 2


def test_columns_are_the_same_with_and_without_an_index(any_store):
    store = any_store("rows", key="k")
    store.update([{"k": 2, "m": {"a": "x"}}, {"k": "1", "m": {"a": "x"}}, {"k": 1}])
    for _ in range(2):
        assert list(store.columns(["k", "m.a"])) == [[[1, 2, "1"], [None, "x", "x"]]]
        store.prepare(["k", "m.a"])
