import itertools
import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from prefect import Flow

from prefect_builders import ConfigurationError, MapBuilder, builder_flow
from prefect_builders.flows.chain import chain_flow
from prefect_builders.mapreduce import ChainReducer, MapReduceBuilder, StageFailed
from prefect_builders.stores import MemoryStore
from tests.support.runs import logs, task_runs
from tests.support.servers import wait_for
from tests.support.shop import ChunkedDouble, Double, Multiply, Sum, column, docs, edit

pytestmark = pytest.mark.usefixtures("prefect")


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs(12))
    return source, sqlite("target", key="k")


def test_a_template_on_every_store(any_store):
    source, target, sums = (any_store(name, key="k") for name in ("source", "target", "sums"))
    source.update(docs(50))
    flow = builder_flow(Multiply(source, target), workers=2)
    assert (isinstance(flow, Flow), flow.name, flow().built) == (True, "Multiply", 50)
    edit(source, 2, a=100, g=1)
    assert (flow().built, flow().chunks) == (1, 0)
    assert builder_flow(Sum(target, sums), workers=1)().built == 2
    assert column(sums, "sum", by="g") == {0: 1244, 1: 1500}


def test_tasks_have_readable_names(pair, prefect):
    state = builder_flow(Multiply(*pair), chunks=3)(return_state=True)
    chunks = [f"{task} {n}/3" for task in ("process_item", "update_targets") for n in (1, 2, 3)]
    assert set(task_runs(prefect, state, 8)) == {"prechunk", "finalize", *chunks}


@pytest.mark.parametrize("kind", [Double, ChunkedDouble])
def test_every_worker_is_used_and_finalize_runs_once(pair, calls, kind):
    def meet(step, value):
        if step == "process":
            calls.add("process")
            wait_for(lambda: len(calls.pids()) >= 2)
        elif step == "finalize":
            calls.add(f"finalize in {os.getpid()}")

    assert builder_flow(kind(*pair, hook=meet), workers=2)().built == 12
    assert calls.counts() == {"process": 12, f"finalize in {os.getpid()}": 1}
    assert len(calls.pids()) == 3
    assert column(pair[1], "a") == {k: 2 * k + 2 for k in range(12)}


def test_a_chunks_query_narrows_the_builders(pair):
    builder_flow(ChunkedDouble(*pair, query={"k": {"$lt": 5}}), chunks=3)()
    assert pair[1].distinct("k") == [0, 1, 2, 3, 4]


def test_the_builders_logger_reaches_prefect_from_every_process(pair, prefect):
    class Chatty(Double):
        def note(self, step, value):
            self.logger.info("100%% at %s", step)

    state = builder_flow(Chatty(*pair))(return_state=True)
    expected = {"100% at process", "100% at write", "100% at finalize"}
    assert wait_for(lambda: expected <= set(logs(prefect, state)))


def test_process_item_can_use_a_memory_store(pair):
    prices = MemoryStore(key="k")
    prices.update([{"k": k, "price": 10 * k} for k in range(12)])

    def priced(doc):
        return {"a": prices.query_one({"k": doc["k"]})["price"]}

    builder_flow(MapBuilder.from_function(priced, *pair))()
    assert column(pair[1], "a")[11] == 110


def test_a_builder_that_cannot_be_pickled_runs_in_one_process(pair):
    builder = Multiply(*pair)
    builder.local = threading.local()
    assert builder_flow(builder)().built == 12
    with pytest.raises(ConfigurationError, match="needs worker processes for a timeout"):
        builder_flow(builder, chunk_timeout=5)()


def test_a_connection_of_the_flows_thread_stays_in_it(pair):
    builder = MapBuilder.from_function(lambda d: {"a": db.execute("SELECT 7").fetchone()[0]}, *pair)
    with closing(sqlite3.connect(":memory:")) as db:
        assert builder_flow(builder)().built == 12


class OnTheClass(Double):
    rates = {}

    def get_items(self):
        self.rates.update({0: 10, 1: 20})
        return super().get_items()

    def process_item(self, item):
        return {"k": item["k"], "a": self.rates.get(item["g"])}


