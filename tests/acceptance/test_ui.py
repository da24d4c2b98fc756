"""A colleague runs, watches and retries a deployment in the Prefect UI, in headless Chromium."""

import os
import re
import shutil
import sys
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect, sync_playwright

from prefect_builders import MongoDBCredentials, builder_flow, deploy
from prefect_builders.loading.files import load
from prefect_builders.stores import BlockSecret
from tests.support.operating import Api, Project, poll, pool_worker
from tests.support.pages import summary_card

HOSTILE = [
    "<img src=x onerror=alert(1)> <b>bold</b> &amp;",
    "[link](http://127.0.0.1:9/x) ![image](/x.png) http://127.0.0.1:9/bare",
    "a | b `c` ``d`` **e** # f",
]
TYPED_BLOCK = "block_types/slug/mongodb-credentials/block_documents/name/typed"
ATTEMPTS = 4
expect.set_options(timeout=30_000)


@pytest.fixture
def api(prefect):
    with closing(Api(prefect)) as api:
        yield api


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return Project(tmp_path, name="Multiply")


@contextmanager
def browse(server):
    """A page that can reach nothing beyond this machine."""
    if not (chromium := shutil.which("chromium")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs chromium on PATH")
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        flags += ["--disable-3d-apis"]  # without a GPU, a run's graph would take every core
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(base_url=server.url, viewport={"width": 1280, "height": 860})
        page.add_locator_handler(page.get_by_role("button", name="Skip"), lambda skip: skip.click())
        yield page
        browser.close()


def fill_form(page, deployment, multiplier=None, query=None, retry_failed=None):
    page.goto(f"/v2/deployments/deployment/{deployment}")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name=re.compile("custom run", re.IGNORECASE)).click()
    expect(page.get_by_text("What to multiply by.")).to_be_visible()
    expect(page.get_by_text('such as {"type": "fruit"}')).to_be_visible()
    if multiplier:
        page.get_by_role("spinbutton", name="multiplier").press_sequentially(str(multiplier))
    if query:
        page.locator(".cm-content").first.press_sequentially(query)
    if retry_failed:
        page.get_by_label("Select retry_failed").click()
        page.get_by_role("option", name=retry_failed).click()


def press(page, button, endpoint):
    """Press a button, and return the server's answer, or None if it is worth another try.

    Prefect's page now and then sends nothing, and its server answers 503 while its SQLite
    file is busy. Once a request has left, this waits for its end, so none is sent twice.
    """
    try:
        with page.expect_request(f"**/{endpoint}", timeout=15_000) as sent:
            page.get_by_role("button", name=button).press("Enter")
    except BrowserTimeout:
        return None
    response = sent.value.response()
    if response is None or response.status == 503:
        return None
    assert response.ok, response.text()
    return response.json()


def submit(page, deployment, folder, **fields):
    for _ in range(ATTEMPTS):
        fill_form(page, deployment, **fields)
        page.screenshot(path=folder / "form.png", full_page=True)
        if run := press(page, "Submit", "create_flow_run"):
            return run["id"]
    pytest.fail(f"The form made no run. The page says: {page.locator('body').inner_text()}")


def retry(page, run):
    for _ in range(ATTEMPTS):
        page.goto(f"/v2/runs/flow-run/{run}")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name="Retry").click()
        if press(page, "Retry", "set_state"):
            page.goto("about:blank")
            return
    pytest.fail(f"The run was not retried. The page says: {page.locator('body').inner_text()}")


def see_summary(page, run, built, failed, same=0):
    page.goto(f"/v2/runs/flow-run/{run}?tab=Artifacts")
    expect(page.get_by_role("link", name=re.compile("^PROGRESS")).first).to_be_visible()
    page.get_by_role("link", name=re.compile("multiply-summary")).first.click()
    counts = page.get_by_role("table").filter(has_text="items a second")
    heading, numbers = ("built same", f"{built} {same}") if same else ("built", built)
    expect(counts).to_contain_text(f"{heading} unchanged failed deleted", use_inner_text=True)
    expect(counts.get_by_role("row", name=re.compile(f"^{numbers} 0 {failed} 0 "))).to_be_visible()


