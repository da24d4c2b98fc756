"""The errors of real client libraries, from a loopback server that says to wait."""

import asyncio
import json
import threading
import urllib.error
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from prefect_builders import MapBuilder
from prefect_builders.calls import waits
from prefect_builders.stores import MemoryStore
from prefect_builders.throttling import pause_asked_by
from tests.support.shop import docs


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        refusals = self.server.refusals
        status, headers, body = refusals.pop() if refusals else (200, {}, {"data": []})
        data = json.dumps(body).encode()
        self.send_response(status)
        headers = {"Content-Type": "application/json", "Content-Length": len(data), **headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.refusals = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def with_openai(url):
    import openai

    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        client.chat.completions.create(model="any", messages=[])


def with_anthropic(url):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        client.messages.create(model="any", max_tokens=1, messages=[])


def with_httpx(url):
    import httpx

    httpx.post(url).raise_for_status()


def with_requests(url):
    import requests

    requests.post(url).raise_for_status()


def with_urllib(url):
    try:
        urllib.request.urlopen(url, b"").close()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def with_aiohttp(url):
    import aiohttp

    async def post():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.post(url)

    async def in_a_task_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(post())

    asyncio.run(in_a_task_group())


def with_botocore(url):
    import botocore.config
    import botocore.session

    client = botocore.session.get_session().create_client(
        "dynamodb",
        region_name="eu-west-1",
        endpoint_url=url,
        aws_access_key_id="none",
        aws_secret_access_key="none",
        config=botocore.config.Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )
    with closing(client):
        client.list_tables()


def pause_after(client, service, status, headers, body):
    service.refusals.append((status, headers, body))
    try:
        client(service.url)
    except Exception as error:  # noqa: BLE001
        pause = pause_asked_by(error)
        return pause and pause.seconds
    pytest.fail("the client raised no error")


@pytest.mark.parametrize(
    "client",
    [
        with_openai,
        with_anthropic,
        with_httpx,
        with_requests,
        with_urllib,
        with_aiohttp,
        with_botocore,
    ],
)
def test_status_429_asks_for_the_pause_in_its_header(client, service):
    assert pause_after(client, service, 429, {"Retry-After": "7"}, {}) == 7
    assert (
        pause_after(client, service, 429, {"Retry-After": "1", "retry-after-ms": "250"}, {}) == 0.25
    )
    assert pause_after(client, service, 429, {}, {}) == 1
    assert pause_after(client, service, 400, {"Retry-After": "7"}, {}) is None


def test_aws_throttles_with_status_400(service):
    assert pause_after(with_botocore, service, 400, {}, {"__type": "ThrottlingException"}) == 1
    assert pause_after(with_botocore, service, 400, {}, {"__type": "ValidationException"}) is None


def test_an_account_without_credit_does_not_wait(service):
    body = {"error": {"code": "insufficient_quota"}}
    assert pause_after(with_openai, service, 429, {}, body) is None


def builder_of(kind, url):
    def one(item):
        with_requests(url)
        return {}

    def batch(items):
        return [one(None)] * len(items)

    def batch_with_errors_in_place(items):
        try:
            return batch(items)
        except OSError as error:
            return [error] * len(items)

    class OwnProcessItem(MapBuilder):
        def unary_function(self, item):
            return one(item)

        def process_item(self, item):
            return super().process_item(item)

    stores = MemoryStore(key="k"), MemoryStore(key="k")
    stores[0].update(docs(4))
    if kind == "one":
        return MapBuilder.from_function(one, *stores)
    if kind == "process_item":
        return OwnProcessItem(*stores)
    function = batch if kind == "batch" else batch_with_errors_in_place
    return MapBuilder.from_batch_function(function, *stores)


@pytest.mark.parametrize(
    ("kind", "calls"), [("one", 0), ("process_item", 0), ("batch", 3), ("in place", 3)]
)
def test_a_throttled_call_is_repeated_whole_and_fails_no_item(service, kind, calls):
    service.refusals += [(429, {"Retry-After": "0"}, {})] * 2
    report = builder_of(kind, service.url).run()
    assert (report.built, report.failed, report.calls, service.refusals) == (4, 0, calls, [])


def test_a_call_that_has_waited_too_often_fails_with_the_services_words(service, monkeypatch):
    monkeypatch.setattr(waits, "MAX_TIMES", 1)
    service.refusals += [(429, {"Retry-After": "0"}, {})] * 2
    report = builder_of("batch", service.url).run()
    assert report.failed == 4
    assert "HTTPError: 429 Client Error" in report.failures[0].error
