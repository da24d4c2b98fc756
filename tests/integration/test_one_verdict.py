"""After any run, the status page, `status` and the run's event give the same verdict."""

import json
import random
import sys
from contextlib import closing

import pytest

from prefect_builders import CopyBuilder, builder_flow, deploy, pipeline_flow
from prefect_builders.engine.inspection import status as gathering
from prefect_builders.engine.inspection.status import status_of, statuses_of
from prefect_builders.flows.assets import asset_of
from prefect_builders.stores import JSONStore, MemoryStore, SQLiteStore
from tests.support.operating import Api, Project, poll, pool_worker, unique
from tests.support.pages import events_of, heading, latest_page, page, run_of, summary_card
from tests.support.shop import DAY, THEN, Double, Multiply, column, docs, edit

QUICK = {"workers": 1, "chunks": 1, "retries": 0}
OPTIONS = [
    {},
    {},
    {"full": True},
    {"limit": 1},
    {"query": {"k": 1}},
    {"query": {"kk": 1}},
    {"query": {"k": {"$nonsense": 1}}},
    {"plan_only": True},
]


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def stores(sqlite):
    source = sqlite("source", key="k")
    source.update(docs())
    return source, sqlite(unique("middle"), key="k"), sqlite(unique("last"), key="k")


@pytest.mark.parametrize("seed", range(2))
def test_the_page_the_command_and_the_event_agree(api, stores, seed):
    source, middle, last = stores
    chance = random.Random(seed)
    first = Multiply(source, middle, name=unique("first"))
    second = CopyBuilder(middle, last, name=unique("second"))
    builders = {first.name: first, second.name: second}
    alone = builder_flow(first, **QUICK)
    both = pipeline_flow([first, second], **QUICK)
    both()
    for day in range(1, 8):
        key = chance.randrange(6)
        change = chance.choice(["nothing", "edit", "break", "remove", "mend"])
        dated = {"last_updated": THEN + day * DAY}
        if change == "remove":
            source.remove_docs({"k": key})
        elif change == "mend":
            source.update([doc | dated for doc in docs()])
        elif change != "nothing":
            source.update({"k": key, "a": day if change == "edit" else None, **dated})
        options = chance.choice(OPTIONS)
        ran = [first, second]
        if chance.random() < 0.4:
            options = options | {"multiplier": chance.choice([2, 5])}
            ran = [first]
        flow = both if second in ran else alone
        state = flow(**options, return_state=True)

        statuses = statuses_of(builders, lambda name: {first.name} - {name})
        for builder in ran:
            assert heading(api, builder.target) == statuses[builder.name].verdict, (day, options)
        if statuses[first.name].fresh:
            assert column(middle, "a") == {k: 2 * a for k, a in column(source, "a").items()}
        if statuses[second.name].fresh:
            assert column(last, "a") == column(middle, "a")
        if "plan_only" not in options and "nonsense" not in str(options):
            event = event_of_run(api, run_of(state))
            expected = next((s for b in ran if not (s := statuses[b.name]).fresh), None)
            assert event["resource"]["prefect-builders.fresh"] == str(not expected).lower()
            assert event["payload"]["verdict"] == (expected.verdict if expected else "Fresh")


def event_of_run(api, run):
    def arrived():
        related = {"id": [f"prefect.flow-run.{run}"]}
        wanted = {"related": related, "event": {"name": ["prefect-builders.run.finished"]}}
        return api.post("events/filter", filter=wanted)["events"]

    return poll(arrived)[0]


def test_custom_runs_are_judged_by_the_code_and_only_they_plan_again(api, stores, monkeypatch):
    source, target, _ = stores
    plans, planned = [], gathering.planned
    monkeypatch.setattr(gathering, "planned", lambda *given: plans.append(1) or planned(*given))
    flow = builder_flow(Multiply(source, target), **QUICK)
    flow()
    built = f"{status_of(Multiply(source, target)).last_built:%Y-%m-%d %H:%M:%S} UTC |"
    plans.clear()
    flow()
    assert (heading(api, target), plans) == ("Fresh", [])
    assert built + "\n" in page(api, target)
    assert "Edits made after that time are not seen" in page(api, target)

    for mistyped in ({"kk": 1}, {"k": {"$nonsense": 1}}):
        flow(query=mistyped, return_state=True)
        assert heading(api, target) == "Fresh"
    for _ in range(2):
        flow(multiplier=5)
        assert heading(api, target) == "Not fresh: 6 stale"
    state = flow(return_state=True)
    why = "| 6 | The builder changed: ` parameter multiplier (was 5, is 2) ` |"
    assert why in summary_card(api, run_of(state))["data"]


def test_a_target_downstream_of_a_run_with_a_query_waits(api, stores):
    source, middle, last = stores
    flow = pipeline_flow([Multiply(source, middle), CopyBuilder(middle, last)], **QUICK)
    flow(query={"k": 1})
    assert heading(api, middle) == "Not fresh: 5 stale"
    assert heading(api, last) == "Not fresh: waiting on an earlier step"
    assert "` waiting on Multiply `" in page(api, last)


