"""What a run tells Prefect: the target's status page, the summary, its states and its event."""

import re
import threading
from contextlib import closing

import pytest

from prefect_builders import CopyBuilder, MapBuilder, builder_flow, pipeline_flow
from prefect_builders.stores import EnvSecret, MongoStore
from prefect_builders.tasks.logs import PER_MINUTE
from tests.support.operating import Api, poll, unique
from tests.support.pages import page, run_of, summary
from tests.support.runs import task_runs
from tests.support.servers import wait_for
from tests.support.shop import ChunkedDouble, Double, Multiply, docs

QUICK = {"workers": 1, "retries": 0}


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def pair(sqlite):
    source = sqlite("source", key="k")
    source.update(docs())
    return source, sqlite(unique("target"), key="k")


def ended_tasks(api, run, count):
    found = api.post("task_runs/filter", flow_runs={"id": {"any_": [run]}})
    ended = {task["name"]: task["state_name"] for task in found if task["end_time"]}
    return len(ended) >= count and ended


def labels(api, builder, count):
    """Whether each of a builder's runs was ok, had changed something, and was ready."""
    resource = {"id": [f"prefect-builders.builder.{builder}"]}

    def events():
        found = api.post("events/filter", filter={"resource": resource, "order": "ASC"})["events"]
        return len(found) == count and found

    names = [f"prefect-builders.{name}" for name in ("ok", "changed", "ready")]
    return [tuple(each["resource"][name] == "true" for name in names) for each in poll(events)]


def test_the_page_follows_runs_and_looks(api, pair):
    source, target = pair
    flow = builder_flow(Multiply(source, target), **QUICK)
    assert flow(plan_only=True).to_build == 6
    assert page(api, target).startswith("## Not fresh: 6 stale")
    assert not target.exists()

    state = flow(return_state=True)
    assert api.state(run_of(state))["message"].startswith("Multiply: 6 built")
    assert api.get(f"flow_runs/{run_of(state)}")["parameters"].keys().isdisjoint({"multiplier"})
    [fresh_at] = re.findall(r"^## Fresh\n.*?as of (.+? UTC)", page(api, target), re.DOTALL)

    state = flow(multiplier=5, query={"k": {"$lt": 2}}, return_state=True)
    assert page(api, target).startswith("## Not fresh: 2 stale")
    assert f"UTC | {fresh_at} | " in page(api, target)
    assert "` 5 ` (the code has ` 2 `)" in summary(api, state)
    assert re.search(r'query \| ` {"k": ?{"\$lt": ?2}} `', summary(api, state))

    state = flow(query={"kk": 1}, return_state=True)
    assert "matches no document" in state.message
    assert "Did you mean 'k'?" in summary(api, state)
    assert page(api, target).startswith("## Not fresh: 2 stale")


def test_a_failure_is_placed_and_holds_followers_back_until_a_run_ends_well(api, pair, sqlite):
    (source, target), last, name = pair, sqlite(unique("last"), key="k"), unique("Ratio")

    def ratio(doc):
        return {"a": 1 / (doc["a"] - 1)}

    builders = [MapBuilder.from_function(ratio, *pair, name=name), CopyBuilder(target, last)]
    state = pipeline_flow(builders, chunks=1, **QUICK)(return_state=True)
    place = f"test_status_page.py:{ratio.__code__.co_firstlineno + 1}"
    assert f"({place}, chunk 1/1)" in state.message
    assert f"| ` {place} ` | ` {name} ` | ` 1/1 ` |" in summary(api, state)
    assert f"| ` {name} ` | failed | 5 | 0 | 1 | 0 |" in summary(api, state)
    assert "| ` CopyBuilder ` | skipped |" in summary(api, state)
    assert page(api, target).startswith("## Not fresh: 1 failed")
    assert "1 waiting on an upstream failure, waiting on an earlier step" in page(api, last)
    [subflow] = api.post("flow_runs/filter", flows={"name": {"any_": [name]}})
    tasks = poll(lambda: ended_tasks(api, subflow["id"], 4))
    assert (tasks["process_item 1/1"], tasks["update_targets 1/1"]) == ("Failed", "Completed")
    plans = pipeline_flow(builders)(plan_only=True)
    assert (plans[name].unchanged, last.exists()) == (5, False)

    source.remove_docs({"k": 0})
    flow = builder_flow(builders[0], **QUICK)
    flow(), flow()
    source.remove_docs({"k": 1})
    assert (flow().deleted, labels(api, name, 4)[2:]) == (1, [(True, False, False), (True,) * 3])


def test_what_a_failed_run_wrote_is_announced_by_the_next_good_one(api, pair, calls):
    class Unlucky(CopyBuilder):
        name = unique("Unlucky")

        def finalize(self):
            assert calls.add("finalize") > 1

    flow = builder_flow(Unlucky(*pair), **QUICK)
    assert (flow(return_state=True).is_failed(), flow(plan_only=True).to_build) == (True, 0)
    assert (flow().built, labels(api, Unlucky.name, 1)) == (0, [(True, False, True)])


