"""The tests that every `Store` must pass, as a source, as a sink and as a builder's state."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from typing import Any

import pytest

from prefect_builders import MapBuilder
from prefect_builders.stores import MemoryStore, Store
from prefect_builders.stores.documents.values import Document
from prefect_builders.testing.sink import SinkContract
from prefect_builders.testing.source import SourceContract


class StoreContract(SourceContract, SinkContract):
    """The tests that every `Store` must pass: those of a source, of a sink and of a state.

    Name the subclass `Test...`, and give it a fixture `store` that returns an empty store.
    """

    @pytest.fixture
    def source(self, store: Store) -> Store:
        return store

    @pytest.fixture
    def sink(self, store: Store) -> Store:
        return store

    def write(self, source: Any, document: Document) -> None:
        source.update([document])

    def remove(self, source: Any, key: Any) -> None:
        source.remove_docs({source.key: key})

    def read(self, sink: Any) -> Iterable[Document]:
        return list(sink.query())

    def test_it_answers_the_queries_that_marks_need(self, store: Store) -> None:
        store.connect()
        marks = [
            {"tag": f"3:{n}:ok", "from": [n, 9], "at": datetime(2020 + n, 1, 1)} for n in (0, 1)
        ]
        store.update([{store.key: n, "_build": mark} for n, mark in enumerate(marks)])

        def keys(criteria: Document) -> list[Any]:
            return sorted(document[store.key] for document in store.query(criteria))

        assert keys({"_build.tag": {"$regex": "^3:1:"}}) == [1]
        assert keys({"_build.from": {"$in": [0, 5]}}) == [0]
        assert keys({"_build.at": {"$lte": datetime(2020, 6, 1)}}) == [0]
        assert keys({"_build.orphaned": None}) == [0, 1]
        assert store.count({"_build.tag": {"$exists": True}}) == 2
        latest = store.query_one(properties=["_build.tag"], sort={"_build.at": -1})
        assert latest is not None
        assert latest["_build"]["tag"] == "3:1:ok"

    def test_siblings_are_separate_and_last(self, store: Store) -> None:
        store.connect()
        store.check_as_target()
        with closing(store.sibling("_one", "entry")) as one:
            one.update([{"entry": "a"}])
        with closing(store.sibling("_other", "entry")) as other:
            assert other.count() == 0
        store.close()
        store.connect()
        with closing(store.sibling("_one", "entry")) as one:
            assert one.count({"entry": "a"}) == 1
        assert store.count() == 0

    def test_one_of_several_conditional_writes_wins(self, store: Store) -> None:
        store.connect()
        assert store.replace_if({store.key: "lock", "turn": 0}, None)
        assert not store.replace_if({store.key: "lock", "turn": 0}, None)

        def take_turn(turn: int) -> bool:
            return store.replace_if({store.key: "lock", "turn": turn}, {"turn": 0})

        with ThreadPoolExecutor() as pool:
            wins = list(pool.map(take_turn, range(1, 9)))
        assert wins.count(True) == 1
        assert [document["turn"] for document in store.query()] == [wins.index(True) + 1]

    def test_it_remembers_a_failure_beside_a_good_document(self, store: Store) -> None:
        source = MemoryStore(key=store.key)
        source.update([{store.key: "a", "n": 1}])
        assert MapBuilder.from_function(_inverse, source, store).run().ok
        source.update([{store.key: "a", "n": 0}])
        assert MapBuilder.from_function(_inverse, source, store).run().failed == 1
        store.connect()
        failures = MapBuilder.from_function(_inverse, source, store).failures()
        assert [failure.key for failure in failures] == ["a"]
        assert [document["inverse"] for document in store.query()] == [1]


def _inverse(item: Document) -> Document:
    return {"inverse": 1 / item["n"]}
