import threading

import pytest
from maggma import stores as maggma

from prefect_builders.dataflow import StoreReader
from prefect_builders.dataflow.graph import Graph
from prefect_builders.dataflow.scheduler import Scheduler
from prefect_builders.dataflow.shared_stores import SharedStores
from prefect_builders.stores import JSONStore, MemoryStore


class OwnClose(MemoryStore):
    def close(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", ["mongo", "sqlite", "json"])
def test_a_node_that_closes_a_store_does_not_cut_off_the_one_beside_it(kind, request, tmp_path):
    if kind == "json":
        store = JSONStore(tmp_path / "t.json", read_only=False, key="k")
    else:
        store = request.getfixturevalue(kind)("shared", key="k")
    store.update([{"k": k} for k in range(2500)])
    slow, quick = StoreReader("slow", store), StoreReader("quick", store)
    shared = SharedStores([slow, quick])
    assert not shared.must_take_turns("slow", "quick")
    with shared.used_by(slow):
        next(documents := store.query())
        with shared.used_by(quick):
            assert "close" not in vars(store)
            store.close()
        assert len(list(documents)) == 2499


def test_the_last_node_to_end_closes_the_store(mongo):
    store = mongo("shared", key="k")
    nodes = [StoreReader(name, store) for name in "ab"]
    with SharedStores(nodes).used_by(nodes[0]):
        client = store._collection.database.client
    with pytest.raises(Exception, match="after close"):
        client.list_database_names()


def test_nodes_take_turns_on_a_store_that_cannot_be_kept_open():
    theirs, own = maggma.MemoryStore(), OwnClose()
    stores = [theirs, theirs, maggma.AliasingStore(theirs, {}), own, own, maggma.MemoryStore()]
    shared = SharedStores(map(StoreReader, "abcdef", stores))
    turns = {a + b for a in "abcdef" for b in "abcdef" if a < b and shared.must_take_turns(a, b)}
    assert turns == {"ab", "ac", "bc", "de"}


def test_a_node_that_waits_for_its_turn_holds_up_no_other():
    events, meeting = [], threading.Barrier(2)

    def visit(name):
        if name != "b":
            meeting.wait(60)
        events.append(name)

    steps = Scheduler(Graph("abc"), visit, 2, lambda *pair: set(pair) == {"a", "b"}).run()
    assert [step.state for step in steps.values()] == ["done"] * 3
    assert events.index("a") < events.index("b")