@pytest.mark.parametrize("kind", [Double, ChunkedDouble])
def test_a_hand_written_builders_unwritten_items_are_counted(api, pair, kind):
    def refuse(step, value):
        if (step, value) == ("process", 4):
            raise ValueError("no")

    flow = builder_flow(kind(*pair, hook=refuse, chunk_size=3), chunks=1, **QUICK)
    state = flow(return_state=True)
    assert "3 built, 0 unchanged, 1 failed, 2 not reached" in state.message
    assert re.search(r"` chunk \S+: ValueError: no.* ` test_status_page.py:", summary(api, state))


def test_cancel_shows_in_the_chunks_the_logs_and_the_page(api, pair, tmp_path):
    name, held = unique("Held"), tmp_path / "held"

    def hold(doc):
        if doc["k"] == 5:
            held.touch()
            threading.Event().wait()
        return {}

    def cancel():
        wait_for(held.exists)
        [run] = api.post("flow_runs/filter", flows={"name": {"any_": [name]}})
        api.set_state(run["id"], "CANCELLING", "Cancelling")

    threading.Thread(target=cancel, daemon=True).start()
    flow = builder_flow(MapBuilder.from_function(hold, *pair, name=name), chunks=2, **QUICK)
    state = flow(return_state=True)
    built = f"with {pair[1].count()} built"
    assert (state.name, state.message) == ("Cancelled", f"the run was cancelled, {built}")
    stopped = poll(lambda: task_runs(api.server, state, 1).get("process_item 2/2"))
    assert stopped["state_name"] == "Cancelled"
    assert page(api, pair[1]).startswith("## Not known: the last run was cancelled")
    logs = poll(lambda: built in (text := "\n".join(api.logs(run_of(state)))) and text)
    assert "6 to build, in 2 chunks (6 new, 0 unchanged)" in logs


def test_builders_that_share_a_target_share_its_page(api, pair):
    bad = MapBuilder.from_function(
        lambda doc: 1 / 0, *pair, name="bad", query={"k": 0}, shares_target=True
    )
    good = CopyBuilder(*pair, query={"k": {"$gt": 0}}, shares_target=True)
    for builder in (bad, good):
        builder_flow(builder, **QUICK)(return_state=True)
    assert page(api, pair[1]).startswith("## 1 of its 2 builders")
    assert "| ` bad ` | Not fresh" in page(api, pair[1])


def test_a_login_that_fails_reaches_the_same_page(api, pair, mongod, database, monkeypatch):
    monkeypatch.setenv("TARGET_URI", f"mongodb://{mongod.host}:{mongod.port}")

    def run():
        target = MongoStore(database, pair[1].collection_name, uri=EnvSecret("TARGET_URI"), key="k")
        builder_flow(CopyBuilder(pair[0], target, name=database), **QUICK)(return_state=True)
        return page(api, target)

    assert run().startswith("## Fresh")
    monkeypatch.setenv("TARGET_URI", f"mongodb://ann:wrong-word@{mongod.host}:{mongod.port}")
    assert (refused := run()).startswith("## Not known: its stores could not be checked")
    assert "wrong-word" not in refused
    monkeypatch.delenv("TARGET_URI")
    assert "TARGET_URI is not set" in run()


def test_a_chatty_builder_stays_within_clouds_rate_of_logs(api, pair):
    def chatter(step, value):
        for n in range(1_000 * (step == "finalize")):
            builder.logger.info("line %d", n)
            builder.logger.warning("warning %d", n)

    builder = Double(*pair, hook=chatter)
    run = run_of(builder_flow(builder, **QUICK)(return_state=True))

    def count(**more):
        found = {"flow_run_id": {"any_": [run]}, **more}
        pages = (api.post("logs/filter", logs=found, offset=n) for n in (0, 200, 400))
        return sum(map(len, pages))

    poll(lambda: count(text={"query": '"6 built"'}))
    assert PER_MINUTE["warnings and errors"] < count() < 500


def test_a_failed_check_is_on_the_pages_of_its_target_and_of_the_next(api, pair, sqlite):
    def enough(target):
        assert target.count() > 6, "too few"

    last = sqlite(unique("last"), key="k")
    flow = builder_flow(Multiply(*pair, checks=[enough, lambda target: True]), **QUICK)
    state = flow(return_state=True)
    assert state.is_failed()
    assert re.search(r"enough.*too few.*\n.*lambda.*passed", summary(api, state))
    assert page(api, pair[1]).startswith("## Not fresh: a check failed")
    flow(plan_only=True)
    assert page(api, pair[1]).startswith("## Not fresh: a check failed")
    assert builder_flow(CopyBuilder(pair[1], last), **QUICK)(return_state=True).is_failed()
    assert page(api, last).startswith("## Not fresh: 6 stale, waiting on an upstream check")
