"""What a watch tells Prefect while a long round is in progress, and when it is cancelled."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from datetime import UTC, datetime
from pathlib import Path

import pytest

from prefect_builders import CopyBuilder, MapBuilder, pipeline_flow
from prefect_builders.flows.watch import watch_flow
from prefect_builders.stores import JSONStore
from prefect_builders.watch import bulletins, progress
from tests.support.operating import Api, poll, unique
from tests.support.pages import events_of, heading, page
from tests.support.shop import docs


class Slow(MapBuilder):
    """The item 4 waits for as long as the file `hold` exists. One whose `a` is None fails."""

    def __init__(self, source, target, folder, **kwargs):
        self.folder = str(folder)
        super().__init__(source, target, untracked=["folder"], **kwargs)

    def unary_function(self, item):
        while item["k"] == 4 and os.access(Path(self.folder, "hold"), os.F_OK):
            threading.Event().wait(0.05)
        return {"a": item["a"] + 1}


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


def test_lag_progress_and_failures_show_during_a_round(api, sqlite, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "BEHIND_SECONDS", 2)
    monkeypatch.setattr(bulletins, "PERIOD_SECONDS", 2)
    source = JSONStore(tmp_path / "source.jsonl", read_only=False, key="k")  # which is polled
    middle, last = (sqlite(unique(name), key="k") for name in ("middle", "last"))
    source.update([doc | {"a": None} if doc["k"] == 1 else doc for doc in docs()])
    hold, name = tmp_path / "hold", unique("Slow")
    hold.touch()
    builders = [Slow(source, middle, tmp_path, name=name), CopyBuilder(middle, last)]
    flow = watch_flow(pipeline_flow(builders, workers=1, chunks=1, retries=0, name=name), poll=0.2)
    resource = f"prefect-builders.builder.{name}"

    def says(store, pattern):
        return poll(lambda: re.fullmatch(pattern, heading(api, store) or ""))

    with ThreadPoolExecutor() as threads:
        ended = threads.submit(copy_context().run, flow, return_state=True)
        [run] = poll(lambda: api.post("flow_runs/filter", flows={"name": {"any_": [name]}}))
        try:
            says(middle, r"Not fresh: \d+ s behind, 2 stale, 1 failed")
            assert "| 4 of 6 done | 3 | 1 |" in page(api, middle)
            assert "| ` 1 ` | ` TypeError" in page(api, middle)
            says(last, r"Not fresh: \d+ s behind, waiting on an earlier step")
            [failing] = events_of(api, resource, prefix="prefect-builders.watch.failing")
            assert failing["payload"]["failed"] == 1
            assert "done in this round, 1 failed\n  1: TypeError" in failing["payload"]["message"]
            assert not [each for each in api.events(name) if "ok" in each]  # no round has ended

            hold.unlink()
            source.update(docs()[1] | {"last_updated": datetime(2021, 1, 1)})
            says(middle, "Fresh")
            says(last, "Fresh")

            hold.touch()
            source.update(docs()[4] | {"a": 40, "last_updated": datetime(2021, 1, 1)})
            says(middle, r"Not fresh: \d+ s behind, 1 stale")
            says(last, "Not fresh: waiting on an earlier step")
            assert events_of(api, resource, prefix="prefect-builders.watch.behind")
        finally:
            cancelled_at = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
            api.set_state(run["id"], "CANCELLING", "Cancelling")
        assert ended.result().is_cancelled()
    assert heading(api, middle) == "Not known: its watch has ended"
    assert re.search(r"as of (.+? UTC)", page(api, middle))[1] >= cancelled_at
