"""The query that finds a group's members agrees with the key that forms the group."""

from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_builders.incremental.group_key import group_criteria
from prefect_builders.incremental.lineages.groups import key_function
from tests.support.shop import THEN

PATHS = ["a", "a.0", "a.1", "a.b", "a.0.b", "a.b.0", "a.0.0", "a.b.b"]
VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 1.0, 1.5, float("nan"), True, "x", "", THEN]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("b0"), inner),
    max_leaves=4,
)


def test_a_groups_query_finds_every_member(store):
    source = store("source", key="k")

    @settings(max_examples=100)
    @given(st.lists(VALUES, min_size=1, max_size=4))
    def check(values):
        source.remove_docs({})
        source.update([{"k": -1}, *({"k": k, "a": a} for k, a in enumerate(values))])
        for path in PATHS:
            for document in source.query():
                group = key_function((path,), "id")(document)
                criteria = group_criteria([path], "id", [group])
                assert source.count({"k": document["k"], **criteria}), (path, document)

    check()