class Numbers(Double):
    def connect(self):
        self.ids = itertools.count()

    def process_item(self, item):
        return {"k": next(self.ids), "a": item["a"]}


class ClearsOnce(ChunkedDouble):
    cleared = False

    def update_targets(self, items):
        if not self.cleared:
            self.target.remove_docs({})
            self.cleared = True
        super().update_targets(items)


class UsesUp(Double):
    def get_items(self):
        self.bonus = 100
        return super().get_items()

    def process_item(self, item):
        result = {"k": item["k"], "a": getattr(self, "bonus", 0)}
        if hasattr(self, "bonus"):
            del self.bonus
        return result


@pytest.mark.parametrize("kind", [OnTheClass, Numbers, ClearsOnce, UsesUp])
def test_hidden_state_gives_the_serial_result(pair, sqlite, kind):
    builder_flow(kind(*pair, chunk_size=5), workers=2)()
    kind(pair[0], serial := sqlite("serial", key="k"), chunk_size=5).run()
    assert (column(pair[1], "a"), serial.count()) == (column(serial, "a"), 12)


def test_a_retry_in_one_process_starts_from_unaltered_items(pair, calls):
    class InPlace(Double):
        def process_item(self, item):
            item["a"] *= 2
            return item if item["k"] != 4 or calls.add("tried") > 1 else 1 / 0

    builder = InPlace(*pair)
    builder.local = threading.local()
    builder_flow(builder, retry_delay=0)()
    assert column(pair[1], "a") == {k: 2 * k + 2 for k in range(12)}


def test_a_slow_stretch_is_shared_out(pair, calls):
    pair[0].update(docs(400))

    def slow_start(doc):
        if doc["k"] < 100 and len(calls.pids()) < 2:
            calls.add(doc["k"])
            time.sleep(0.3)
        return {}

    report = builder_flow(MapBuilder.from_function(slow_start, *pair), workers=2)()
    assert (report.built, pair[1].count(), len(calls.pids())) == (400, 400, 2)
    assert report.chunks > 4


def test_a_prechunk_key_that_the_builder_lacks(pair):
    class Mistaken(Double):
        def prechunk(self, number_splits):
            yield {"qeury": {"k": 1}}

    with pytest.raises(ConfigurationError, match="the key 'qeury', but Mistaken has no such"):
        builder_flow(Mistaken(*pair))()
    assert pair[1].count() == 0


def test_get_items_returning_none_in_a_worker(pair):
    class Forgetful(ChunkedDouble):
        def get_items(self):
            self.source.query(self.query)

    with pytest.raises(ConfigurationError, match="get_items returned None"):
        builder_flow(Forgetful(*pair))()


def test_map_reduce_on_every_store(any_store):
    source, target = any_store("source", key="k"), any_store("target", key="g")
    source.update(docs())
    emit, total = lambda doc: [(doc["g"], doc["a"])], lambda g, values: {"sum": sum(values)}
    flow = builder_flow(MapReduceBuilder(source, target, [emit], total, timeout=30), workers=1)
    flow()
    edit(source, 2, a=100)
    report = flow()
    assert (report.mapped, report.built, column(target, "sum")) == (1, 1, {0: 106, 1: 12})


def test_a_chain_has_a_task_for_each_stage_and_retries(prefect, calls):
    def flaky(numbers):
        last = numbers.pop()
        return [last, *numbers] if calls.add("flaky") > 1 else 1 / 0

    chain = ChainReducer([sorted, flaky], tuple, ([3, 1, 2],))
    state = chain_flow(chain, retry_delay=0)(return_state=True)
    assert state.result() == (3, 1, 2)
    assert sorted(run["run_count"] for run in task_runs(prefect, state, 3).values()) == [1, 1, 2]
    with pytest.raises(StageFailed, match=r"stage 1 \(sum\)"):
        chain_flow(ChainReducer([], sum, ("ab",)), retries=0)()