def test_change_the_multiplier_see_the_summary_and_retry_one_chunk(api, project, tmp_path):
    pool = api.pool()
    settings = {"source": project.fill().code, "chunks": 4, "workers": 2, "retries": 0}
    [made] = deploy("shop.py", pool=pool, **settings)
    with pool_worker(api.server, pool, tmp_path), browse(api.server) as page:
        api.completes(run := submit(page, made.id, tmp_path, multiplier=5))
        assert project.built() == {k: 5 * k for k in range(12)}
        see_summary(page, run, built=12, failed=0)

        (tmp_path / "fail-7").touch()
        code = project.code / "shop.py"  # the form was deployed before this edit
        code.write_text(code.read_text().replace("multiplier: int = 2", "multiplier: int = 3"))
        run = submit(page, made.id, tmp_path, query='{"k": {"$gte": 0}}', retry_failed="true")
        sent = api.get(f"flow_runs/{run}")["parameters"]
        assert (sent["query"], sent["retry_failed"]) == ({"k": {"$gte": 0}}, True)
        assert api.ending(run)["type"] == "FAILED"
        see_summary(page, run, built=11, failed=1, same=1)  # 0 times anything is 0
        expect(page.get_by_role("row", name="7 ValueError: no price")).to_be_visible()
        page.screenshot(path=tmp_path / "summary.png")
        page.goto(f"/v2/deployments/deployment/{made.id}?tab=Description")
        page.get_by_role("link", name="doubled").first.click()
        expect(page).to_have_url(re.compile("/v2/artifacts"))
        expect(page.get_by_text("Not fresh: 1 failed").first).to_be_visible()
        page.screenshot(path=tmp_path / "statuses.png")
        page.goto(f"/v2/runs/flow-run/{run}?tab=Artifacts")
        page.get_by_role("link", name=re.compile("status-doubled")).first.click()
        expect(page.get_by_role("heading", name="Not fresh: 1 failed")).to_be_visible()
        page.screenshot(path=tmp_path / "status.png")

        (tmp_path / "fail-7").unlink()
        project.keys_seen()
        retry(page, run)
        poll(lambda: api.get(f"flow_runs/{run}")["run_count"] == 2)
        api.completes(run)
        page.goto(f"/v2/runs/flow-run/{run}?tab=TaskRuns")
        expect(page.get_by_text("process_item 1/1").first).to_be_visible()
        page.screenshot(path=tmp_path / "retried.png")
        page.goto(f"/v2/runs/flow-run/{run}?tab=Artifacts")
        expect(page.get_by_text("attempt 2: 1 built")).to_be_visible()
        expect(page.get_by_text("Earlier attempt. Summary")).to_be_visible()
        expect(page.get_by_text("Not fresh")).to_be_hidden()
        page.screenshot(path=tmp_path / "cards.png", full_page=True)
    assert project.keys_seen() == [7]
    assert project.built() == {k: 3 * k for k in range(12)}


def test_find_a_deployment_by_its_collection_and_save_credentials(api, project, tmp_path):
    MongoDBCredentials.register_type_and_schema()
    pool, other = api.pool(), Project(tmp_path / "other")
    deploy("shop.py", pool=pool, source=project.code)
    deploy("shop.py:shuffled", pool=pool, source=other.code)
    with browse(api.server) as page:
        page.goto("/v2/deployments")
        expect(page.get_by_role("link", name="shop-shuffled")).to_be_visible()
        page.screenshot(path=tmp_path / "list.png")
        page.get_by_text("Filter by tags").or_(page.get_by_placeholder("Filter by tags")).click()
        page.keyboard.type("doubled\n")
        page.keyboard.press("Escape")
        expect(page.get_by_role("link", name="shop-shuffled")).to_be_hidden()
        page.get_by_role("link", name="shop", exact=True).click()
        page.get_by_role("tab", name="Description").click()
        expect(page.get_by_text("reads shop.db:items and writes shop.db:doubled")).to_be_visible()
        expect(page.get_by_text("What to multiply by.")).to_be_visible()
        page.screenshot(path=tmp_path / "description.png")

        page.goto("/v2/blocks/catalog/mongodb-credentials/create")
        page.get_by_label("Name", exact=True).press_sequentially("typed")
        page.get_by_label("Host").press_sequentially("mongodb://ann:pasted-word@db")
        page.get_by_label("Password (Optional)").press_sequentially("typed-word")
        page.screenshot(path=tmp_path / "block.png", full_page=True)
        page.get_by_role("button", name=re.compile("Save|Create")).press("Enter")
        expect(page.get_by_text("Paste this snippet")).to_be_visible()
        assert "-word" not in page.get_by_role("main").inner_text()
    saved = api.get(TYPED_BLOCK)
    assert "-word" not in str(saved)
    assert BlockSecret("mongodb-credentials/typed").resolve().keys() == {"host", "password"}
    typed = {"schema": saved["block_schema"]["fields"], "values": {"host": "mongodb://a:b@db"}}
    assert not api.post("ui/schemas/validate", **typed)["valid"]  # for a UI that asks


def test_keys_and_errors_stay_text_in_both_uis(api, project):
    texts = [*HOSTILE, r"x \| <b>y</b> \\| **z** \ ".strip()]
    project.fill([{"k": text, "n": 1, "error": text, "last_updated": 1} for text in texts])
    flow = builder_flow(load(str(project.code / "shop.py")), workers=1, chunks=1, retries=0)
    run = str(flow(return_state=True).state_details.flow_run_id)
    summary = summary_card(api, run)["id"]
    with browse(api.server) as page:
        for ui in ("", "/v2"):
            page.goto(f"{ui}/artifacts/artifact/{summary}")
            failures = page.locator("table", has_text="ValueError")
            expect(failures.locator("td > code")).to_have_count(5 * len(texts))
            for text in [*map(repr, HOSTILE), *(f"ValueError: {text}" for text in HOSTILE)]:
                expect(failures.get_by_text(text, exact=True)).to_be_visible()
            assert page.locator("td :not(code)").count() == 0


def test_logs_do_not_grow_with_the_documents(api, tmp_path):
    def lines_logged(documents):
        project = Project(tmp_path / str(documents))
        project.fill([{"k": k, "n": k, "last_updated": 1} for k in range(documents)])
        flow = builder_flow(load(str(project.code / "shop.py")), workers=1, chunks=2)
        run = str(flow(return_state=True).state_details.flow_run_id)
        # The flow's own ending comes after its summary, and after those of its six tasks.
        poll(lambda: sum("Finished in state" in line for line in api.logs(run)) >= 7)
        [event] = poll(lambda: api.events(project.name))
        assert event["built"] == documents
        return len(api.logs(run))

    assert lines_logged(10) == lines_logged(2_000)