def test_a_hand_written_builder_stays_fresh_after_a_mistyped_query(api, stores):
    builder = Double(*stores[:2])
    flow = builder_flow(builder, **QUICK)
    for options in ({}, {"query": {"kk": 1}}, {"query": {"k": {"$no": 1}}}, {"plan_only": True}):
        flow(**options, return_state=True)
        assert heading(api, builder.target) == status_of(builder).verdict == "Fresh"


def test_a_page_of_format_1_opens(api, stores):
    source, target, _ = stores
    flow = builder_flow(CopyBuilder(source, target, name="copy"), **QUICK)
    flow(plan_only=True)
    then = "2026-01-02 03:04:05 UTC"
    row = json.dumps({"verdict": "Fresh", "as_of": then, "last_fresh": then})
    old = {"type": "markdown", "data": "## Fresh", "metadata_": {"1:copy": row, "1:other": row}}
    api.post("artifacts/", key=latest_page(api, target)["key"], **old)

    flow(plan_only=True)
    assert heading(api, target) == "1 of its 2 builders are fresh"
    assert f"| ` other ` | Fresh | {then} | {then} | not recorded |" in page(api, target)
    assert f"UTC | {then} | not recorded |\n| ` other `" in page(api, target)


def test_names_without_latin_letters_can_be_told_apart(api, stores, sqlite):
    keys = set()
    for name in ("注文", "Заказы"):
        flow = builder_flow(CopyBuilder(stores[0], sqlite(name, key="k"), name=name), **QUICK)
        cards = api.artifacts(run_of(flow(return_state=True)))
        named = [card for card in cards if card["key"]]
        assert [f"` {name} `" in card["description"] for card in named] == [True, True]
        keys |= {card["key"] for card in named}
    assert len(keys) == 4


def test_asset_events_link_each_target_to_its_sources(api, stores):
    source, middle, last = stores
    flow = pipeline_flow([Multiply(source, middle), CopyBuilder(middle, last)], **QUICK)
    flow()
    edit(source, 2, a=None)
    flow(return_state=True)
    keys = [f"sqlite://{source.path}/{store.collection_name}" for store in stores]

    made = events_of(api, keys[1], 2, "prefect.asset.materialization")
    assert [event["event"].rpartition(".")[2] for event in made] == ["succeeded", "failed"]
    assert [event["payload"]["verdict"] for event in made] == ["Fresh", "Not fresh: 1 failed"]
    assert made[0]["resource"]["prefect.resource.name"] == middle.name
    for upstream, event in zip(keys, [made[0], *events_of(api, keys[2])], strict=False):
        related = [each for each in event["related"] if each["prefect.resource.role"] == "asset"]
        assert [each["prefect.resource.id"] for each in related] == [upstream]
    assert events_of(api, keys[0])[0]["event"] == "prefect.asset.referenced"


def test_every_store_has_an_asset_key_of_its_own(tmp_path):
    names = ["a b", "a_b", "a?b", "注文", "x" * 600, "x" * 601]
    stores = [SQLiteStore(tmp_path / "a.db", name) for name in names]
    stores += [MemoryStore("a b"), JSONStore([tmp_path / "a.json", tmp_path / "b.json"])]
    assert len({asset_of(store).key for store in stores}) == len(stores)


PIPELINE = """
from prefect_builders import CopyBuilder

__builders__ = [__builder__, CopyBuilder(store("doubled"), store("{last}"))]
"""


def test_a_deployment_through_a_retry_an_old_form_and_a_broken_file(api, tmp_path, monkeypatch):
    last = unique("last")
    project = Project(tmp_path, extra=PIPELINE.format(last=last)).fill()
    monkeypatch.chdir(project.code)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    pool, code = api.pool(), project.code / "shop.py"
    [pipeline] = deploy("shop.py:__builders__", pool=pool, **QUICK)
    [single] = deploy("shop.py:__builder__", pool=pool, **QUICK)
    (tmp_path / "fail-7").touch()
    with pool_worker(api.server, pool, tmp_path), closing(project.store(last)) as target:
        run = api.start(pipeline.id)
        assert api.ending(run)["type"] == "FAILED"
        assert "waiting on an upstream failure" in heading(api, target)
        (tmp_path / "fail-7").unlink()
        api.set_state(run, "SCHEDULED", "AwaitingRetry")
        api.completes(run)
        ours = [card["description"] for card in api.artifacts(run) if card["key"]]
        assert sorted(card.partition(", as of")[0] for card in ours) == [
            "Earlier attempt. Summary: 11 built, 1 failed",
            "Fresh",
            "Fresh",
            "Summary, attempt 2: 13 built",
        ]

        code.write_text(code.read_text().replace("multiplier", "factor"))
        ending = api.ending(api.start(single.id, multiplier=5))
        assert "has no parameter multiplier" in ending["message"]
        assert (ending["type"], "deploy again" in ending["message"]) == ("FAILED", True)

        code.write_text(code.read_text() + "\nimport not_installed\n")
        assert api.ending(api.start(pipeline.id))["type"] == "CRASHED"
        assert heading(api, target) == "Not known: the last run could not load its file"
        assert "No module named 'not_installed'" in page(api, target)
