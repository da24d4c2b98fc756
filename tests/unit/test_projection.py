import pytest

from prefect_builders import ConfigurationError, ProjectionBuilder
from tests.support.shop import DAY, THEN, Multiply, column, contents, docs, edit


@pytest.fixture
def stores(any_store):
    left, right = any_store("left", key="k"), any_store("right", key="id")
    left.update(docs(3))
    right.update([{"id": k, "p": {"q": -k}, "last_updated": THEN + DAY} for k in (2, 3)])
    return [left, right], any_store("joined", key="key")


def test_joins_by_key_and_follows_every_source(stores):
    (left, right), target = stores
    builder = ProjectionBuilder(*stores, [["a"], {"b": "p.q"}], delete_orphans=True)
    assert builder.run().built == 4
    joined = {"key": 2, "a": 3, "b": -2, "last_updated": THEN + DAY, "state": "successful"}
    assert contents(target)[2] == joined
    edit(left, 0, a=7)
    right.remove_docs({"id": 2})
    assert builder.run().built == 2
    assert "b" not in target.query_one({"key": 2})
    left.remove_docs({"k": 1})
    report = builder.run()
    assert (report.built, report.deleted) == (0, 1)


def test_a_builders_state_does_not_hide_the_datas(stores, any_store):
    (left, _), target = stores
    edit(left, 0, state="Ohio")
    Multiply(left, doubled := any_store("doubled", key="k")).run()
    ProjectionBuilder([left, doubled], target, query_by_key=[0, 1]).run()
    assert column(target, "state") == {0: "Ohio", 1: "successful"}
    assert column(target, "a") == {0: 2, 1: 4}


def test_a_mistyped_source_cannot_strip_its_fields(stores, any_store):
    (left, _), target = stores
    ProjectionBuilder(*stores, name="joined").run()
    with pytest.raises(ConfigurationError, match="Check its name"):
        ProjectionBuilder([left, any_store("rihgt", key="id")], target, name="joined").run()
    with pytest.raises(ConfigurationError, match="each of the 2 sources"):
        ProjectionBuilder(*stores, ["a", "b"])


def test_maggmas_process_item_is_refused(stores):
    class Ported(ProjectionBuilder):
        def process_item(self, items):
            return [doc | {"seen": True} for doc in super().process_item(items)]

    with pytest.raises(ConfigurationError, match="Override unary_function"):
        Ported(*stores)
